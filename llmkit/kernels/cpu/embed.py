"""Embedding lookup in a matrix that is stored in the panel layout of matrix multiplication."""

from typing import Any, NamedTuple

from torch import Tensor

from llmkit.kernels.cpu import codes, packed_bf16, panels, quads
from llmkit.kernels.cpu.integer_tile import dequantize_block
from llmkit.kernels.cpu.native import Address, Call, FloatPointer, IntPointer, helper, kernel
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.cpu.quads import BLOCK, PackedPanel, QuadMatrix
from llmkit.kernels.cpu.vector import floats_at
from llmkit.kernels.operands import Batch, Matrix


class Tokens(NamedTuple):
    """Where a kernel finds each row's token."""

    history: IntPointer
    slots: IntPointer
    positions: IntPointer
    history_stride: int
    first: int  # the token of the table's first row

    @classmethod
    def of(cls, batch: Batch, first: int) -> "Tokens":
        return cls(batch.history, batch.slots, batch.positions, batch.history.stride(0), first)


class _EmbedQuads(NamedTuple):
    source: Tokens
    table: QuadMatrix
    out: FloatPointer
    kind: int
    tokens: int
    width: int


class _Embed(NamedTuple):
    source: Tokens
    table: Address
    out: FloatPointer
    kind: int
    tokens: int
    width: int
    # Only for weights packed in 12 bits.
    packed_12bit: int = 0
    base: int = 0
    spilled: Address = 0
    # Only for int8.
    scales: FloatPointer = 0
    group_stride: int = 0
    group: int = 0
    panel_bytes: int = 0


def embed(table: Matrix, first_token: int, batch: Batch, out: Tensor) -> Call:
    tokens = Tokens.of(batch, first_token)
    if table.groups and quads.has_quads(table):
        kind = quads.TYPES.index(table.groups.coding.type)
        own = _EmbedQuads(tokens, QuadMatrix.of(table), out, kind, table.outputs, table.inputs)
        return _embed_quads.call(own, len(out), BLOCK * PANEL)
    arguments = _Embed(
        tokens,
        table.data,
        out,
        0 if table.groups else panels.KINDS[table.data.dtype],
        table.outputs,
        table.inputs,
    )
    if groups := table.groups:
        arguments = arguments._replace(
            scales=groups.scales,
            group_stride=groups.scales.stride(0),
            group=groups.coding.group,
            panel_bytes=table.data[0].nbytes,
        )
    if packed_12bit := table.packed_12bit:
        arguments = arguments._replace(packed_12bit=True, **packed_12bit._asdict())
    return _embed.call(arguments, len(out), table.inputs * PANEL // 2)


@kernel(_Embed)
def _embed(call: Any, row: int, scratch: int) -> None:
    a = call[0]
    token = table_row(a.source, row)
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
            value = codes.read_int8(panel, k, token % PANEL) * scale
        else:
            value = panels.read(a.kind, panel + k * row_bytes, token % PANEL)
        a.out[row * a.width + k] = value


@kernel(_EmbedQuads, common=False)
def _embed_quads(call: Any, row: int, scratch: int) -> None:
    a = call[0]
    token = table_row(a.source, row)
    is_own, panel = 0 <= token < a.tokens, PackedPanel(a.table, token // PANEL)
    for k in range(a.width):
        if is_own and k % BLOCK == 0:
            dequantize_block(a.kind, panel, k // BLOCK, scratch, scratch)
        value = floats_at(scratch)[k % BLOCK * PANEL + token % PANEL]
        a.out[row * a.width + k] = value if is_own else 0.0


@helper
def table_row(tokens: Tokens, row: int) -> Any:
    place = tokens.slots[row] * tokens.history_stride + tokens.positions[row]
    return tokens.history[place] - tokens.first
