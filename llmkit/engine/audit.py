"""Detects silent corruption, by computing some requests again and comparing their checksums.

Batch invariance makes the two runs equal bit for bit on sound hardware. A repeat scores the known
tokens as one prompt, which costs far less than generating them did.
"""

import asyncio
import copy
import itertools
import logging
import math
import random
from array import array
from collections import Counter
from collections.abc import Callable, Sequence

from llmkit.engine.replica import Replica
from llmkit.engine.request import BACKGROUND, EngineOutput, Request, TokenParams

log = logging.getLogger(__name__)

RESULTS = ("equal", "different", "skipped")

# A server that is never idle starves background work. With this many audits open, a new one takes
# its request's priority.
_MOST_IN_BACKGROUND = 32
_MOST_OPEN = 1024
_POLL_SECONDS = 0.01
# A run on damaged weights agrees with its repeat, so audits check the weights this often too.
_WEIGHT_CHECK_SECONDS = 60.0


class Auditor:
    """Chooses the requests to audit, submits their repeats, and reports any mismatch."""

    def __init__(
        self, rate: float, live_replicas: Callable[[], Sequence[Replica]], now: Callable[[], float]
    ) -> None:
        self.results: Counter[str] = Counter(dict.fromkeys(RESULTS, 0))
        self._rate, self._live_replicas, self._now = rate, live_replicas, now
        self._chosen: dict[str, Request] = {}  # still being served
        self._open: dict[str, list[Request]] = {}  # an audit's runs, by the id of the last one
        self._numbers = itertools.count()
        self._weights_checked_at: dict[int, float] = {}

    async def finish(self, timeout: float) -> None:
        """Wait up to `timeout` for the open audits, and log the totals."""
        deadline = self._now() + timeout
        while self._open and self._live_replicas() and self._now() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        self.results["skipped"] += len(self._open)
        self._open.clear()
        if self.results.total():
            log.info("Audits: %s.", ", ".join(f"{n} {name}" for name, n in self.results.items()))

    def consider(self, request: Request) -> None:
        if random.random() < self._rate:
            self._chosen[request.id] = request

    def on_request_end(self, request_id: str, *, failed: bool) -> None:
        """Start the audit of a request that was chosen, even if its client has left."""
        request = self._chosen.pop(request_id, None)
        if failed or not request or not request.checksums:
            return
        served = copy.copy(request)  # an isolation search may run it further
        served.tokens, served.checksums = request.tokens[:], request.checksums[:]
        if len(self._open) >= _MOST_OPEN:
            self.results["skipped"] += 1
        else:
            self._run_again([served])

    def on_output(self, output: EngineOutput) -> None:
        """Handle an output that no client awaits. An audit's run has exactly one."""
        if not (runs := self._open.pop(output.request_id, None)):
            return
        # A restart or a move may have put a run on hardware that rounds differently.
        if output.error or any(run.hash_roots != runs[0].hash_roots for run in runs):
            self.results["skipped"] += 1
        elif len(runs) == 3:
            self._report(*runs)
        elif runs[0].checksums == runs[1].checksums:
            self.results["equal"] += 1
        else:
            self._run_again(runs)

    def _run_again(self, runs: list[Request]) -> None:
        served, is_third = runs[0], len(runs) == 2
        if not (replica := self._choose_replica(runs)):
            self.results["skipped"] += 1
            return
        tokens = served.tokens[: served.first_scored + len(served.checksums)]
        params = TokenParams(max_tokens=0, second_segment=served.params.second_segment)
        run = Request(f"llmkit audit {next(self._numbers)}", tokens, params, adapter=served.adapter)
        run.crops = served.crops
        run.first_scored, run.is_audit, run.avoid_cache = served.first_scored, True, True
        run.cached_tokens = 0  # keeps it out of the statistics of prompts
        is_urgent = is_third or len(self._open) >= _MOST_IN_BACKGROUND
        run.priority = served.priority if is_urgent else BACKGROUND
        checked_at = self._weights_checked_at.get(replica.index, -math.inf)
        self._open[run.id] = [*runs, run]
        replica.add_own(run)
        if is_third or self._now() - checked_at >= _WEIGHT_CHECK_SECONDS:
            self._weights_checked_at[replica.index] = self._now()
            replica.check_weights()
        for other in self._replicas_of(*runs) if is_third else ():
            other.check_weights()

    def _choose_replica(self, runs: Sequence[Request]) -> Replica | None:
        """Choose a replica with the same hardware: one that has run it least, and least lately."""
        alike = [each for each in self._live_replicas() if {each.hash_root} == runs[0].hash_roots]

        def order(replica: Replica) -> tuple[object, ...]:
            has_run = [replica.index in run.replicas for run in reversed(runs)]
            return sum(has_run), has_run, replica.supervisor.scheduler.load

        return min(alike, key=order, default=None)

    def _replicas_of(self, *runs: Request) -> list[Replica]:
        live = self._live_replicas()
        return [each for each in live if any(each.index in run.replicas for run in runs)]

    def _report(self, served: Request, repeat: Request, third: Request) -> None:
        self.results["different"] += 1
        if third.checksums == served.checksums:
            wrong, right, suspects = repeat, served, self._replicas_of(repeat)
            verdict = "the audit was wrong, and the client's result was right"
        elif third.checksums == repeat.checksums:
            wrong, right, suspects = served, repeat, self._replicas_of(served)
            verdict = "the client's result was wrong"
        else:
            wrong, right, suspects = served, third, self._replicas_of(served, repeat, third)
            verdict = "no two runs agree"
        if wrong is served:
            for replica in self._live_replicas():
                replica.supervisor.scheduler.discard_prefix(served)
        position = served.first_scored + _first_difference(wrong.checksums, right.checksums)
        # The dump names the client's request, and holds the wrong run's checksums.
        recorded = copy.copy(served)
        recorded.checksums, recorded.constraint = wrong.checksums, None
        devices = "; ".join(name for each in suspects for name in each.name_devices())
        text = (
            f"an audit of request {served.id!r} found other logits from position {position} on. "
            f"By a third run, {verdict}. Check {devices or 'the replica that has stopped'}"
        )
        (suspects or self._live_replicas())[0].record_mismatch(text, recorded, position)


def _first_difference(ours: "array[int]", theirs: "array[int]") -> int:
    return next(i for i, pair in enumerate(zip(ours, theirs, strict=True)) if pair[0] != pair[1])
