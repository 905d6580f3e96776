"""Isolates the cause of a repeated failure by bisecting its requests, one trial at a time."""

from collections.abc import Callable, Collection, Generator, Sequence
from typing import NamedTuple


class SubsetTrial(NamedTuple):
    """Run these requests and no others, until each is past the point where it failed."""

    request_ids: Sequence[str]
    fresh: bool = False  # compute them from their first tokens, in new blocks


class ControlTrial(NamedTuple):
    """Run a made-up request in the suspect's place: one token, or as many as a failed step had.

    The workers also verify their weights for it.
    """

    suspect: str
    full_size: bool


class IsolationResult(NamedTuple):
    """The outcome of a search. No field is set if the cause was not found."""

    faulty: str | None = None  # it failed twice alone, once in fresh blocks; both controls passed
    pair: tuple[str, str] | None = None  # these fail together, but neither fails alone
    too_large: bool = False  # no request is at fault, and smaller steps may pass
    passed_fresh: str | None = None  # this request failed on cached blocks, and not on new ones


# A generator that yields each trial to run, and is sent whether that trial failed.
_Search = Generator[SubsetTrial | ControlTrial, bool, IsolationResult]


class IsolationSearch:
    """A search in progress. Run the trial in `next`, and `report` it, until `next` is a result."""

    def __init__(
        self,
        suspects: Sequence[str],
        likeliest: Collection[str],
        failures_alone: Callable[[str], int],
    ) -> None:
        """The first trial runs the `likeliest` suspects, if they are fewer than half."""
        self.suspects = list(suspects)  # the requests that are not yet ruled out
        self._failures_alone = failures_alone  # gives the supervisor's current count for an id
        self._search = self._bisect(likeliest)
        self.next: SubsetTrial | ControlTrial | IsolationResult = next(self._search)

    def report(self, *, failed: bool) -> None:
        try:
            self.next = self._search.send(failed)
        except StopIteration as end:
            self.next = end.value

    def _bisect(self, likeliest: Collection[str]) -> _Search:
        self.suspects.sort(key=lambda suspect: suspect not in likeliest)
        first_count = len(likeliest) or len(self.suspects)
        while len(self.suspects) > 1:
            count, first_count = min(first_count, len(self.suspects) // 2), len(self.suspects)
            left, right = self.suspects[:count], self.suspects[count:]
            if (yield SubsetTrial(left)):
                self.suspects = left
            elif (yield SubsetTrial(right)):
                self.suspects = right
            else:
                return (yield from self._find_pair(left, right))
        return (yield from self._confirm(self.suspects[0]))

    def _confirm(self, suspect: str) -> _Search:
        if not self._failures_alone(suspect) and not (yield SubsetTrial([suspect])):
            return IsolationResult(too_large=True)
        # A fault may come and go, and so may the effect of a wrong cache entry.
        if not (yield SubsetTrial([suspect], fresh=True)):
            return IsolationResult(too_large=True, passed_fresh=suspect)
        if (yield ControlTrial(suspect, full_size=False)):
            return IsolationResult()  # even a trivial request fails, so the suspect is not at fault
        if (yield ControlTrial(suspect, full_size=True)):
            return IsolationResult(too_large=True)
        return IsolationResult(faulty=suspect)

    def _find_pair(self, left: list[str], right: list[str]) -> _Search:
        """Look for two requests that fail only together, after each half has passed alone."""
        if not (yield SubsetTrial(left + right)):
            return IsolationResult(too_large=True)
        for _ in range(2):
            while len(left) > 1:
                for half in halves(left):
                    if (yield SubsetTrial(half + right)):
                        left, self.suspects = half, half + right
                        break
                else:
                    return IsolationResult(too_large=True)
            left, right = right, left
        return IsolationResult(pair=(left[0], right[0]))


def halves(items: list[str]) -> tuple[list[str], list[str]]:
    return items[: len(items) // 2], items[len(items) // 2 :]
