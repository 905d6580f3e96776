"""One step of work and its result: immutable records of flat, named arrays.

A step is a list of spans, each a run of consecutive positions of one request. A ragged array
holds the entries of all spans concatenated, and has a `*_counts` array beside it.
"""

from collections.abc import Sequence
from typing import Any, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from llmkit.config.frontend import LogprobsMode

# The decoder reads the element type from these. `NDArray` is a different object in each NumPy.
Flags = np.ndarray[Any, np.dtype[np.uint8]]
Ints = np.ndarray[Any, np.dtype[np.int32]]
Longs = np.ndarray[Any, np.dtype[np.int64]]
Floats = np.ndarray[Any, np.dtype[np.float32]]

NO_LOGPROBS = NO_MASK = NO_ADAPTER = -1
_NO_INTS: Ints = np.empty(0, np.int32)
NO_COPIES = _NO_INTS
NO_FLOATS: Floats = np.empty(0, np.float32)
NO_SUMS: Longs = np.empty(0, np.int64)
LOGPROBS_MODES: tuple[LogprobsMode, ...] = get_args(LogprobsMode)
MAX_TOP_WIDTH = 1024  # alternatives that the `score` kernel selects; more come from a sort
# The value of each span in an array that a step leaves out.
_SPAN_DEFAULTS = {
    "mask_starts": NO_MASK,
    "tail_counts": 0,
    "draft_counts": 0,
    "logprobs_modes": 0,
    "listed_counts": 0,
    "second_segments": 0,
    "adapter_slots": NO_ADAPTER,
    "crop_counts": 0,
    "rope_shifts": 0,
}


class Step(msgspec.Struct, frozen=True, kw_only=True, tag=True, eq=False):
    """The input of one forward pass. Arrays have one entry per span, unless they are ragged."""

    id: int

    slots: Ints  # where the worker keeps the request's tokens
    starts: Ints  # the first position
    lengths: Ints
    logit_counts: Ints  # how many positions at the span's end need logits
    samples: Flags  # whether the last position samples; others score the known next token

    block_counts: Ints
    blocks: Ints  # see `table_offsets`
    # A request's tokens are sent once, with its first span; the worker appends its own samples.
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
    logprobs_modes: Ints = _NO_INTS  # an index into LOGPROBS_MODES
    # If a span lists tokens, they are its `logprobs` alternatives, in place of the likeliest.
    listed_counts: Ints = _NO_INTS
    listed_ids: Ints = _NO_INTS
    second_segments: Ints = _NO_INTS  # see `TokenParams.second_segment`
    adapter_slots: Ints = _NO_INTS  # where `LoadAdapter` has put the span's adapter, or NO_ADAPTER

    # The crops of images that a span computes tokens of, and perhaps the next one. A span that only
    # advances the encoder has no positions.
    crop_counts: Ints = _NO_INTS
    crop_keys: Longs = NO_SUMS  # see `LoadCrops`
    crop_starts: Ints = _NO_INTS
    crop_layers: Ints = _NO_INTS  # how many of the encoder's layers are done after this step
    rope_shifts: Ints = _NO_INTS  # the `rope_shift` of the last crop that ends by the span's start

    # Pairs of a slot and a snapshot: recurrent states that are copied before the step, and after.
    restores: Ints = NO_COPIES
    saves: Ints = NO_COPIES

    # The blocks and the snapshots whose checksums the result must have. See kv/checksums.py.
    checked_blocks: Ints = _NO_INTS
    checked_lengths: Ints = _NO_INTS  # how many positions of each of those blocks to include
    checked_states: Ints = _NO_INTS
    checks_weights: bool = False  # before the step; a rank fails if they have changed

    # A span's tail is its tokens from its first position on. It is sent when some rank does not
    # have them: they are draft tokens, or were sampled by the last pipeline stage.
    tail_counts: Ints = _NO_INTS
    tails: Ints = _NO_INTS
    # How many tokens at a span's end are draft tokens. If there are any, every position of the span
    # samples. A rank with a draft model replaces them with that model's tokens.
    draft_counts: Ints = _NO_INTS

    # A live step awaits its masks (see masks.py). A dump's step holds them.
    awaits_masks: bool = False
    mask_starts: Ints = _NO_INTS  # where the span's mask begins in `masks`, or NO_MASK
    masks: Ints = _NO_INTS  # spans with equal masks share one copy

    def __post_init__(self) -> None:
        for name, fill in _SPAN_DEFAULTS.items():
            if not len(getattr(self, name)):
                msgspec.structs.force_setattr(self, name, np.full(len(self.slots), fill, np.int32))


class ScoreGroup(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """The logprobs of some positions of a step, laid out as in `StepResult`."""

    rows: Ints  # indices among the step's positions with logits
    logprobs: Floats
    ranks: Ints
    top_width: int
    top_ids: Ints
    top_logprobs: Floats
    top_ranks: Ints  # empty, unless the tokens were listed


class StepResult(msgspec.Struct, frozen=True, kw_only=True, tag=True, eq=False):
    """The output of one step."""

    step_id: int
    finite: Flags  # one entry per span

    # One entry per position with logits.
    checksums: Longs
    tokens: Ints  # the token that follows the position, sampled or given

    # These are empty if no span asked for logprobs. Otherwise they have one entry per position with
    # logits, except `top_ids` and `top_logprobs`, which have `top_width` entries per position.
    logprobs: Floats
    ranks: Ints
    top_width: int
    top_ids: Ints
    top_logprobs: Floats
    score_groups: tuple[ScoreGroup, ...] = ()  # for their rows, these replace the arrays above
    # A pooling model computes a vector in place of each position's logits. These are end to end.
    pooled: Floats = NO_FLOATS

    drafts: Ints = _NO_INTS  # the draft tokens that were run, span by span
    cache_sums: Longs = NO_SUMS  # for `checked_blocks`, then for `checked_states`


# Each ragged array of a step, and the array of its lengths. The others have one entry per span.
RAGGED = {
    "blocks": "block_counts",
    "tokens": "token_counts",
    "tails": "tail_counts",
    "bias_ids": "bias_counts",
    "bias_values": "bias_counts",
    "listed_ids": "listed_counts",
    **dict.fromkeys(("crop_keys", "crop_starts", "crop_layers"), "crop_counts"),
}
COPIES = ("restores", "saves")
NO_CROP_FIELDS: dict[str, Any] = {"crop_keys": NO_SUMS} | dict.fromkeys(
    ("crop_counts", "crop_starts", "crop_layers", "rope_shifts"), _NO_INTS
)
_CHECKS = ("checked_blocks", "checked_lengths", "checked_states", "checks_weights")
_PER_STEP_FIELDS = ("id", "awaits_masks", "masks", *COPIES, *_CHECKS)
SPAN_ARRAYS = tuple(
    name for name in Step.__struct_fields__ if name not in (*_PER_STEP_FIELDS, *RAGGED)
)


def select_spans(step: Step, chosen: NDArray[np.bool_]) -> Step:
    """Return the step with only the chosen spans. The masks of the others are not removed."""
    fields = {name: getattr(step, name)[chosen] for name in SPAN_ARRAYS}
    for name, counts in RAGGED.items():
        fields[name] = getattr(step, name)[chosen.repeat(getattr(step, counts))]
    return msgspec.structs.replace(step, **fields)


def drafting_step(step: Step, starts: Ints, lengths: Ints, *, samples: bool) -> Step:
    """Return a step for a draft model or head, with the same requests at other positions."""
    zeros = np.zeros(len(starts), np.int32)
    emptied = (*COPIES, *_CHECKS[:-1], "tails", "tail_counts", "tokens", "draft_counts")
    return msgspec.structs.replace(
        step,
        starts=starts,
        lengths=lengths,
        logit_counts=zeros + samples,
        samples=(zeros + samples).astype(np.uint8),
        logprobs=zeros + NO_LOGPROBS,
        prompt_logprobs=zeros + NO_LOGPROBS,
        token_counts=zeros,
        awaits_masks=False,
        **dict.fromkeys((*emptied, "masks", "mask_starts"), _NO_INTS),
        **NO_CROP_FIELDS,
    )


def unmasked_drafts(step: Step) -> NDArray[np.bool_]:
    """Whether each span samples after its draft tokens with no mask, or else with its first one.

    The host knows the right masks only once it has the tokens. A greedy token that its mask allows
    is right anyway. Any other sample is right only if the mask has not changed.
    """
    is_raw = np.array([mode.startswith("raw") for mode in LOGPROBS_MODES])[step.logprobs_modes]
    unmasked: NDArray[np.bool_] = (step.temperatures == 0) & is_raw
    return unmasked


def table_offsets(step: Step, windows: Sequence[int], block_size: int) -> list[Longs]:
    """Locate each span's block table in `step.blocks`, for each cache group.

    A span has the blocks of one group after another, and of each group only those that the span
    reads or writes; the last group may have more. The block of index i is at `offset + i`, so the
    offset of a table that lacks its first blocks can be negative.
    """
    offsets: list[Longs] = []
    begins = step.block_counts.cumsum() - step.block_counts
    for group, window in enumerate(windows):
        if group:
            begins = offsets[-1] + -(-(step.starts + step.lengths) // block_size)
        offsets.append(begins - first_visible_blocks(window, step.starts, block_size))
    return offsets


def first_visible_blocks(window: int, starts: Ints, block_size: int) -> Ints | int:
    """The index of the first block that each span attends to."""
    return np.maximum(starts + 1 - window, 0) // block_size if window else 0


def ranges(firsts: NDArray[Any], counts: Ints) -> Longs:
    """Concatenate `range(first, first + count)` for each pair of `firsts` and `counts`."""
    offsets: Longs = firsts.astype(np.int64) - (counts.cumsum() - counts)
    return offsets.repeat(counts) + np.arange(counts.sum())
