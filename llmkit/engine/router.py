"""Distributes requests among replicas, and moves them off a replica that cannot serve."""

import math

from llmkit.engine.recovery.supervisor import State, Supervisor
from llmkit.engine.request import Request

# One more request on a replica weighs as much as computing this many prompt tokens again.
_TOKENS_PER_REQUEST = 128
_PREFERENCE = {"ready": 0, "recovering": 1, "bisecting": 2}


class Router:
    """Routes by load and prefix cache hits. Its only state is the list of live replicas."""

    def __init__(self, supervisors: list[Supervisor]) -> None:
        self.supervisors = supervisors

    @property
    def state(self) -> State:
        """The state of the healthiest replica."""
        return min((each.state for each in self.supervisors), key=_PREFERENCE.__getitem__)

    def add(self, request: Request, now: float) -> None:
        self._choose(request).add(request, now)

    def rebalance(self, now: float) -> int:
        """Move requests off the replicas that are down, if any is ready. Returns how many moved."""
        down = [each for each in self.supervisors if each.state != "ready"]
        if len(down) == len(self.supervisors):
            return 0
        return sum(self._move(source.take_movable_requests(now), now) for source in down)

    def retire(self, source: Supervisor, now: float) -> None:
        """Stop using a replica that has given up. It keeps only the suspects that may not move."""
        self.supervisors.remove(source)
        if self.supervisors:
            self._move(source.take_movable_requests(math.inf), now)

    def _move(self, leaving: list[tuple[Request, int]], now: float) -> int:
        # Suspects stay together, so that however many are faulty, only one more replica fails.
        quarantine: Supervisor | None = None
        for request, failed_at in leaving:
            if failed_at:
                target = quarantine = quarantine or self._choose(request)
            else:
                target = self._choose(request)
            target.add(request, now, failed_at)
        return len(leaving)

    def _choose(self, request: Request) -> Supervisor:
        for supervisor in self.supervisors:
            if supervisor.is_searching_for(request):
                return supervisor  # it waits there for the result, and no other replica fails

        def cost(supervisor: Supervisor) -> tuple[int, int]:
            scheduler = supervisor.scheduler
            load = _TOKENS_PER_REQUEST * scheduler.load - scheduler.count_cached(request)
            return _PREFERENCE[supervisor.state], load

        return (
            self.supervisors[0] if len(self.supervisors) == 1 else min(self.supervisors, key=cost)
        )
