"""Shares requests out among replicas, and moves them off one that cannot serve."""

from llmkit.engine.recovery.supervisor import State, Supervisor
from llmkit.engine.request import Request

# One more request on a replica weighs as much as computing this many prompt tokens again.
_TOKENS_A_REQUEST = 128
_PREFERENCE = {"ready": 0, "recovering": 1, "bisecting": 2}


class Router:
    """It keeps no state of its own but the replicas that have not given up."""

    def __init__(self, supervisors: list[Supervisor]) -> None:
        self.supervisors = supervisors

    @property
    def state(self) -> State:
        """That of the replica which is best off."""
        return min((each.state for each in self.supervisors), key=_PREFERENCE.__getitem__)

    def add(self, request: Request, now: float) -> None:
        self._choose(request).add(request, now)

    def rebalance(self, now: float) -> int:
        """Move what may move off the replicas that are down, if any is ready. Returns how many."""
        down = [each for each in self.supervisors if each.state != "ready"]
        if len(down) == len(self.supervisors):
            return 0
        return sum(self._empty(source, now) for source in down)

    def retire(self, source: Supervisor, now: float) -> None:
        """The replica has given up. It keeps only the requests that it suspects."""
        self.supervisors.remove(source)
        if self.supervisors:
            self._empty(source, now)

    def _empty(self, source: Supervisor, now: float) -> int:
        # Suspects stay together, so that however many are guilty, only one more replica fails.
        quarantine: Supervisor | None = None
        for request, suspicion in (leaving := source.release()):
            if suspicion:
                target = quarantine = quarantine or self._choose(request)
            else:
                target = self._choose(request)
            target.add(request, now, suspicion)
        return len(leaving)

    def _choose(self, request: Request) -> Supervisor:
        def cost(supervisor: Supervisor) -> tuple[int, int]:
            scheduler = supervisor.scheduler
            load = _TOKENS_A_REQUEST * scheduler.load - scheduler.count_cached(request)
            return _PREFERENCE[supervisor.state], load

        return (
            self.supervisors[0] if len(self.supervisors) == 1 else min(self.supervisors, key=cost)
        )
