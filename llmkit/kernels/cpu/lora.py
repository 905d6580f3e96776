"""LoRA's kernels. A task has one module, and a block of the rows of one adapter.

A tile is four rows by two vectors of weights. A short tile repeats its last row, so each result is
summed in the same order in any batch.
"""

from typing import Any, NamedTuple

from torch import Tensor

from llmkit.kernels.cpu import panels
from llmkit.kernels.cpu.embed import Tokens, table_row
from llmkit.kernels.cpu.native import (
    Address,
    Call,
    FloatPointer,
    IntPointer,
    helper,
    inlined,
    kernel,
)
from llmkit.kernels.cpu.panels import BFLOAT16, FLOAT16, FLOAT32, item_bytes, load_weights
from llmkit.kernels.cpu.vector import (
    LANES,
    advance,
    fma,
    lane_sum,
    load,
    prefetch_line,
    splat,
    store,
)
from llmkit.kernels.operands import Batch, LoraRows, LoraWeights

_TILE_ROWS = 4
_BLOCK_ROWS = 8 * _TILE_ROWS
_AHEAD = 512  # bytes of each row of B that are prefetched


class _Adapters(NamedTuple):
    a: Address
    b: Address
    ranks: IntPointer
    order: IntPointer
    bounds: IntPointer
    kind: int
    slots: int
    modules: int
    max_rank: int
    inputs: int
    outputs: int

    @classmethod
    def of(cls, lora: LoraWeights, rows: LoraRows) -> "_Adapters":
        tensors = lora.a, lora.b, lora.ranks, rows.order, rows.bounds
        slots, modules, max_rank, inputs = lora.a.shape
        kind = panels.KINDS[lora.a.dtype]
        return cls(*tensors, kind, slots, modules, max_rank, inputs, lora.b.shape[-1])


class _Shrink(NamedTuple):
    lora: _Adapters
    x: FloatPointer
    out: FloatPointer


class _Embed(NamedTuple):
    lora: _Adapters
    tokens: Tokens
    out: FloatPointer


class _Expand(NamedTuple):
    lora: _Adapters
    shrunk: FloatPointer
    out: FloatPointer
    columns: IntPointer


def lora_shrink(x: Tensor, lora: LoraWeights, rows: LoraRows, out: Tensor) -> Call:
    return _shrink.call(_Shrink(_Adapters.of(lora, rows), x, out), _count_tasks(lora, rows))


def lora_embed(
    lora: LoraWeights, first_token: int, batch: Batch, rows: LoraRows, out: Tensor
) -> Call:
    arguments = _Embed(_Adapters.of(lora, rows), Tokens.of(batch, first_token), out)
    return _embed.call(arguments, _count_tasks(lora, rows))


def lora_expand(shrunk: Tensor, lora: LoraWeights, rows: LoraRows, out: Tensor) -> Call:
    arguments = _Expand(_Adapters.of(lora, rows), shrunk, out, lora.ranks.new_tensor(lora.bounds))
    return _expand.call(arguments, _count_tasks(lora, rows))


def _count_tasks(lora: LoraWeights, rows: LoraRows) -> int:
    """Enough tasks for any division of the rows among the slots."""
    used = min(len(lora.ranks), len(rows.order))
    return (used + (len(rows.order) - used) // _BLOCK_ROWS) * lora.modules


@helper
def _locate(lora: _Adapters, task: int) -> tuple[int, int, int, int, int]:
    """The task's slot, module, rank, and range in `order`. The rank is 0 if it has no work."""
    block, module = divmod(task, lora.modules)
    for slot in range(lora.slots):
        first, end = lora.bounds[slot], lora.bounds[slot + 1]
        top = first + block * _BLOCK_ROWS
        if top < end:
            rank = lora.ranks[slot * lora.modules + module]
            return slot, module, rank, top, min(top + _BLOCK_ROWS, end)
        block -= (end - first + _BLOCK_ROWS - 1) // _BLOCK_ROWS
    return 0, 0, 0, 0, 0


@helper
def _tile_rows(lora: _Adapters, top: int, end: int, matrix: Any, stride: int) -> Any:
    """Pointers to the rows of `matrix` that a tile has."""
    order, last = lora.order, end - 1
    return (
        advance(matrix, order[top] * stride),
        advance(matrix, order[min(top + 1, last)] * stride),
        advance(matrix, order[min(top + 2, last)] * stride),
        advance(matrix, order[min(top + 3, last)] * stride),
    )


@helper
def _add_products(x: Any, w: Any, sums: Any) -> Any:
    return (
        fma(x[0], w, sums[0]),
        fma(x[1], w, sums[1]),
        fma(x[2], w, sums[2]),
        fma(x[3], w, sums[3]),
    )


@kernel(_Shrink, common=False)
def _shrink(call: Any, task: int, scratch: int) -> None:
    if call[0].lora.kind == BFLOAT16:  # each branch is compiled for its type
        _shrink_block(BFLOAT16, call[0], task)
    elif call[0].lora.kind == FLOAT16:
        _shrink_block(FLOAT16, call[0], task)
    else:
        _shrink_block(FLOAT32, call[0], task)


@inlined
def _shrink_block(kind: int, a: _Shrink, task: int) -> None:
    lora, size = a.lora, item_bytes(kind)
    slot, module, rank, first, end = _locate(lora, task)
    width, shrunk = lora.inputs, advance(a.out, module * lora.max_rank)
    weights = lora.a + (slot * lora.modules + module) * lora.max_rank * width * size
    for top in range(first, end, _TILE_ROWS):
        x = _tile_rows(lora, top, end, a.x, width)
        out = _tile_rows(lora, top, end, shrunk, lora.modules * lora.max_rank)
        for r in range(0, rank, 2):
            other = min(r + 1, rank - 1)
            row, next_row = weights + r * width * size, weights + other * width * size
            sums = next_sums = (splat(0.0), splat(0.0), splat(0.0), splat(0.0))
            for k in range(0, width, LANES):
                prefetch_line(row + (4 * width + 2 * k) * size)
                values = (
                    load(x[0], k, width, 0.0),
                    load(x[1], k, width, 0.0),
                    load(x[2], k, width, 0.0),
                    load(x[3], k, width, 0.0),
                )
                sums = _add_products(values, load_weights(kind, row, k, width), sums)
                next_sums = _add_products(values, load_weights(kind, next_row, k, width), next_sums)
            for i in range(_TILE_ROWS):
                out[i][r], out[i][other] = lane_sum(sums[i]), lane_sum(next_sums[i])


@kernel(_Embed, common=False)
def _embed(call: Any, task: int, scratch: int) -> None:
    a, lora = call[0], call[0].lora
    slot, _, rank, first, end = _locate(lora, task)
    for index in range(first, end):
        row = lora.order[index]
        token = table_row(a.tokens, row)
        for r in range(rank):
            value, place = 0.0, (slot * lora.max_rank + r) * lora.inputs + token
            if 0 <= token < lora.inputs:
                value = panels.read(lora.kind, lora.a + place * item_bytes(lora.kind), 0)
            a.out[row * lora.max_rank + r] = value


@kernel(_Expand, common=False)
def _expand(call: Any, task: int, scratch: int) -> None:
    if call[0].lora.kind == BFLOAT16:
        _expand_block(BFLOAT16, call[0], task)
    elif call[0].lora.kind == FLOAT16:
        _expand_block(FLOAT16, call[0], task)
    else:
        _expand_block(FLOAT32, call[0], task)


@inlined
def _expand_block(kind: int, a: _Expand, task: int) -> None:
    lora, size = a.lora, item_bytes(kind)
    slot, module, rank, first, end = _locate(lora, task)
    if not rank:
        return
    width, stop = lora.outputs, a.columns[module + 1]
    weights = lora.b + slot * lora.max_rank * width * size
    shrunk = advance(a.shrunk, module * lora.max_rank)
    for top in range(first, end, _TILE_ROWS):
        x = _tile_rows(lora, top, end, shrunk, lora.modules * lora.max_rank)
        out = _tile_rows(lora, top, end, a.out, width)
        for j in range(a.columns[module], stop, 2 * LANES):
            left = right = (splat(0.0), splat(0.0), splat(0.0), splat(0.0))
            for r in range(rank):
                row = weights + r * width * size
                prefetch_line(row + j * size + _AHEAD)
                values = splat(x[0][r]), splat(x[1][r]), splat(x[2][r]), splat(x[3][r])
                left = _add_products(values, load_weights(kind, row, j, stop), left)
                right = _add_products(values, load_weights(kind, row, j + LANES, stop), right)
            for i in range(min(_TILE_ROWS, end - top)):
                store(out[i], j, stop, load(out[i], j, stop, 0.0) + left[i])
                store(out[i], j + LANES, stop, load(out[i], j + LANES, stop, 0.0) + right[i])
