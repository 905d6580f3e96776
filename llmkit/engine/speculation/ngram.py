"""Prompt lookup, a proposer that runs on the host and needs no model."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from llmkit.engine.scheduler.placement import Placement
from llmkit.engine.speculation.proposer import Proposer

_MAX_MATCH = 12  # longer matches count as this long
_RATE = 0.02  # the weight of one outcome in the moving averages


class _Match:
    """An earlier occurrence of the suffix of a request's tokens."""

    __slots__ = ("length", "seen", "source")

    def __init__(self) -> None:
        self.seen = 0  # how many tokens the request had when this was last updated
        self.length = 0  # the length of the suffix; 0 if there is no match
        self.source = 0  # the position that follows the earlier occurrence


class NgramProposer(Proposer):
    """Finds the longest suffix that occurred earlier, and proposes the tokens that followed it.

    It learns from committed tokens how often a match of each length continues, so learning costs no
    computation in the workers.
    """

    def __init__(self, max_drafts: int, lengths: range) -> None:
        super().__init__(max_drafts)
        self._lengths = lengths
        self._acceptance = [length / (length + 2.5) for length in range(_MAX_MATCH + 1)]
        self._matches: WeakKeyDictionary[Placement, _Match] = WeakKeyDictionary()

    def is_worthwhile(self, batch_size: int) -> bool:
        return self.costs.min_acceptance(batch_size) < 1

    def _draft(self, placement: Placement, room: int, batch_size: int) -> Sequence[int]:
        tokens, match = placement.request.tokens, self._update_match(placement)
        threshold, chance, drafts = self.costs.min_acceptance(batch_size), 1.0, list[int]()
        while match.length and len(drafts) < room:
            chance *= self._acceptance[min(match.length + len(drafts), _MAX_MATCH)]
            if chance < threshold:
                break
            at = match.source + len(drafts)  # past the end, if the text repeats itself
            drafts.append(tokens[at] if at < len(tokens) else drafts[at - len(tokens)])
        return drafts

    def _update_match(self, placement: Placement) -> _Match:
        """Extend the request's match over its new tokens, and then look for a longer one."""
        tokens = placement.request.tokens
        if not (match := self._matches.get(placement)):
            match = self._matches[placement] = _Match()
        if match.seen == len(tokens):
            return match
        while match.length and match.seen < len(tokens):
            right = tokens[match.source] == tokens[match.seen]
            bucket = min(match.length, _MAX_MATCH)
            self._acceptance[bucket] += _RATE * (right - self._acceptance[bucket])
            match.length = match.length + 1 if right else 0
            match.source, match.seen = match.source + 1, match.seen + 1
        match.seen = len(tokens)
        if match.length < self._lengths[-1]:
            self._search(tokens.tobytes(), tokens.itemsize, match)
        return match

    def _search(self, text: bytes, size: int, match: _Match) -> None:
        """Switch to a longer match if there is one. Among equals, take the most recent."""
        for length in range(max(self._lengths[0], match.length + 1), self._lengths.stop):
            end = text[-length * size :]
            at = text.rfind(end, 0, len(text) - size)
            while at > 0 and at % size:  # it begins within a token
                at = text.rfind(end, 0, at + len(end) - 1)
            if at < 0:
                return
            match.length, match.source = length, at // size + length
