"""Turns tokens into text one at a time."""

import codecs
from collections.abc import Sequence

from llmkit.frontend.tokenization.tokenizer import Tokenizer

_LONGEST_PARTIAL_CHARACTER = 3  # bytes


class Detokenizer:
    """Works on bytes, so a character comes out with the token that completes it.

    Text is final once it is returned, and a token costs the same however many came before.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        *,
        skip_special_tokens: bool,
        spaces_between_special_tokens: bool = True,
        marker_ids: frozenset[int] = frozenset(),  # never skipped, as a parser looks for them
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._marker_ids = marker_ids
        self._joined = frozenset() if spaces_between_special_tokens else tokenizer.special_ids
        self._previous = prompt[-1] if prompt else None
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        tail = self._last_bytes(prompt)
        self._started = bool(tail)
        self._decode(tail)

    def add(self, token_id: int) -> str:
        """Returns the text that this token completes, which may be empty."""
        if token_id in self._skipped and token_id not in self._marker_ids:
            return ""
        previous, self._previous = self._previous, token_id
        if token_id in self._joined and previous in self._joined:
            return self._decode(self._tokenizer.opening_bytes(token_id))
        if self._started:
            return self._decode(self._tokenizer.token_bytes(token_id))
        self._started = bool(self._tokenizer.token_bytes(token_id))
        return self._decode(self._tokenizer.opening_bytes(token_id))

    def finish(self) -> str:
        """Returns U+FFFD if the text ends inside a character, and otherwise an empty string."""
        return self._decode(b"", final=True)

    def _last_bytes(self, prompt: Sequence[int]) -> bytes:
        """Returns enough of the prompt's end to tell if it has text, or ends inside a character."""
        tail = b""
        for token_id in reversed(prompt):
            if token_id not in self._skipped:
                tail = self._tokenizer.token_bytes(token_id) + tail
            if len(tail) >= _LONGEST_PARTIAL_CHARACTER:
                break
        return tail
