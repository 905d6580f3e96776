"""Matrix multiplication and embedding lookup."""

from collections.abc import Callable

import torch
from torch import Tensor

from llmkit.kernels.codes import unpack_codes
from llmkit.kernels.operands import Batch, Matrix

_ROWS_AT_ONCE = 512  # so that a long prompt reports progress even on an overloaded machine
_WIDENED_AT_ONCE = 2**20  # weights; a whole vocabulary in float32 would not fit beside the model


def widen(matrix: Matrix, outputs: slice | Tensor) -> Tensor:
    """Return the weights of the given outputs, in float32."""
    values, groups = matrix.data[outputs], matrix.groups
    if not groups:
        return values.float()
    values = unpack_codes(values, groups.coding.format.bits, matrix.inputs)
    return groups.of_outputs(values, outputs).decode(groups.coding)


def linear(x: Tensor, matrix: Matrix, out: Tensor, advance: Callable[[], None]) -> None:
    for rows, results in zip(x.split(_ROWS_AT_ONCE), out.split(_ROWS_AT_ONCE), strict=True):
        _multiply(rows, matrix, results, advance)


def _multiply(x: Tensor, matrix: Matrix, out: Tensor, advance: Callable[[], None]) -> None:
    width = max(_WIDENED_AT_ONCE // matrix.inputs, 1)
    x = x.float()
    for start in range(0, matrix.outputs, width):
        columns = slice(start, min(start + width, matrix.outputs))
        product = x @ widen(matrix, columns).T
        out[:, columns] = product if matrix.bias is None else product + matrix.bias[columns]
        advance()


def embed(table: Matrix, first_token: int, batch: Batch, out: Tensor) -> None:
    rows = batch.history[batch.slots, batch.positions] - first_token
    inside = (rows >= 0) & (rows < table.outputs)
    out.copy_(torch.where(inside[:, None], widen(table, rows * inside), 0))
