"""Tracks, token by token, whether a model is reasoning or answering."""

from llmkit.frontend.constraints.params import Reasoning


class ReasoningTracker:
    """Follows the reasoning's start and end markers, and counts its tokens against the budget."""

    def __init__(self, reasoning: Reasoning | None) -> None:
        self._start = reasoning.start_token_ids if reasoning else ()
        self._end = reasoning.end_token_ids if reasoning else ()
        self._budget = reasoning.budget if reasoning else None
        self._answering = reasoning is None
        self._opened = 0  # how many tokens of the start marker have been seen
        self._closing: tuple[int, ...] = ()  # the part of the end marker that has just been seen
        self._spent = 0

    @property
    def is_open(self) -> bool:
        return not self._answering and self._opened == len(self._start)

    @property
    def openers(self) -> tuple[int, ...]:
        """The token with which the model could still choose to reason, if there is one."""
        return () if self._answering or self._opened else self._start[:1]

    def forced(self, *, has_grammar: bool) -> int | None:
        """Returns the only token that may come next, or None if the model may choose.

        `has_grammar` says that there is a grammar. A start marker that has begun must then be
        completed, because the grammar has not seen its tokens.
        """
        if self._answering:
            return None
        if not self.is_open:
            return self._start[self._opened] if has_grammar and self._opened else None
        spent = self._budget is not None and self._spent >= self._budget
        return self._end[len(self._closing)] if spent else None

    def advance(self, token_id: int) -> bool:
        """Returns whether the token belongs to the answer."""
        if self._answering:
            return True
        if not self.is_open:
            self._answering = token_id != self._start[self._opened]
            self._opened += 1
            return self._answering
        self._spent += 1
        closing = (*self._closing, token_id)
        while closing != self._end[: len(closing)]:
            closing = closing[1:]
        self._closing, self._answering = closing, closing == self._end
        return False
