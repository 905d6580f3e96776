"""Prompt lookup: guesses that the text goes on as it did where its end occurred before."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from llmkit.engine.scheduler.placement import Placement
from llmkit.engine.speculation.proposer import Proposer

_LONGEST = 12  # longer matches count as this long
_RATE = 0.02


class _Match:
    __slots__ = ("length", "seen", "source")

    def __init__(self) -> None:
        self.seen = 0  # the request's tokens so far
        self.length = 0  # of their end, that stands before `source` too
        self.source = 0


class NgramProposer(Proposer):
    """It learns how often a match goes on from the committed tokens, which costs no rows."""

    def __init__(self, most: int, lengths: range) -> None:
        super().__init__(most)
        self._lengths = lengths
        self._chances = [length / (length + 2.5) for length in range(_LONGEST + 1)]
        self._matches: WeakKeyDictionary[Placement, _Match] = WeakKeyDictionary()

    def is_worthwhile(self, requests: int) -> bool:
        return self.costs.least_chance(requests) < 1

    def _guess(self, placement: Placement, room: int, requests: int) -> Sequence[int]:
        tokens, match = placement.request.tokens, self._follow(placement)
        least, chance, guesses = self.costs.least_chance(requests), 1.0, list[int]()
        while match.length and len(guesses) < room:
            chance *= self._chances[min(match.length + len(guesses), _LONGEST)]
            if chance < least:
                break
            at = match.source + len(guesses)  # past the end, if the text repeats itself
            guesses.append(tokens[at] if at < len(tokens) else guesses[at - len(tokens)])
        return guesses

    def _follow(self, placement: Placement) -> _Match:
        tokens = placement.request.tokens
        if not (match := self._matches.get(placement)):
            match = self._matches[placement] = _Match()
        if match.seen == len(tokens):
            return match
        while match.length and match.seen < len(tokens):
            right, bucket = tokens[match.source] == tokens[match.seen], min(match.length, _LONGEST)
            self._chances[bucket] += _RATE * (right - self._chances[bucket])
            match.length = match.length + 1 if right else 0
            match.source, match.seen = match.source + 1, match.seen + 1
        match.seen = len(tokens)
        if match.length < self._lengths[-1]:
            self._search(tokens.tobytes(), tokens.itemsize, match)
        return match

    def _search(self, text: bytes, size: int, match: _Match) -> None:
        """Move to the latest of the longest matches, if that is longer."""
        for length in range(max(self._lengths[0], match.length + 1), self._lengths.stop):
            end = text[-length * size :]
            at = text.rfind(end, 0, len(text) - size)
            while at > 0 and at % size:  # it begins within a token
                at = text.rfind(end, 0, at + len(end) - 1)
            if at < 0:
                return
            match.length, match.source = length, at // size + length
