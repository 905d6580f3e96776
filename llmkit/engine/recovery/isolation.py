"""Searches the requests of a repeated failure for its cause, one trial at a time."""

from collections import Counter
from collections.abc import Generator, Sequence
from typing import NamedTuple


class SubsetTrial(NamedTuple):
    """Run these requests and no others, until each is past the point where it failed."""

    request_ids: Sequence[str]


class ControlTrial(NamedTuple):
    """Run a made-up request in the suspect's place: one token, or as many as the failed step."""

    suspect: str
    full_size: bool


class IsolationResult(NamedTuple):
    guilty: str | None = None  # failed twice alone, and both controls passed
    pair: tuple[str, str] | None = None  # fail together, and neither does alone
    too_large: bool = False  # no request is at fault, and smaller steps may pass


# Yields what to run, and is sent whether that failed.
_Search = Generator[SubsetTrial | ControlTrial, bool, IsolationResult]


class IsolationSearch:
    def __init__(self, suspects: Sequence[str], failures_alone: Counter[str]) -> None:
        self.suspects = list(suspects)  # those that are not cleared yet
        self._failures_alone = failures_alone  # the supervisor keeps counting
        self._search = self._bisect()
        self.next: SubsetTrial | ControlTrial | IsolationResult = next(self._search)

    def report(self, *, failed: bool) -> None:
        try:
            self.next = self._search.send(failed)
        except StopIteration as end:
            self.next = end.value

    def _bisect(self) -> _Search:
        while len(self.suspects) > 1:
            left, right = halves(self.suspects)
            if (yield SubsetTrial(left)):
                self.suspects = left
            elif (yield SubsetTrial(right)):
                self.suspects = right
            else:
                return (yield from self._find_pair(left, right))
        return (yield from self._confirm(self.suspects[0]))

    def _confirm(self, suspect: str) -> _Search:
        while self._failures_alone[suspect] < 2:
            if not (yield SubsetTrial([suspect])):
                return IsolationResult(too_large=True)
        if (yield ControlTrial(suspect, full_size=False)):
            return IsolationResult()  # anything fails
        if (yield ControlTrial(suspect, full_size=True)):
            return IsolationResult(too_large=True)
        return IsolationResult(guilty=suspect)

    def _find_pair(self, left: list[str], right: list[str]) -> _Search:
        """Each half passed. If they still fail together, narrow each beside the other."""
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
