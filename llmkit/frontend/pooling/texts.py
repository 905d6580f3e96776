"""Tokenizes many texts at once, and knows the special tokens that go around one or two."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llmkit.frontend.pooling.params import Side
from llmkit.frontend.tokenization.tokenizer import Tokenizer

_BATCH_CHARACTERS = 2**18  # bounds the tokenizer's memory, and the work before a refusal
_CHARACTERS_PER_TOKEN = 8  # more than most text has
_CUT_MARGIN = 128  # tokens; those of a word that was cut differ from the whole word's
_ALWAYS_COUNTED = 2**16  # characters
_MAX_SEARCHED = 2**20  # characters; tokenizing that many takes a second and over 100 MB


class Tokens(NamedTuple):
    """The ids of a text, with no special tokens."""

    ids: list[int]
    is_whole: bool  # if not, they are those of one end of a long text

    def cut(self, count: int, side: Side) -> list[int]:
        """Returns at most `count` ids, and drops the others from `side`."""
        return self.ids[:count] if side == "right" else self.ids[max(len(self.ids) - count, 0) :]


class Frame(NamedTuple):
    """The special tokens that a tokenizer puts around a text, or around a pair."""

    before: Sequence[int] = ()
    between: Sequence[int] = ()
    after: Sequence[int] = ()
    second_type_at: int | None = None  # where token type 1 starts, from the first text's end

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


def find_frame(tokenizer: Tokenizer, *, pair: bool, add_special_tokens: bool) -> Frame:
    """Learns the frame from an example, so that a query is tokenized once for all documents."""
    texts = ("a", "b") if pair else ("a",)
    example = tokenizer.pretrained(*texts, add_special_tokens=add_special_tokens)
    ids, gaps, ends = list(example["input_ids"]), [], [0]
    for text in texts:
        own = tokenizer.encode(text, add_special_tokens=False)
        start = next(i for i in range(ends[-1], len(ids) + 1) if ids[i : i + len(own)] == own)
        gaps.append(ids[ends[-1] : start])
        ends.append(start + len(own))
    types = list(example.get("token_type_ids", ()))
    second_type_at = types.index(1) - ends[1] if pair and 1 in types else None
    return Frame(gaps[0], gaps[1] if pair else (), ids[ends[-1] :], second_type_at)


def tokenize_texts(
    tokenizer: Tokenizer, texts: Sequence[str], needed: int, side: Side, *, to_count: bool
) -> Iterator[Tokens]:
    """Yields each text's tokens. Of a long text, it reads only enough to find `needed` of them.

    With `to_count`, any text of a usual size is read whole, so that an error can give its length.
    """
    window = max((needed + _CUT_MARGIN) * _CHARACTERS_PER_TOKEN, _ALWAYS_COUNTED * to_count)
    for batch in _batches(texts, window):
        ends = [_end_of(text, window, side) for text in batch]
        for text, ids in zip(batch, tokenizer.encode_batch(ends), strict=True):
            read = window
            # White space and unknown words have few tokens for their length.
            while read < min(len(text), _MAX_SEARCHED) and len(ids) < needed + _CUT_MARGIN:
                read *= 4
                [ids] = tokenizer.encode_batch([_end_of(text, read, side)])
            yield Tokens(ids, len(text) <= read)


def _end_of(text: str, length: int, dropped_side: Side) -> str:
    return text[:length] if dropped_side == "right" else text[-length:]


def _batches(texts: Sequence[str], window: int) -> Iterator[Sequence[str]]:
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += min(len(text), window)
        if size >= _BATCH_CHARACTERS or end == len(texts):
            yield texts[start:end]
            start, size = end, 0
