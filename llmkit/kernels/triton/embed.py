"""Embedding lookup, in a dense or an int8 table."""

import triton
import triton.language as tl
from torch import Tensor

from llmkit.kernels.operands import Batch, Matrix
from llmkit.kernels.triton.launch import Call, await_inputs, call, jit

_BLOCK = 1024


def embed(table: Matrix, first_token: int, batch: Batch, out: Tensor) -> Call:
    return call(
        _embed,
        (len(out), triton.cdiv(table.inputs, _BLOCK)),
        table.data,
        table.groups.scales if table.groups else None,
        batch.history,
        batch.slots,
        batch.positions,
        out,
        first_token,
        table.outputs,
        table.inputs,
        batch.history.stride(0),
        table.groups.scales.stride(0) if table.groups else None,
        GROUP=table.groups.coding.group if table.groups else 0,
        BLOCK=_BLOCK,
    )


@jit
def _embed(
    table: tl.tensor,
    scales: tl.tensor,
    history: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    history_stride: tl.tensor,
    group_stride: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    place = tl.load(slots + row).to(tl.int64) * history_stride + tl.load(positions + row)
    token = tl.load(history + place).to(tl.int64) - first_token
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    found = tl.where((token >= 0) & (token < tokens), width, 0)
    values = tl.load(table + token * width + i, i < found, 0)
    if scales is not None:
        scale = tl.load(scales + i // GROUP * group_stride + token, i < found, 0.0)
        values = values.to(tl.int8, bitcast=True).to(tl.float32) * scale
    tl.store(out + row * width + i, values, i < width)
