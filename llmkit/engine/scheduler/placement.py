"""Where a request lives in the workers, and the spans of work that are scheduled for it."""

import itertools
import struct
from array import array
from collections.abc import Sequence

import msgspec
import numpy as np

from llmkit.engine.kv.block_pool import chain_hash
from llmkit.engine.request import Request
from llmkit.engine.step import NO_COPIES, NO_LOGPROBS, Ints, Step

# The arrays of a step that are constant for a request. Each request's row is packed once.
_CONSTANTS = np.dtype(
    [
        ("prompt_lens", "<i4"),
        ("seeds", "<i8"),
        ("temperatures", "<f4"),
        ("top_ks", "<i4"),
        ("top_ps", "<f4"),
        ("min_ps", "<f4"),
        ("repetition_penalties", "<f4"),
        ("presence_penalties", "<f4"),
        ("frequency_penalties", "<f4"),
        ("logprobs", "<i4"),
        ("prompt_logprobs", "<i4"),
    ]
)


class Placement:
    """A request's slot, blocks and computed positions. Preemption discards it."""

    def __init__(self, request: Request, hash_root: bytes) -> None:
        self.request = request
        self.void = False  # the request has since ended or been preempted
        self.first_owed = request.first_owed
        # The last token that a request may sample is never fed back.
        self.end = request.prompt_len + max(request.params.max_tokens - 1, 0)
        self.slot = -1
        self.blocks = array("i")
        self.scheduled = 0  # positions that steps were sent for
        self.published = 0  # blocks that were offered to the prefix cache
        self.in_flight = 0  # steps that pin the slot and blocks
        self.tokens_sent = False
        self.stops: list[int] = []  # positions before which a recurrent state is saved
        self.resumed_at = 0  # the position before which one was restored
        self.fetched: int | None = None  # blocks that the tiers gave; None until they were asked
        self.follows: Placement | None = None  # whose fetch it waits for
        self.is_plain = request.params.logprobs is None and not request.constraint
        self.is_biased = bool(request.params.logit_bias or request.params.min_tokens)
        self.constants = _pack_constants(request)
        self._root = chain_hash(hash_root, request.cache_salt.encode(errors="surrogatepass"))
        self._hashes: list[bytes] = []

    def block_hashes(self, count: int, block_size: int) -> list[bytes]:
        """The hashes of at least the first `count` blocks, whose tokens must be committed."""
        hashes = self._hashes
        for index in range(len(hashes), count):
            content = self.request.tokens[index * block_size : (index + 1) * block_size]
            hashes.append(chain_hash(hashes[-1] if hashes else self._root, content.tobytes()))
        return hashes

    def take_span(self, length: int) -> "Span":
        """It may be shorter, since a state can be saved only between two steps."""
        start = self.scheduled
        for stop in self.stops:
            length = min(length, stop - start) if stop > start else length
        end = start + length
        self.scheduled = end
        self.in_flight += 1
        logit_count = max(end - max(start, self.first_owed), 0)
        return Span(self, start, length, logit_count, end >= len(self.request.tokens))

    def take_last(self) -> "Span":
        """`take_span` for the one position that samples, which is nearly every span."""
        self.scheduled += 1
        self.in_flight += 1
        return Span(self, self.scheduled - 1, 1, 1, True)

    def take_committed(self, guesses: Sequence[int] = ()) -> "Span":
        """`take_last` once its token is known, and then a position for each guess."""
        start, length = self.scheduled, 1 + len(guesses)
        self.scheduled += length
        self.in_flight += 1
        tail = (self.request.tokens[start], *guesses)
        return Span(self, start, length, length, True, len(guesses), tail)


class Span(msgspec.Struct, frozen=True, gc=False):
    placement: Placement
    start: int
    length: int
    logit_count: int
    samples: bool
    drafts: int = 0
    tail: tuple[int, ...] = ()


def build_step(
    step_id: int, spans: Sequence[Span], restores: Ints = NO_COPIES, saves: Ints = NO_COPIES
) -> Step:
    placements, starts, lengths, logit_counts, samples, drafts, tails = zip(
        *map(msgspec.structs.astuple, spans), strict=True
    )
    token_counts, bias_counts = np.zeros((2, len(spans)), np.int32)
    tokens, bias_ids, bias_values = array("i"), array("i"), array("f")
    awaits_masks = False
    for index, placement in enumerate(placements):
        if placement.request.constraint and samples[index]:
            awaits_masks = True
        if not placement.tokens_sent:
            placement.tokens_sent, token_counts[index] = True, len(placement.request.tokens)
            tokens += placement.request.tokens
        if placement.is_biased and samples[index]:
            bias = _bias(spans[index])
            bias_counts[index] = len(bias)
            bias_ids.extend(bias)
            bias_values.extend(bias.values())
    constants = np.frombuffer(b"".join([p.constants for p in placements]), _CONSTANTS)
    return Step(
        id=step_id,
        awaits_masks=awaits_masks,
        slots=_ints([p.slot for p in placements]),
        starts=_ints(starts),
        lengths=_ints(lengths),
        logit_counts=_ints(logit_counts),
        samples=np.frombuffer(bytes(samples), np.uint8),
        block_counts=_ints([len(p.blocks) for p in placements]),
        blocks=np.frombuffer(b"".join([p.blocks for p in placements]), np.int32),
        token_counts=token_counts,
        tokens=np.array(tokens, np.int32),
        bias_counts=bias_counts,
        bias_ids=np.array(bias_ids, np.int32),
        bias_values=np.array(bias_values, np.float32),
        tail_counts=_ints([*map(len, tails)] if any(tails) else ()),
        tails=_ints([*itertools.chain(*tails)] if any(tails) else ()),
        draft_counts=_ints(drafts if any(drafts) else ()),
        restores=restores,
        saves=saves,
        **{name: constants[name] for name in _CONSTANTS.names or ()},
    )


def _ints(values: Sequence[int]) -> Ints:
    """Several times quicker than np.array."""
    return np.frombuffer(struct.pack(f"{len(values)}i", *values), np.int32)


def _bias(span: Span) -> dict[int, float]:
    request = span.placement.request
    params = request.params
    if span.start + span.length - request.prompt_len < params.min_tokens:
        return params.logit_bias | dict.fromkeys(sorted(params.stop_token_ids), -np.inf)
    return params.logit_bias


def _pack_constants(request: Request) -> bytes:
    params = request.params
    row = (
        request.prompt_len,
        (params.seed + 2**63) % 2**64 - 2**63,
        params.temperature,
        params.top_k,
        params.top_p,
        params.min_p,
        params.repetition_penalty,
        params.presence_penalty,
        params.frequency_penalty,
        NO_LOGPROBS if params.logprobs is None else params.logprobs,
        NO_LOGPROBS if params.prompt_logprobs is None else params.prompt_logprobs,
    )
    return np.array(row, _CONSTANTS).tobytes()
