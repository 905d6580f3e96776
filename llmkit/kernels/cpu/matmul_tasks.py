"""Divides a matmul into tasks, each a block of rows or an expert, times a run of panels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmkit.kernels.cpu.native import Call, FloatPointer, IntPointer, Kernel, ceil_div, inlined
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.cpu.tile import MAX_PANELS, MAX_ROWS, SLICE, TALL_PANELS, Rows
from llmkit.kernels.cpu.vector import advance, copy, floats_at
from llmkit.kernels.operands import Experts, Matrix, Routes

WIDENED_FLOATS = TALL_PANELS * SLICE * PANEL  # a task's scratch memory for unpacked weights

_BLOCK_ROWS = 16 * MAX_ROWS  # a slice of these rows and of a task's panels stays in the L2 cache
_TASK_WEIGHTS = 2**18  # at most, so that threads finish together and progress is reported often
_ZEROS = torch.zeros(MAX_PANELS * PANEL)


class Product(NamedTuple):
    """The arguments of a matmul that do not depend on the type of its weights."""

    x: FloatPointer
    bias: FloatPointer
    out: FloatPointer
    has_bias: int
    rows: int
    outputs: int
    out_stride: int
    inputs: int  # the floats in a row of x
    row_blocks: int  # or experts
    runs: int
    # Only for experts.
    order: IntPointer = _ZEROS
    bounds: IntPointer = _ZEROS
    stride: int = 0
    repeats: int = 0  # choices that read the same row of x

    def call(self, kernel: Kernel, arguments: tuple[Any, ...]) -> Call:
        scratch = PANEL
        if self.stride:
            scratch = self.inputs + ceil_div(self.stride // PANEL, self.runs) * PANEL
        tasks = self.row_blocks * self.runs
        return kernel.call(arguments, tasks, WIDENED_FLOATS + _BLOCK_ROWS * scratch)


def plan_linear(x: Tensor, matrix: Matrix, out: Tensor, threads: int) -> Product:
    count = ceil_div(out.shape[1], PANEL)
    # A task's first panels are not prefetched. That costs most when there is little arithmetic for
    # each byte, so those cases get larger tasks.
    most = _TASK_WEIGHTS * (4 if len(x) == 1 else 1) * (2 if matrix.groups else 1)
    return Product(
        x=x,
        bias=_ZEROS if matrix.bias is None else matrix.bias,
        out=out,
        has_bias=matrix.bias is not None,
        rows=len(x),
        outputs=out.shape[1],
        out_stride=out.stride(0),
        inputs=x.shape[1],
        row_blocks=ceil_div(len(x), _BLOCK_ROWS),
        runs=min(ceil_div(count * PANEL * matrix.inputs, most * threads) * threads, count),
    )


def plan_experts(x: Tensor, experts: Experts, routes: Routes, out: Tensor, threads: int) -> Product:
    return plan_linear(x, experts.matrix, out, threads)._replace(
        row_blocks=experts.count,
        order=routes.order,
        bounds=routes.bounds,
        stride=experts.stride,
        repeats=len(out) // len(x),
    )


@inlined
def run_task(a: Product, weights: Any, multiply: Any, task: int, widened: int) -> None:
    """Call `multiply(a, weights, widened, x, rows, first, end, out)` for the task's panels."""
    scratch = widened + 4 * WIDENED_FLOATS
    block, run = divmod(task, a.runs)
    count = (a.outputs + PANEL - 1) // PANEL
    first, end = count * run // a.runs, count * (run + 1) // a.runs
    if a.stride:
        _multiply_expert(a, weights, multiply, widened, block, first, end, floats_at(scratch))
        return
    top, bottom = a.rows * block // a.row_blocks, a.rows * (block + 1) // a.row_blocks
    whole = min(end, a.outputs // PANEL)
    x, out = advance(a.x, top * a.inputs), advance(a.out, top * a.out_stride)
    products = Rows(advance(out, first * PANEL), a.out_stride)
    multiply(a, weights, widened, x, bottom - top, first, whole, products)
    if whole < end:  # the last panel is wider than what is left of a row
        spare, column = floats_at(scratch), whole * PANEL
        multiply(
            a, weights, widened, x, bottom - top, whole, end, Rows(spare, end * PANEL - column)
        )
        for row in range(bottom - top):
            target = advance(out, row * a.out_stride + column)
            copy(advance(spare, row * PANEL), target, a.outputs - column)


@inlined
def _multiply_expert(
    a: Product, weights: Any, multiply: Any, widened: int, expert: int, first: int, end: int, x: Any
) -> None:
    """Gather the expert's rows into `x`, a block at a time, multiply, and scatter the results."""
    products = Rows(advance(x, _BLOCK_ROWS * a.inputs), (end - first) * PANEL)
    skipped, column = expert * a.stride // PANEL, first * PANEL
    for top in range(a.bounds[expert], a.bounds[expert + 1], _BLOCK_ROWS):
        rows = min(a.bounds[expert + 1] - top, _BLOCK_ROWS)
        for row in range(rows):
            source = advance(a.x, a.order[top + row] // a.repeats * a.inputs)
            copy(source, advance(x, row * a.inputs), a.inputs)
        multiply(a, weights, widened, x, rows, skipped + first, skipped + end, products)
        for row in range(rows):
            target = advance(a.out, a.order[top + row] * a.out_stride + column)
            width = min(products.stride, a.outputs - column)
            copy(advance(products.first, row * products.stride), target, width)
