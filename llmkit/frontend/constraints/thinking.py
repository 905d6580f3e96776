"""Tracks, token by token, whether a model is reasoning or answering."""

from collections.abc import Callable

from llmkit.frontend.constraints.params import Reasoning


class ReasoningTracker:
    """Follows the reasoning's start and end markers, and counts its tokens against the budget."""

    def __init__(self, reasoning: Reasoning | None, token_bytes: Callable[[int], bytes]) -> None:
        self._start = reasoning.start_token_ids if reasoning else ()
        self._end = reasoning.end_token_ids if reasoning else ()
        self._budget = reasoning.budget if reasoning else None
        self._forces_markers = bool(reasoning and reasoning.forces_markers)
        self._banned = reasoning.banned_token_ids if reasoning else ()
        self._answering = reasoning is None
        self._opened = 0  # how many tokens of the start marker have been seen
        self._closing: tuple[int, ...] = ()  # the part of the end marker that has just been seen
        self._spent = 0
        self._token_bytes = token_bytes
        self._call_id = reasoning.call_token_id if reasoning else None
        self._call_marker = b"" if self._call_id is None else token_bytes(self._call_id)
        self._recent = b""  # the end of the reasoning, in which a call's marker may have begun

    @property
    def is_open(self) -> bool:
        return not self._answering and self._opened == len(self._start)

    @property
    def openers(self) -> tuple[int, ...]:
        """The token with which the model could still choose to reason, if there is one."""
        return () if self._answering or self._opened else self._start[:1]

    @property
    def banned(self) -> tuple[int, ...]:
        """The tokens that the model may not choose next."""
        return self._banned if self.is_open else ()

    def forced(self, *, has_grammar: bool) -> int | None:
        """Returns the only token that may come next, or None if the model may choose.

        `has_grammar` says that there is a grammar. A start marker that has begun must then be
        completed, because the grammar has not seen its tokens.
        """
        if self._answering:
            return None
        if not self.is_open:
            must_open = self._forces_markers or (has_grammar and self._opened)
            return self._start[self._opened] if must_open else None
        spent = self._budget is not None and self._spent >= self._budget
        must_close = spent or (self._forces_markers and self._closing)
        return self._end[len(self._closing)] if must_close else None

    def advance(self, token_id: int) -> int | None:
        """Returns the token that the answer's grammar must consume, or None during reasoning."""
        if self._answering:
            return token_id
        if not self.is_open:
            self._answering = token_id != self._start[self._opened]
            self._opened += 1
            return token_id if self._answering else None
        if self._opens_call(token_id):
            self._answering = True
            return self._call_id
        self._spent += 1
        closing = (*self._closing, token_id)
        while closing != self._end[: len(closing)]:
            closing = closing[1:]
        self._closing, self._answering = closing, closing == self._end
        return None

    def _opens_call(self, token_id: int) -> bool:
        """Compares text and not ids, because the parser also finds a marker that is spelled out."""
        if not self._call_marker:
            return False
        self._recent = self._recent[-len(self._call_marker) :] + self._token_bytes(token_id)
        return self._call_marker in self._recent
