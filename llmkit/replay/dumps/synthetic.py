"""Makes a dump with made-up tokens from the shape of a step."""

import itertools
import random
import time
from collections.abc import Sequence

from llmkit.checkpoint.spec import Checkpoint
from llmkit.engine.limits import Limits
from llmkit.engine.recovery.dumps.format import Dump, Manifest, RequestRecord
from llmkit.engine.recovery.incident import Cause, Incident
from llmkit.engine.request import TokenParams
from llmkit.errors import DumpError
from llmkit.replay.dumps.step_edit import RecordedSpan, compose
from llmkit.replay.report import RequestShape

BLOCK_SIZE = 16
_MOST_TOKENS = 2**25
_LEAST_STEP = 2048  # tokens; the cache is rebuilt in steps of this size


def make_lanes(
    shapes: Sequence[RequestShape], vocab_size: int, params: TokenParams
) -> list[RecordedSpan]:
    shapes = [shape for shape in shapes if shape.scheduled_tokens > 0 <= shape.computed_tokens]
    ends = [shape.computed_tokens + shape.scheduled_tokens for shape in shapes]
    if not 0 < sum(ends) <= _MOST_TOKENS:
        raise DumpError(f"A step to replay has 1 to {_MOST_TOKENS} tokens, not {sum(ends)}.")
    draw, blocks = random.Random(0), itertools.count()
    return [
        RecordedSpan(
            record=RequestRecord(id=shape.id, prompt_len=end, first_scored=end - 1, params=params),
            tokens=draw.choices(range(vocab_size), k=end),
            checksums=[],
            slot=slot,
            blocks=list(itertools.islice(blocks, -(-end // BLOCK_SIZE))),
            start=shape.computed_tokens,
            length=shape.scheduled_tokens,
        )
        for slot, (shape, end) in enumerate(zip(shapes, ends, strict=True))
    ]


def make_dump(lanes: Sequence[RecordedSpan], checkpoint: Checkpoint, cause: str) -> Dump:
    step_tokens = max(sum(lane.length for lane in lanes), _LEAST_STEP)
    limits = Limits(
        num_blocks=sum(len(lane.blocks) for lane in lanes),
        block_size=BLOCK_SIZE,
        max_model_len=max(lane.end for lane in lanes) + 1,
        max_seqs=len(lanes),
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
    return compose(manifest, lanes, step_id=0)
