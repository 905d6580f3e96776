"""LoRA's kernels. Their unit of work is one module, for a block of the rows of one adapter."""

from typing import Any, NamedTuple

from torch import Tensor

from llmkit.kernels.cpu import panels
from llmkit.kernels.cpu.embed import Tokens, table_row
from llmkit.kernels.cpu.lora_tile import TILE_ROWS, Update, multiply
from llmkit.kernels.cpu.native import Address, Call, FloatPointer, IntPointer, helper, kernel
from llmkit.kernels.cpu.panels import item_bytes
from llmkit.kernels.cpu.vector import advance
from llmkit.kernels.operands import Batch, LoraRows, LoraWeights

_BLOCK_ROWS = 8 * TILE_ROWS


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
    tasks: int

    @classmethod
    def of(cls, lora: LoraWeights, rows: LoraRows, threads: int) -> "_Adapters":
        tensors = lora.a, lora.b, lora.ranks, rows.order, rows.bounds
        # A decode step's units are too small for a task each, and may not exist.
        tasks = threads + len(rows.order) // _BLOCK_ROWS
        sizes = len(lora.a), lora.modules, lora.max_rank, lora.a.shape[-1], lora.b.shape[-1]
        return cls(*tensors, panels.KINDS[lora.a.dtype], *sizes, tasks)


class _Product(NamedTuple):
    lora: _Adapters
    x: FloatPointer
    out: FloatPointer
    expands: int = 0
    columns: IntPointer = 0


class _Embed(NamedTuple):
    lora: _Adapters
    tokens: Tokens
    out: FloatPointer


def lora_shrink(x: Tensor, lora: LoraWeights, rows: LoraRows, out: Tensor, threads: int) -> Call:
    adapters = _Adapters.of(lora, rows, threads)
    return _multiply.call(_Product(adapters, x, out), adapters.tasks)


def lora_expand(x: Tensor, lora: LoraWeights, rows: LoraRows, out: Tensor, threads: int) -> Call:
    adapters, columns = _Adapters.of(lora, rows, threads), lora.ranks.new_tensor(lora.bounds)
    return _multiply.call(_Product(adapters, x, out, True, columns), adapters.tasks)


def lora_embed(
    lora: LoraWeights, first_token: int, batch: Batch, rows: LoraRows, out: Tensor
) -> Call:
    adapters = _Adapters.of(lora, rows, 1)
    return _embed.call(_Embed(adapters, Tokens.of(batch, first_token), out), adapters.tasks)


@kernel(_Product, common=False)
def _multiply(call: Any, task: int, scratch: int) -> None:
    a, lora = call[0], call[0].lora
    size, shrunk_width = item_bytes(lora.kind), lora.modules * lora.max_rank
    for unit in _units_of(lora, task):
        slot, module, rank, first, count = _locate(lora, unit)
        if not rank:
            continue
        if a.expands:
            column, stride = int(a.columns[module]), lora.outputs
            weights = lora.b + (slot * lora.max_rank * stride + column) * size
            x, x_stride = advance(a.x, module * lora.max_rank), shrunk_width
            out, out_stride = advance(a.out, column), stride
            columns = a.columns[module + 1] - column
        else:
            columns = stride = lora.inputs
            weights = lora.a + (slot * lora.modules + module) * lora.max_rank * stride * size
            x, x_stride = a.x, stride
            out, out_stride = advance(a.out, module * lora.max_rank), shrunk_width
        update = Update(
            a.expands, lora.kind, weights, rank, columns, stride, x, x_stride, out, out_stride
        )
        multiply(update, advance(lora.order, first), count)


@kernel(_Embed, common=False)
def _embed(call: Any, task: int, scratch: int) -> None:
    a, lora = call[0], call[0].lora
    for unit in _units_of(lora, task):
        slot, _, rank, first, count = _locate(lora, unit)
        for index in range(first, first + count):
            row = lora.order[index]
            token = table_row(a.tokens, row)
            for r in range(rank):
                value, place = 0.0, (slot * lora.max_rank + r) * lora.inputs + token
                if 0 <= token < lora.inputs:
                    value = panels.read(lora.kind, lora.a + place * item_bytes(lora.kind), 0)
                a.out[row * lora.max_rank + r] = value


@helper
def _count_blocks(lora: _Adapters, slot: int) -> Any:
    return (lora.bounds[slot + 1] - lora.bounds[slot] + _BLOCK_ROWS - 1) // _BLOCK_ROWS


@helper
def _units_of(lora: _Adapters, task: int) -> range:
    units = 0
    for slot in range(lora.slots):
        units += _count_blocks(lora, slot) * lora.modules
    return range(units * task // lora.tasks, units * (task + 1) // lora.tasks)


@helper
def _locate(lora: _Adapters, unit: int) -> tuple[int, int, int, int, int]:
    """The unit's slot, module and rank, and the start and the number of its rows in `order`."""
    block, module, slot = unit // lora.modules, unit % lora.modules, 0
    while block >= _count_blocks(lora, slot):
        block -= _count_blocks(lora, slot)
        slot += 1
    first = lora.bounds[slot] + block * _BLOCK_ROWS
    rank = lora.ranks[slot * lora.modules + module]
    return slot, module, rank, first, min(lora.bounds[slot + 1] - first, _BLOCK_ROWS)
