"""Makes the step for the dump of an audit, whose real steps ended long before."""

import itertools

from llmkit.engine.kv.block_table import BlockTable, first_visible_block
from llmkit.engine.limits import Limits
from llmkit.engine.request import Request
from llmkit.engine.scheduler.placement import Placement, Span, build_step
from llmkit.engine.scheduler.results import InflightStep
from llmkit.engine.step import NO_ADAPTER


def step_at(request: Request, position: int, limits: Limits) -> InflightStep:
    """Return a step that computes the logits at a position, and as little else as it can."""
    placement, size, ids = Placement(request, b""), limits.block_size, itertools.count()
    placement.slot, start, end = 0, position, position + 1
    placement.adapter_slot = 0 if request.adapter else NO_ADAPTER
    if limits.whole_prompts:
        start, end = 0, len(request.tokens)
    elif limits.whole_crops:
        crops = (each for each in request.crops if each.start <= position < each.end)
        start, end = next(((each.start, each.end) for each in crops), (start, end))
    for window in limits.windows:
        first = first_visible_block(window, start, size)
        blocks = itertools.islice(ids, -(-end // size) - first)
        placement.tables.append(BlockTable(window, size, blocks, first))
    logit_count = end - max(start, request.first_scored)
    span = Span(placement, start, end - start, logit_count, end == len(request.tokens))
    return InflightStep(build_step(0, [span]), [span])
