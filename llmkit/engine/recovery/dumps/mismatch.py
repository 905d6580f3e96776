"""Makes the step for the dump of an audit, whose real steps ended long before."""

import itertools

from llmkit.engine.kv.block_table import BlockTable, first_visible_block
from llmkit.engine.limits import Limits
from llmkit.engine.request import Request
from llmkit.engine.scheduler.placement import Placement, Span, build_step
from llmkit.engine.scheduler.results import InflightStep


def step_at(request: Request, position: int, limits: Limits) -> InflightStep:
    """Return a step that computes one position of the request, and its logits."""
    placement, size, ids = Placement(request, b""), limits.block_size, itertools.count()
    placement.slot = 0
    for window in limits.windows:
        first = first_visible_block(window, position, size)
        blocks = itertools.islice(ids, position // size + 1 - first)
        placement.tables.append(BlockTable(window, size, blocks, first))
    span = Span(placement, position, 1, 1, position == len(request.tokens) - 1)
    return InflightStep(build_step(0, [span]), [span])
