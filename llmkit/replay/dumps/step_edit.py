"""Takes a dump's steps apart by request, and puts new steps together."""

import dataclasses
import itertools
from array import array
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from llmkit.engine.masks import pack_masks, unpack_masks, with_masks
from llmkit.engine.recovery.dumps.format import Arrays, Dump, Manifest, RequestRecord
from llmkit.engine.request import Request
from llmkit.engine.scheduler.placement import Placement, Span, build_step
from llmkit.engine.step import Step, select_spans

REBUILD_STEP_ID = 2**62  # no recorded step has it, and no `step=` fault can name it


@dataclass(frozen=True)
class RecordedSpan:
    """One request's span in one step, with all that is needed to compute it afresh."""

    record: RequestRecord
    tokens: list[int]
    checksums: list[int]
    slot: int
    blocks: list[int]
    start: int
    length: int
    logit_count: int = 1
    samples: bool = True
    mask: bytes | None = None

    @property
    def end(self) -> int:
        return self.start + self.length

    def placement(self) -> Placement:
        record = self.record
        request = Request(record.id, self.tokens[: record.prompt_len], record.params)
        request.tokens = array("i", self.tokens)
        placement = Placement(request, b"")
        placement.slot, placement.blocks = self.slot, array("i", self.blocks)
        return placement


def failed_step_index(dump: Dump) -> int:
    """The step that the failing rank was in; otherwise the oldest in flight."""
    ids, rank = [step.id for step in dump.arrays.steps], dump.manifest.incident.cause.rank
    began = -1 if rank is None else dump.manifest.ranks[rank].report.step
    return ids.index(began) if began in ids else 0


def failed_lanes(dump: Dump) -> list[RecordedSpan]:
    return lanes_of(dump, failed_step_index(dump)) if dump.arrays.steps else []


def lanes_of(dump: Dump, step_index: int) -> list[RecordedSpan]:
    step, arrays = dump.arrays.steps[step_index], dump.arrays
    tables = np.split(step.blocks, step.block_counts.cumsum()[:-1])
    tails = np.split(step.tails, step.tail_counts.cumsum()[:-1])
    masks = unpack_masks(step, dump.manifest.checkpoint.spec.vocab_size)
    lanes = []
    for span, request in enumerate(dump.manifest.span_requests[step_index]):
        start, length = int(step.starts[span]), int(step.lengths[span])
        tokens = arrays.tokens[request].tolist()
        tokens += tails[span][max(len(tokens) - start, 0) :].tolist()  # guesses
        lanes.append(
            RecordedSpan(
                record=dump.manifest.requests[request],
                tokens=tokens + [0] * (start + length - len(tokens)),  # sampled, and never seen
                checksums=arrays.checksums[request].tolist(),
                slot=int(step.slots[span]),
                blocks=tables[span].tolist(),
                start=start,
                length=length,
                logit_count=int(step.logit_counts[span]),
                samples=bool(step.samples[span]),
                mask=masks[span],
            )
        )
    return lanes


def rebuild_steps(dump: Dump) -> Iterator[tuple[Step, list[RecordedSpan]]]:
    """Steps that put back, into the same slots and blocks, what the recorded ones read."""
    limits = dump.manifest.limits
    spans: list[tuple[Span, RecordedSpan]] = []
    budget = limits.max_tokens if limits else 0
    for lane, position in _missing(dump):
        assert limits
        placement, scored = lane.placement(), lane.record.first_scored
        # One token more than the dump has, in case a recorded span scores a dropped one.
        placement.request.tokens.append(0)
        while position < lane.start:
            length = min(lane.start - position, budget)
            position += length
            logits = min(max(position - scored, 0), length) if lane.checksums else 0
            spans.append((Span(placement, position - length, length, logits, False), lane))
            budget -= length
            if not budget:
                yield _rebuild_step(spans)
                spans, budget = [], limits.max_tokens
    if spans:
        yield _rebuild_step(spans)


def rebuild_size(dump: Dump) -> int:
    return sum(lane.start - position for lane, position in _missing(dump))


def _missing(dump: Dump) -> Iterator[tuple[RecordedSpan, int]]:
    """Each request's first span, and where its rebuild starts: a shared block is built once."""
    slots, built = set[int](), set[int]()
    for index in range(len(dump.arrays.steps)):
        assert dump.manifest.limits
        size = dump.manifest.limits.block_size
        for lane in lanes_of(dump, index):
            if lane.slot not in slots:
                slots.add(lane.slot)
                reusable = max(min(lane.start - 1, lane.record.first_scored), 0) // size
                if dump.manifest.checkpoint.spec.delta:
                    reusable = 0  # its state follows from every token
                shared = itertools.takewhile(built.__contains__, lane.blocks[:reusable])
                yield lane, len(list(shared)) * size
                built.update(lane.blocks[: lane.start // size])


def _rebuild_step(spans: list[tuple[Span, RecordedSpan]]) -> tuple[Step, list[RecordedSpan]]:
    step = build_step(REBUILD_STEP_ID, [span for span, _ in spans])
    return step, [lane for _, lane in spans]


def compose(manifest: Manifest, lanes: Sequence[RecordedSpan], step_id: int) -> Dump:
    """A dump of one step made of `lanes`."""
    spans = [Span(x.placement(), x.start, x.length, x.logit_count, x.samples) for x in lanes]
    masks = pack_masks(step_id, [lane.mask for lane in lanes])
    arrays = Arrays(
        steps=[with_masks(build_step(step_id, spans), masks)],
        tokens=[np.array(lane.tokens, np.int32) for lane in lanes],
        checksums=[np.array(lane.checksums, np.int64) for lane in lanes],
    )
    records, order = [lane.record for lane in lanes], list(range(len(lanes)))
    return Dump(replace(manifest, requests=records, span_requests=[order]), arrays)


def keep_requests(dump: Dump, kept: Collection[int]) -> Dump:
    """The same steps without the spans of other requests."""
    numbers = {old: new for new, old in enumerate(sorted(kept))}
    steps, span_requests = [], []
    for step, requests in zip(dump.arrays.steps, dump.manifest.span_requests, strict=True):
        mask = np.array([request in numbers for request in requests])
        if mask.any():
            token_masks = unpack_masks(step, dump.manifest.checkpoint.spec.vocab_size)
            kept_masks = pack_masks(step.id, list(itertools.compress(token_masks, mask)))
            steps.append(with_masks(select_spans(step, mask), kept_masks))
            span_requests.append([numbers[request] for request in requests if request in numbers])
    records = [dump.manifest.requests[old] for old in numbers]
    arrays = Arrays(
        steps=steps,
        tokens=[dump.arrays.tokens[old] for old in numbers],
        checksums=[dump.arrays.checksums[old] for old in numbers],
    )
    return Dump(replace(dump.manifest, requests=records, span_requests=span_requests), arrays)


def keep_positions(lane: RecordedSpan, kept: Sequence[int], block_size: int) -> RecordedSpan:
    """The same request without its other tokens. Its checksums no longer apply."""
    start = min(sum(position < lane.start for position in kept), len(kept) - 1)
    prompt_len = max(sum(position < lane.record.prompt_len for position in kept), 1)
    length = len(kept) - start
    return dataclasses.replace(
        lane,
        record=replace(lane.record, prompt_len=prompt_len, first_scored=prompt_len - 1),
        tokens=[lane.tokens[position] for position in kept],
        checksums=[],
        blocks=lane.blocks[: -(-len(kept) // block_size)],
        start=start,
        length=length,
        logit_count=min(lane.logit_count, length),
        samples=lane.logit_count > 0,
    )
