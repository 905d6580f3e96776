"""One step of work and its result: immutable records of flat, named arrays.

A step is a list of spans, each a run of consecutive positions of one request. A ragged array
holds the spans' entries end to end, and has a `*_counts` array beside it.
"""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

# The decoder reads the element type from these. `NDArray` is a different object in each NumPy.
Flags = np.ndarray[Any, np.dtype[np.uint8]]
Ints = np.ndarray[Any, np.dtype[np.int32]]
Longs = np.ndarray[Any, np.dtype[np.int64]]
Floats = np.ndarray[Any, np.dtype[np.float32]]

NO_LOGPROBS = NO_MASK = -1
_NO_INTS: Ints = np.empty(0, np.int32)
NO_COPIES = _NO_INTS


class Step(msgspec.Struct, frozen=True, kw_only=True, tag=True, eq=False):
    id: int

    slots: Ints  # where the worker keeps the request's tokens
    starts: Ints  # the first position
    lengths: Ints
    logit_counts: Ints  # how many positions at the span's end need logits
    samples: Flags  # the last position samples; the others score the token that follows them

    block_counts: Ints
    blocks: Ints
    # A request's tokens travel once, in its first span; the worker appends its own samples.
    token_counts: Ints
    tokens: Ints
    bias_counts: Ints
    bias_ids: Ints
    bias_values: Floats

    prompt_lens: Ints
    seeds: Longs
    temperatures: Floats
    top_ks: Ints
    top_ps: Floats
    min_ps: Floats
    repetition_penalties: Floats
    presence_penalties: Floats
    frequency_penalties: Floats
    logprobs: Ints  # alternatives to report beside a sampled token, or NO_LOGPROBS
    prompt_logprobs: Ints  # the same, beside a prompt token

    # Pairs of a slot and a snapshot: recurrent states that are copied before the step, and after.
    restores: Ints = NO_COPIES
    saves: Ints = NO_COPIES

    # Tokens from a span's first position on that not every rank has: drafts, or the last stage's.
    tail_counts: Ints = _NO_INTS
    tails: Ints = _NO_INTS
    # How many tokens at a span's end are guesses. Then each of its positions samples. A rank with
    # a draft model puts that model's guesses in their place.
    draft_counts: Ints = _NO_INTS

    # A live step awaits its masks (see masks.py). A dump's step holds them.
    awaits_masks: bool = False
    mask_starts: Ints = _NO_INTS  # where the span's mask begins in `masks`, or NO_MASK
    masks: Ints = _NO_INTS  # spans share them

    def __post_init__(self) -> None:
        for name, fill in (("mask_starts", NO_MASK), ("tail_counts", 0), ("draft_counts", 0)):
            if not len(getattr(self, name)):
                msgspec.structs.force_setattr(self, name, np.full(len(self.slots), fill, np.int32))


class StepResult(msgspec.Struct, frozen=True, kw_only=True, tag=True, eq=False):
    step_id: int
    finite: Flags  # one a span

    # One a position with logits.
    checksums: Longs
    tokens: Ints  # the token that follows the position, sampled or given

    # The same, but empty if no span asked for logprobs. The last two have `top_width` a position.
    logprobs: Floats
    ranks: Ints
    top_width: int
    top_ids: Ints
    top_logprobs: Floats

    drafts: Ints = _NO_INTS  # the guesses that were run, span by span


# Each ragged array of a step, and the array of its lengths. The others have one entry a span.
RAGGED = {
    "blocks": "block_counts",
    "tokens": "token_counts",
    "tails": "tail_counts",
    "bias_ids": "bias_counts",
    "bias_values": "bias_counts",
}
COPIES = ("restores", "saves")
_OF_THE_STEP = ("id", "awaits_masks", "masks", *COPIES)
SPAN_ARRAYS = tuple(name for name in Step.__struct_fields__ if name not in (*_OF_THE_STEP, *RAGGED))


def select_spans(step: Step, chosen: NDArray[np.bool_]) -> Step:
    """The same step without its other spans. Their masks stay in it."""
    fields = {name: getattr(step, name)[chosen] for name in SPAN_ARRAYS}
    for name, counts in RAGGED.items():
        fields[name] = getattr(step, name)[chosen.repeat(getattr(step, counts))]
    return msgspec.structs.replace(step, **fields)


def ranges(firsts: NDArray[Any], counts: Ints) -> Longs:
    """A run of consecutive numbers from each of `firsts`, end to end."""
    offsets: Longs = firsts.astype(np.int64) - (counts.cumsum() - counts)
    return offsets.repeat(counts) + np.arange(counts.sum())
