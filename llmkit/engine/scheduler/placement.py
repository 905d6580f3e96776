"""A request's slot and blocks in the workers, its spans, and how spans are packed into a step."""

import itertools
import struct
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from llmkit.engine.kv.block_pool import chain_hash
from llmkit.engine.kv.block_table import BlockTable
from llmkit.engine.request import Request
from llmkit.engine.step import LOGPROBS_MODES, NO_ADAPTER, NO_LOGPROBS, Ints, Step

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
        ("logprobs_modes", "<i4"),
        ("second_segments", "<i4"),
    ]
)


class PartialBlock(NamedTuple):
    """The checksums, in each cache group, of a block's positions before the request's `end`."""

    end: int
    checksums: list[int]


class Placement:
    """A request's slot, blocks and computed positions. Preemption discards it."""

    def __init__(self, request: Request, hash_root: bytes) -> None:
        self.request = request
        self.evicted = False  # the request has since ended or been preempted
        self.logits_from = request.logits_from
        # One past the last position to compute. The final sampled token is never fed back.
        self.end = request.prompt_len + max(request.params.max_tokens - 1, 0)
        self.slot, self.adapter_slot = -1, NO_ADAPTER
        self.tables: list[BlockTable] = []  # one for each cache group
        self.capacity = 0  # the number of positions that every table has blocks for
        self.scheduled = 0  # the number of positions that are cached, computed or in flight
        self.full_blocks = 0  # the number of leading blocks that are cached or committed
        self.resumable_blocks = 0  # how many of them a preemption left in the prefix cache
        self.partial: PartialBlock | None = None  # the latest one that has checksums
        self.in_flight = 0  # the number of in-flight steps, which pin the slot and blocks
        self.tokens_sent = False
        self.is_routine = False  # its spans need no tokens, bias, mask or listed ids from the host
        self.snapshot_positions: list[int] = []  # a recurrent state is saved before each of these
        self.resumed_at = 0  # the position before which a recurrent state was restored
        self.saved_at = 0  # the same, for the latest one that was saved or restored
        self.prefill_unit = 1  # an unfinished prefill pauses at a multiple of this, if it can
        self.fetched: int | None = None  # blocks fetched from the tiers; None until a fetch ends
        self.follows: Placement | None = None  # another request whose fetch this one waits for
        self.crop_keys: list[int] = []  # in the encoder's cache, one for each of its crops
        self.is_plain = request.params.logprobs is None and not request.constraint
        self.is_biased = bool(request.params.logit_bias or request.params.min_tokens)
        self.constants = _pack_constants(request)
        self._root = chain_hash(hash_root, request.cache_salt.encode(errors="surrogatepass"))
        if request.adapter:  # after the salt, since no block of valid tokens has these bytes
            self._root = chain_hash(self._root, request.adapter.record.digest.encode())
        self._hashes: list[bytes] = []

    def successor(self) -> "Placement":
        """Return the placement with which a preempted request finds this one's blocks again."""
        new = Placement(self.request, b"")
        new._root, new._hashes = self._root, self._hashes
        new.resumable_blocks = max(self.full_blocks, self.resumable_blocks)
        new.partial = self.partial
        return new

    def block_hashes(self, count: int, block_size: int) -> list[bytes]:
        """The hashes of at least the first `count` blocks, whose tokens must be committed."""
        hashes = self._hashes
        for index in range(len(hashes), count):
            start, end = index * block_size, (index + 1) * block_size
            content = self.request.tokens[start:end].tobytes()
            for placed in self.request.crops:  # later blocks have it through the chain
                if start <= placed.start < end:
                    content += placed.crop.digest + b"%d" % placed.start
            hashes.append(chain_hash(hashes[-1] if hashes else self._root, content))
        return hashes

    def partial_hash(self, end: int, block_size: int) -> bytes:
        """A hash for the partial block before `end`. Only this request may write the rest of it."""
        count, request = end // block_size, self.request
        parent = self.block_hashes(count, block_size)[count - 1] if count else self._root
        owner = chain_hash(parent, b"partial %d" % request.arrival)
        return chain_hash(owner, request.tokens[count * block_size : end].tobytes())

    def take_span(self, length: int) -> "Span":
        """Schedule the next `length` positions, or fewer if a snapshot position comes first."""
        return self.take_exactly(self.cut(length))

    def cut(self, length: int) -> int:
        """Shorten a span, since a recurrent state can only be saved between two steps."""
        start = self.scheduled
        for stop in self.snapshot_positions:
            length = min(length, stop - start) if stop > start else length
        excess = (start + length) % self.prefill_unit
        return (
            length - excess
            if start + length < len(self.request.tokens) and excess < length
            else length
        )

    def take_exactly(self, length: int, encoded_layers: int = 0) -> "Span":
        start, end = self.scheduled, self.scheduled + length
        self.scheduled, self.in_flight = end, self.in_flight + 1
        logit_count, samples = (
            max(end - max(start, self.logits_from), 0),
            end >= len(self.request.tokens),
        )
        return Span(self, start, length, logit_count, samples, encoded_layers=encoded_layers)

    def take_committed(self, drafts: Sequence[int] = ()) -> "Span":
        """Schedule a decode whose token the host knows and sends, followed by any draft tokens."""
        start, length = self.scheduled, 1 + len(drafts)
        self.scheduled += length
        self.in_flight += 1
        tail = (self.request.tokens[start], *drafts)
        return Span(self, start, length, length, True, len(drafts), tail)


class Span(msgspec.Struct, frozen=True, gc=False):
    """A run of consecutive positions of one request, computed in one step."""

    placement: Placement
    start: int
    length: int
    logit_count: int  # how many positions at its end need logits
    samples: bool  # whether its last position samples a token
    drafts: int = 0  # how many tokens at its end are draft tokens
    tail: tuple[int, ...] = ()  # the tokens from `start` on, if the host must send them
    encoded_layers: int = 0  # if set, the encoder gets this far with the crop that follows it

    @property
    def reach(self) -> int:
        """The span's end, or one more if it also works on the crop that follows it."""
        return self.start + self.length + bool(self.encoded_layers)

    @property
    def certain_end(self) -> int:
        """One past its last position that is not a draft token's."""
        return self.start + self.length - self.drafts


def build_step(step_id: int, spans: Sequence[Span], **fields: Any) -> Step:
    """Pack spans into the flat arrays of a step. `fields` has its copies and checks."""
    placements, starts, lengths, logit_counts, samples, drafts, tails, _ = zip(
        *map(msgspec.structs.astuple, spans), strict=True
    )
    token_counts, bias_counts, listed_counts = np.zeros((3, len(spans)), np.int32)
    tokens, bias_ids, bias_values, listed_ids = array("i"), array("i"), array("f"), array("i")
    awaits_masks = False
    for index in [i for i, each in enumerate(placements) if not each.is_routine]:
        placement = placements[index]
        if listed := placement.request.params.logprob_token_ids:
            listed_counts[index] = len(listed)
            listed_ids.extend(listed)
        if placement.request.constraint and samples[index]:
            awaits_masks = True
        if not placement.tokens_sent:
            placement.tokens_sent, token_counts[index] = True, len(placement.request.tokens)
            tokens += placement.request.tokens
            placement.is_routine = not (
                placement.is_biased or placement.request.constraint or listed
            )
        if placement.is_biased and samples[index]:
            bias = _bias(spans[index])
            bias_counts[index] = len(bias)
            bias_ids.extend(bias)
            bias_values.extend(bias.values())
    tables = _block_tables(spans)
    constants = np.frombuffer(b"".join([p.constants for p in placements]), _CONSTANTS)
    fields.update((name, constants[name]) for name in _CONSTANTS.names or ())
    return Step(
        id=step_id,
        awaits_masks=awaits_masks,
        slots=_ints([p.slot for p in placements]),
        adapter_slots=_ints([p.adapter_slot for p in placements]),
        starts=_ints(starts),
        lengths=_ints(lengths),
        logit_counts=_ints(logit_counts),
        samples=np.frombuffer(bytes(samples), np.uint8),
        block_counts=_ints([*map(len, tables)]),
        blocks=np.frombuffer(b"".join(tables), np.int32),
        token_counts=token_counts,
        tokens=np.array(tokens, np.int32),
        bias_counts=bias_counts,
        bias_ids=np.array(bias_ids, np.int32),
        bias_values=np.array(bias_values, np.float32),
        listed_counts=listed_counts,
        listed_ids=np.frombuffer(listed_ids, np.int32),
        tail_counts=_ints([*map(len, tails)] if any(tails) else ()),
        tails=_ints([*itertools.chain(*tails)] if any(tails) else ()),
        draft_counts=_ints(drafts if any(drafts) else ()),
        **fields,
    )


def _block_tables(spans: Sequence[Span]) -> list["array[int]"]:
    """Return each span's block ids, group after group. See `table_offsets`."""
    groups = spans[0].placement.tables
    if len(groups) == 1 and not groups[0].window:  # the usual case, which needs no copies
        return [span.placement.tables[0].blocks for span in spans]
    tables = [array("i") for _ in spans]
    for span, blocks in zip(spans, tables, strict=True):
        for table in span.placement.tables:
            blocks += table.visible(span.start, span.start + span.length)
    return tables


def _ints(values: Sequence[int]) -> Ints:
    """Convert to an int32 array, several times faster than `np.array` does."""
    return np.frombuffer(struct.pack(f"{len(values)}i", *values), np.int32)


def _bias(span: Span) -> dict[int, float]:
    """Return the logit bias. `min_tokens` is enforced by masking out the stop tokens."""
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
        LOGPROBS_MODES.index(params.logprobs_mode),
        params.second_segment,
    )
    return np.array(row, _CONSTANTS).tobytes()
