"""The layout of integer weights for integer dot products.

A block is 32 inputs of a panel. Each lane has one output's codes for a quad of four inputs, which
is what a dot product instruction takes. Codes are stored unsigned, so int8 has 128 added.

With 8 bits, a block is two vectors for each quad. With fewer, it is one vector for each quad, with
the low nibbles of both, and then vectors with the higher bits of consecutive quads.
"""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from llmkit.kernels.codes import FORMATS, Codes, Coding, Groups, join_bits, pack_codes, split_bits
from llmkit.kernels.cpu import codes
from llmkit.kernels.cpu.dot_products import BYTES, WORDS, look_up
from llmkit.kernels.cpu.native import Address, ceil_div
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.cpu.vector import F32, I64, LANES, prefetch
from llmkit.kernels.memory.arena import Arena
from llmkit.kernels.operands import Matrix

QUAD, BLOCK = 4, 32
QUADS = BLOCK // QUAD
TYPES = [name for name in FORMATS if not name.startswith("fp")]  # a type's kind is its index

_RECIPROCAL_BITS = 40
_FLOATS = ir.VectorType(F32, LANES)
_ELEMENTS = {torch.float16: ir.HalfType(), torch.float32: F32}


def takes_quads(coding: Coding, inputs: int) -> bool:
    """Whether a matrix has this layout. The types that `codes` cannot lay out always do."""
    if coding.type not in codes.KINDS:
        return True
    has_whole_blocks = coding.group % BLOCK == 0 or coding.group_count(inputs) == 1
    return coding.type in TYPES and coding.rounds_inputs and has_whole_blocks


def has_quads(matrix: Matrix) -> bool:
    return bool(matrix.groups and takes_quads(matrix.groups.coding, matrix.inputs))


def margins(coding: Coding, inputs: int) -> tuple[int, int]:
    """The padding on each side of a rank's inputs, which keeps blocks within their groups."""
    return coding.lead % BLOCK, -(coding.lead + inputs) % BLOCK


def level_bits(name: str) -> int:
    """The bits of a type's codes when they are multiplied."""
    return 8 if isinstance(FORMATS[name].levels, tuple) else FORMATS[name].bits


def allocate(outputs: int, inputs: int, coding: Coding, arena: Arena) -> tuple[Tensor, Groups]:
    blocks = (inputs + sum(margins(coding, inputs))) // BLOCK
    shape = (ceil_div(outputs, PANEL), blocks, 2 * coding.format.bits, LANES, QUAD)
    data = arena.take(shape, torch.uint8)
    return data, Groups.allocate(coding, inputs, outputs, arena.take, PANEL)


def write_codes(matrix: Matrix, first: int, written: Codes) -> None:
    assert matrix.groups
    coding, bits = matrix.groups.coding, matrix.groups.coding.format.bits
    rows = (first % PANEL, -(first + len(written.values)) % PANEL)
    padded = written.values ^ 128 if bits == 8 else written.values
    padded = torch.nn.functional.pad(padded, (*margins(coding, matrix.inputs), *rows)).contiguous()
    # A word is a quad of one output: [panel, half, lane, block, quad].
    cells = padded.view(torch.int32).view(len(padded) // PANEL, 2, LANES, -1, QUADS)
    if bits == 8:
        vectors = cells.permute(0, 3, 4, 1, 2).flatten(2, 3)
    else:
        low = cells & 0x0F0F0F0F
        vectors = (low[:, 0] | low[:, 1] << 4).permute(0, 2, 3, 1)
        if bits > 4:
            high = join_bits((cells ^ low) >> 4, bits - 4).permute(0, 3, 4, 1, 2)
            vectors = torch.cat([vectors, high.flatten(2, 3)], dim=2)
    # The first and the last panel may hold other outputs already.
    matrix.data.view(torch.int32)[first // PANEL :, ..., 0][: len(vectors)] |= vectors
    matrix.groups.write(first, written)


def unpack(matrix: Matrix) -> Tensor:
    assert matrix.groups
    coding, bits = matrix.groups.coding, matrix.groups.coding.format.bits
    if bits == 8:
        cells = matrix.data.unflatten(2, (-1, 2)) ^ 128
    else:
        low, high = matrix.data.tensor_split([QUADS], dim=2)
        cells = torch.stack([low & 15, low >> 4], dim=3)
        if bits > 4:
            cells |= (
                split_bits(high.unflatten(2, (-1, 2)).movedim(2, -1), bits - 4).movedim(-1, 2) << 4
            )
    values = cells.permute(0, 3, 4, 1, 2, 5).flatten(3).flatten(0, 2)
    return pack_codes(values[: matrix.outputs, coding.lead % BLOCK :][:, : matrix.inputs], bits)


class QuadMatrix(NamedTuple):
    """What compiled code needs to find a block's codes and table entries."""

    data: Address
    scales: Address
    zeros: Address
    factors: Address
    mins: Address
    min_factors: Address
    blocks: int  # of each panel, as are the next two
    groups: int
    super_groups: int
    lead: int  # the inputs of the first group, or super-group, before the first block
    per_group: int  # fixed-point reciprocals, since a division is slow
    per_super_group: int

    @classmethod
    def of(cls, matrix: Matrix) -> "QuadMatrix":
        assert matrix.groups
        coding, inputs = matrix.groups.coding, matrix.inputs
        sizes = (coding.group, coding.super_group)
        counts = (coding.group_count(inputs), coding.factor_count(inputs))
        fields: list[Any] = [0 if table is None else table for table in matrix.groups.tables]
        fields += [matrix.data.shape[1], *counts, coding.lead // BLOCK * BLOCK]
        for size, count in zip(sizes, counts, strict=True):
            fields.append(ceil_div(2**_RECIPROCAL_BITS, size) if count > 1 else 0)
        return cls(matrix.data, *fields)


class PackedPanel(NamedTuple):
    matrix: QuadMatrix
    panel: int


class Affine(NamedTuple):
    """How one vector of outputs decodes a group: `(code - zero) * scale - minimum`."""

    scale: Any
    zero: Any  # a vector, or a Python integer
    minimum: Any | None


class BlockReader:
    """Emits the loads of one block of a panel."""

    def __init__(self, builder: Any, kind: int, source: Any, block: Any) -> None:
        """`source` is a `PackedPanel`."""
        b, self._builder = builder, builder
        matrix, panel = cgutils.unpack_tuple(b, source)
        self.format, self.bits = FORMATS[TYPES[kind]], level_bits(TYPES[kind])
        self._matrix = QuadMatrix(*cgutils.unpack_tuple(b, matrix))
        self._panel, self._block = panel, block
        self.block_bytes = 2 * self.format.bits * BYTES.count
        offset = b.mul(b.add(b.mul(panel, self._matrix.blocks), block), I64(self.block_bytes))
        self.address = b.gep(b.inttoptr(self._matrix.data, BYTES.element.as_pointer()), [offset])

    def levels(self, quad: int, half: int) -> Any:
        """One vector of a quad's levels, as unsigned bytes."""
        b, bits = self._builder, self.format.bits
        if bits == 8:
            return b.bitcast(self._field(2 * quad + half, 0, 8, 0), BYTES)
        words = self._field(quad, 4 * half, 4, 0)
        if bits > 4:
            vector, shift = divmod(quad * (bits - 4), 8)
            words = b.or_(words, self._field(QUADS + 2 * vector + half, shift, bits - 4, 4))
        if isinstance(table := self.format.levels, tuple):
            return look_up(b, [int(level) + 128 for level in table], b.bitcast(words, BYTES))
        return b.bitcast(words, BYTES)

    def _field(self, vector: int, shift: int, width: int, target: int) -> Any:
        """Move the `width` bits at `shift` of each byte to `target`, and clear the others."""
        b, mask = self._builder, (2**width - 1 << target) * 0x01010101
        words = codes.load_vector(b, WORDS.element, self.address, vector)
        words = (b.lshr if shift > target else b.shl)(words, WORDS([abs(shift - target)] * LANES))
        return b.and_(words, WORDS([mask] * LANES))

    def affine(self, first_input: int, half: int) -> Affine:
        """The decoding of the group that has this input of the block."""
        b, m, own = self._builder, self._matrix, self.format
        k = b.add(b.add(m.lead, b.mul(self._block, I64(BLOCK))), I64(first_input))

        def entries(table: Any, dtype: Any, count: Any, reciprocal: Any) -> Any:
            index = b.add(
                b.mul(self._panel, count), b.lshr(b.mul(k, reciprocal), I64(_RECIPROCAL_BITS))
            )
            size, element = PANEL * dtype.itemsize, _ELEMENTS.get(dtype, BYTES.element)
            address = b.add(table, b.mul(index, I64(size)))
            if not half and own.bits < 8:  # the next panel's entries
                prefetch(b, b.add(address, b.mul(count, I64(size))), size)
            loaded = codes.load_vector(b, element, b.inttoptr(address, element.as_pointer()), half)
            return (b.fpext if dtype.is_floating_point else b.sitofp)(loaded, _FLOATS)

        def scaled(table: Any, dtype: Any, factors: Any, factor_dtype: Any) -> Any:
            found = entries(table, dtype, m.groups, m.per_group)
            if factor_dtype:
                found = b.fmul(
                    found, entries(factors, factor_dtype, m.super_groups, m.per_super_group)
                )
            return found

        zero: Any = own.zero + 128 * (self.bits == 8)
        if own.zeros:
            stored = entries(m.zeros, own.zeros, m.groups, m.per_group)
            zero = b.fadd(stored, _FLOATS([zero] * LANES)) if zero else stored
        minimum = own.mins and scaled(m.mins, own.mins, m.min_factors, own.min_factors)
        return Affine(scaled(m.scales, own.scales, m.factors, own.factors), zero, minimum)
