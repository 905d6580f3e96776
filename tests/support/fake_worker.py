"""A worker without a model, whose tokens are a hash of the tokens before them.

It checks what it reads through the block tables, so a stale, misplaced or unwritten block fails.
"""

import functools
import itertools

import numpy as np

from llmkit.checkpoint.lora.adapter import Adapter, AdapterRecord
from llmkit.engine.masks import unpack_masks
from llmkit.engine.step import NO_ADAPTER, NO_LOGPROBS, StepResult, table_offsets, unmasked_drafts
from llmkit.errors import EngineError

# The vocabulary is small, so that stop tokens are common. Id 0 is unused, so that, as with a real
# vocabulary, a control request can find a token that the suspect does not have.
TOKENS = range(1, 12)
# A cache entry or a state that a failing worker has overwritten, or that was computed from one.
DAMAGED = (-2, -2, -2)


def mix(*values):
    return hash(values)  # tuples of integers hash alike in every process


def choose(state, seed, banned, masked, is_greedy):
    """As with a real model, a mask changes a greedy token only if it forbids that token."""
    if masked and is_greedy and (best := choose(state, seed, banned, (), True)) not in masked:
        return best
    allowed = [token for token in TOKENS if token not in (*banned, *masked)]
    return allowed[mix(state, seed) % len(allowed)]


def fake_adapter(number, name="lora"):
    """An adapter whose number, from 1 on, begins the hash of a request's tokens."""
    return Adapter(AdapterRecord(digest=str(number), name=name, folder=""), (), b"")


def number_of(adapter):
    return int(adapter.record.digest) if adapter else 0


def adapters_of(inflight):
    """The number of the adapter in each slot that a step uses."""
    slots = zip(inflight.step.adapter_slots.tolist(), inflight.spans, strict=True)
    return {slot: number_of(span.placement.request.adapter) for slot, span in slots}


class FakeConstraint:
    """Its mask is a hash of all earlier tokens, so a lost or repeated token changes the output."""

    def __init__(self, seed, dead_end=None):
        self.seed, self.dead_end, self.tokens = seed, dead_end, []

    def fresh(self):
        return FakeConstraint(self.seed, self.dead_end)

    def describe(self):
        return str((self.seed, self.dead_end))

    def mask(self):
        # Never token 1 alone, which `min_tokens` may ban.
        bits = mix(self.seed, *self.tokens) % 2**TOKENS.stop | 1 << TOKENS[-1]
        return None if bits % 7 == 0 else bits.to_bytes(4, "little")

    def advance(self, token_id):
        if len(self.tokens) == self.dead_end:
            raise EngineError("a dead end")
        self.tokens.append(token_id)


def masked_out(mask):
    return [t for t in TOKENS if mask and not int.from_bytes(mask, "little") >> t & 1]


def with_pixels(tokens, crops):
    """The tokens as the model sees them. Each pixel of a fake crop is a token."""
    seen = list(tokens)
    for placed in crops:
        seen[placed.start : placed.end] = placed.crop.pixels
    return seen


def run_alone(prompt, params, constraint=None, adapter=None):
    """Return the output tokens and prompt logprobs that a request gets when it runs alone."""
    state, scores, output = number_of(adapter), [], []
    for token in prompt:
        scores.append(-(state % 100))
        state = mix(state, token)
    while len(output) < params.max_tokens:
        banned = params.stop_token_ids if len(output) < params.min_tokens else ()
        masked = masked_out(constraint and constraint.mask())
        output.append(choose(state, params.seed, banned, masked, not params.temperature))
        if constraint:
            constraint.tokens.append(output[-1])
        if output[-1] in params.stop_token_ids:
            break
        state = mix(state, output[-1])
    return output, None if params.prompt_logprobs is None else scores[1:]


def split(values, counts):
    values, ends = values.tolist(), counts.cumsum().tolist()
    return [values[end - count : end] for end, count in zip(ends, counts.tolist(), strict=True)]


class FakeWorker:
    """Runs steps against a fake KV cache, and asserts that they are well formed.

    A cache entry holds its group, its token and a hash of all tokens before it.
    """

    def __init__(self, limits, nan_token=None):
        self.limits, self.nan_token = limits, nan_token
        self.cache = [(-1, -1, -1)] * (limits.num_blocks * limits.block_size)
        self.history = [[] for _ in range(limits.max_seqs)]
        self.states, self.snapshots = {}, {}  # of a recurrent model
        self.adapters = {NO_ADAPTER: 0}  # by slot
        self.crops = {}  # by step id, those of each span's request
        self.keyed = {}  # the crop that each key stands for

    def take_over(self, earlier):
        """Use the cache and the snapshots of a worker that has failed."""
        self.cache, self.snapshots = earlier.cache, earlier.snapshots

    def write_wildly(self, draw, count):
        used = [place for place, entry in enumerate(self.cache) if entry[0] >= 0]
        for place in draw.sample(used, min(count, len(used))):
            self.cache[place] = DAMAGED
        for index in draw.sample(sorted(self.snapshots), min(count // 2, len(self.snapshots))):
            self.snapshots[index] = DAMAGED

    def inputs(self, step):
        """Take in the step's new requests, and return the tokens that each span computes."""
        slots = step.slots.tolist()
        for slot, tokens in zip(slots, split(step.tokens, step.token_counts), strict=True):
            if tokens:
                self.history[slot] = tokens
        tails = zip(slots, step.starts.tolist(), split(step.tails, step.tail_counts), strict=True)
        for slot, start, tail in tails:
            if tail:
                assert len(self.history[slot]) >= start
                self.history[slot][start:] = tail
        for slot, crops in zip(slots, self.crops.get(step.id, ()), strict=False):
            self.history[slot] = with_pixels(self.history[slot], crops)
        spans = zip(slots, step.starts.tolist(), step.lengths.tolist(), strict=True)
        return [self.history[slot][start : start + length] for slot, start, length in spans]

    def encoder_inputs(self, step):
        """Check the step's crops, and return those that it encodes ahead of their spans."""
        ahead, images = [], self.limits.images
        arrays = (step.crop_starts, step.crop_keys, step.crop_layers)
        by_span = zip(*(split(each, step.crop_counts) for each in arrays), strict=True)
        for span, (starts, keys, layers) in enumerate(by_span if images else ()):
            start, end = step.starts[span], step.starts[span] + step.lengths[span]
            named = dict(zip(starts, zip(keys, layers, strict=True), strict=True))
            for placed in self.crops[step.id][span]:
                if placed.start in named:
                    assert self.keyed[named[placed.start][0]].pixels == placed.crop.pixels
                if max(start, placed.start) < min(end, placed.end):
                    assert named[placed.start][1] == images.layers
                    assert not images.whole_crops or start <= placed.start < placed.end <= end
                elif placed.start in named:
                    ahead.append(list(placed.crop.pixels))
        return ahead

    def run(self, step):
        limits = self.limits
        assert len(set(step.slots.tolist())) == len(step.slots)
        assert step.lengths.sum() <= limits.max_tokens
        assert step.lengths.min() >= (not limits.images) and step.lengths.max() <= limits.max_span
        tables = self._tables(step)
        assert not step.awaits_masks
        banned = split(step.bias_ids, step.bias_counts)
        masked = [masked_out(mask) for mask in unpack_masks(step, TOKENS.stop)]
        starts, rows, finite, drafts = step.starts.tolist(), [], [], []
        assert step.adapter_slots.max() < (limits.lora.slots if limits.lora else 0)
        origins = [self.adapters[slot] for slot in step.adapter_slots.tolist()]
        for span, tokens in enumerate(self.inputs(step)):
            start, history = starts[span], self.history[step.slots[span]]
            assert len(tokens) == step.lengths[span], "a token has not reached the first stage"
            drafts += tokens[len(tokens) - step.draft_counts[span] :]
            before = functools.reduce(mix, history[:start], origins[span])
            for position, token in enumerate(tokens, start):
                for group, table in enumerate(tables[span]):
                    self.cache[self._place(table, position)] = group, token, before
                before = mix(before, token)
        for slot, index in step.restores.reshape(-1, 2).tolist():
            self.states[slot] = self.snapshots[index]
        for span, own_tables in enumerate(tables):
            end = starts[span] + int(step.lengths[span])
            if not step.lengths[span]:
                finite.append(True)
                continue
            context = self.history[step.slots[span]][:end]
            befores = list(itertools.accumulate(context, mix, initial=origins[span]))
            is_sound = self._check_cache(own_tables, context, befores, starts[span])
            if limits.snapshots:
                certain = end - int(step.draft_counts[span])
                assert certain // limits.block_size == end // limits.block_size
                is_sound &= self._recur(
                    int(step.slots[span]), context[:certain], befores, starts[span], is_sound
                )
            if not is_sound:
                for table, position in itertools.product(own_tables, range(starts[span], end)):
                    self.cache[self._place(table, position)] = DAMAGED
            finite.append(self.nan_token not in context)
            rows += self._logit_rows(
                step, span, context, banned[span], masked[span], origins[span] if is_sound else -1
            )
        for slot, index in step.saves.reshape(-1, 2).tolist():
            self.snapshots[index] = self.states[slot]
        checked = zip(step.checked_blocks.tolist(), step.checked_lengths.tolist(), strict=True)
        sums = [mix(*self.read("block", block)[:fill]) for block, fill in checked]
        sums += [mix(self.read("state", index)) for index in step.checked_states.tolist()]
        states, tokens = zip(*rows, strict=True) if rows else ((), ())
        scored = max(step.logprobs.max(), step.prompt_logprobs.max()) != NO_LOGPROBS
        return StepResult(
            step_id=step.id,
            finite=np.array(finite, np.uint8),
            checksums=np.array(states, np.int64),
            tokens=np.array(tokens, np.int32),
            logprobs=np.array([-(state % 100) for state in states] * int(scored), np.float32),
            ranks=np.ones(len(states), np.int32),
            top_width=0,
            top_ids=np.empty(0, np.int32),
            top_logprobs=np.empty(0, np.float32),
            drafts=np.array(drafts, np.int32),
            cache_sums=np.array(sums, np.int64),
        )

    def read(self, part, place):
        size = self.limits.block_size
        if part == "state":
            return self.snapshots[place]
        return self.cache[place * size : (place + 1) * size]

    def write(self, part, place, entry):
        if part == "state":
            self.snapshots[place] = entry
        else:
            self.cache[place * len(entry) : (place + 1) * len(entry)] = entry

    def _tables(self, step):
        """Return each span's table in each group, as a dict from a block's index to its id."""
        size, tables = self.limits.block_size, []
        offsets = table_offsets(step, self.limits.windows, size)
        for span, (start, length) in enumerate(zip(step.starts, step.lengths, strict=True)):
            tables.append([])
            for window, offset in zip(self.limits.windows, offsets, strict=True):
                first = max(start + 1 - window, 0) // size if window else 0
                indices = range(first, (start + length - 1) // size + 1)
                tables[-1].append({i: int(step.blocks[offset[span] + i]) for i in indices})
        assert len(step.blocks) <= self.limits.max_table_entries
        return tables

    def _check_cache(self, tables, context, befores, start):
        """Check every entry that the span attends to, and return False if any is damaged."""
        is_sound = True
        for group, (window, table) in enumerate(zip(self.limits.windows, tables, strict=True)):
            for position in range(max(start + 1 - window, 0) if window else 0, len(context)):
                expected = group, context[position], befores[position]
                found = self.cache[self._place(table, position)]
                assert found in (expected, DAMAGED), "a wrong cache entry"
                is_sound &= found == expected
        return is_sound

    def _recur(self, slot, context, befores, start, is_sound):
        if not is_sound or (start and self.states[slot] == DAMAGED):
            self.states[slot] = DAMAGED
            return False
        position, state = self.states[slot] if start else (0, befores[0])
        assert start - (self.limits.max_drafts or 0) <= position <= start  # past accepted drafts
        self.states[slot] = len(context), functools.reduce(mix, context[position:], state)
        assert self.states[slot][1] == befores[len(context)], "a wrong recurrent state"
        return True

    def _logit_rows(self, step, span, context, banned, masked, state):
        history, rows = self.history[step.slots[span]], []
        first = len(context) - int(step.logit_counts[span])
        for position, token in enumerate(context):
            state = mix(state, token)
            if position >= len(context) - 1 - step.draft_counts[span] and step.samples[span]:
                seed, is_greedy = int(step.seeds[span]), not step.temperatures[span]
                rows.append((state, choose(state, seed, banned, masked, is_greedy)))
                masked = () if unmasked_drafts(step)[span] else masked
                if self.limits.stages == 1:
                    history[position + 1 : position + 2] = [rows[-1][1]]
            elif position >= first:
                rows.append((state, history[position + 1]))
        return rows

    def _place(self, table, position):
        block, offset = divmod(position, self.limits.block_size)
        return table[block] * self.limits.block_size + offset
