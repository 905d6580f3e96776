"""Builds a dump with random tokens from the shape of a step."""

import itertools
import random
import time
from collections.abc import Sequence

from llmkit.checkpoint.spec import Checkpoint
from llmkit.engine.kv.block_table import BlockTable
from llmkit.engine.limits import Limits
from llmkit.engine.recovery.dumps.format import Dump, Manifest, RequestRecord
from llmkit.engine.recovery.incident import Cause, Incident
from llmkit.engine.request import TokenParams
from llmkit.errors import DumpError
from llmkit.replay.dumps.step_edit import RecordedSpan, compose
from llmkit.replay.report import RequestShape

BLOCK_SIZE = 16
_MAX_TOKENS = 2**25
_MIN_STEP_TOKENS = 2048  # the cache is rebuilt in steps of at least this size


def make_spans(
    shapes: Sequence[RequestShape], vocab_size: int, params: TokenParams
) -> list[RecordedSpan]:
    """Return spans of the given shapes, with seeded random tokens and no shared blocks."""
    shapes = [shape for shape in shapes if shape.scheduled_tokens > 0 <= shape.computed_tokens]
    ends = [shape.computed_tokens + shape.scheduled_tokens for shape in shapes]
    if not 0 < sum(ends) <= _MAX_TOKENS:
        raise DumpError(f"A step to replay has 1 to {_MAX_TOKENS} tokens, not {sum(ends)}.")
    draw, blocks = random.Random(0), itertools.count()
    return [
        RecordedSpan(
            record=RequestRecord(id=shape.id, prompt_len=end, first_scored=end - 1, params=params),
            tokens=draw.choices(range(vocab_size), k=end),
            checksums=[],
            slot=slot,
            tables=[BlockTable(0, BLOCK_SIZE, itertools.islice(blocks, -(-end // BLOCK_SIZE)))],
            start=shape.computed_tokens,
            length=shape.scheduled_tokens,
        )
        for slot, (shape, end) in enumerate(zip(shapes, ends, strict=True))
    ]


def make_dump(spans: Sequence[RecordedSpan], checkpoint: Checkpoint, cause: str) -> Dump:
    """Return a dump of one step, with limits that are just large enough for `spans`."""
    if checkpoint.spec.pooling:
        raise DumpError("A step from a log can only be replayed on a model that generates.")
    step_tokens = max(sum(span.length for span in spans), _MIN_STEP_TOKENS)
    limits = Limits(
        num_blocks=sum(len(span.blocks) for span in spans),
        block_size=BLOCK_SIZE,
        max_model_len=max(span.end for span in spans) + 1,
        max_seqs=len(spans),
        max_tokens=step_tokens,
        max_span=step_tokens,
    )
    recorded = Cause(kind="crash", rank=None, text=cause, signature="")
    manifest = Manifest(
        incident=Incident(id="synthetic", time=time.time(), cause=recorded),
        config={},
        versions={},
        checkpoint=checkpoint,
        limits=limits,
        ranks=[],
        edits=("synthetic",),
    )
    return compose(manifest, spans, step_id=0)
