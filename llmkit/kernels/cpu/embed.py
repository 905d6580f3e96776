"""Embedding lookup in a matrix that is stored in the panel layout of matrix multiplication."""

from typing import Any, NamedTuple

from torch import Tensor

from llmkit.kernels.cpu import codes, packed_bf16, panels, quads
from llmkit.kernels.cpu.native import Address, Call, FloatPointer, IntPointer, kernel
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.operands import Batch, Matrix


class _Embed(NamedTuple):
    table: Address
    history: IntPointer
    slots: IntPointer
    positions: IntPointer
    out: FloatPointer
    kind: int
    first_token: int
    tokens: int
    width: int
    history_stride: int
    # Only for weights packed in 12 bits.
    packed_12bit: int = 0
    base: int = 0
    spilled: Address = 0
    # Only for int8.
    scales: FloatPointer = 0
    group_stride: int = 0
    group: int = 0
    has_quads: int = 0
    panel_bytes: int = 0


def embed(table: Matrix, first_token: int, batch: Batch, out: Tensor) -> Call:
    arguments = _Embed(
        table.data,
        batch.history,
        batch.slots,
        batch.positions,
        out,
        0 if table.groups else panels.KINDS[table.data.dtype],
        first_token,
        table.outputs,
        table.inputs,
        batch.history.stride(0),
    )
    if groups := table.groups:
        arguments = arguments._replace(
            scales=groups.scales,
            group_stride=groups.scales.stride(0),
            group=groups.coding.group,
            has_quads=quads.has_quads(table),
            panel_bytes=table.data[0].nbytes,
        )
    if packed_12bit := table.packed_12bit:
        arguments = arguments._replace(packed_12bit=True, **packed_12bit._asdict())
    return _embed.call(arguments, len(out), table.inputs * PANEL // 2)


@kernel(_Embed)
def _embed(call: Any, row: int, scratch: int) -> None:
    a = call[0]
    token = a.history[a.slots[row] * a.history_stride + a.positions[row]] - a.first_token
    row_bytes = PANEL * panels.item_bytes(a.kind)
    panel = a.table + token // PANEL * (a.panel_bytes if a.group else a.width * row_bytes)
    if a.packed_12bit and 0 <= token < a.tokens:
        depth, panel = a.width // packed_bf16.QUAD, scratch
        packed_bf16.restore_quads(a.table, token // PANEL * depth, depth, a.base, a.spilled, panel)
    for k in range(a.width):
        if not 0 <= token < a.tokens:
            value = 0.0
        elif a.group:
            scale = a.scales[k // a.group * a.group_stride + token]
            value = codes.read_int8(panel, k, token % PANEL, a.has_quads) * scale
        else:
            value = panels.read(a.kind, panel + k * row_bytes, token % PANEL)
        a.out[row * a.width + k] = value
