"""Quantized weights. A weight is `(level - zero) * scale - min`. A group shares the last three.

A level is what a code stands for. Some types multiply their scales and mins by factors: FP4 has one
for each output, and GGUF's K-quants have one for each super-group of 256 inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # FP4's magnitudes; the fourth bit is the sign
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
LARGEST_FP8 = 448.0

Allocator = Callable[[tuple[int, ...], torch.dtype], Tensor]


class CodeFormat(NamedTuple):
    """What a type's codes stand for, and the dtype of each table that it has."""

    bits: int
    scales: torch.dtype
    zeros: torch.dtype | None = None
    factors: torch.dtype | None = None
    mins: torch.dtype | None = None
    min_factors: torch.dtype | None = None
    levels: torch.dtype | tuple[float, ...] = torch.uint8  # how to read a code, or a lookup table
    zero: int = 0  # the zero point of a type that stores none


_HALF, _BYTE = torch.float16, torch.int8
FORMATS = {
    "int4": CodeFormat(4, _HALF, zeros=torch.uint8),
    "int8": CodeFormat(8, torch.float32, levels=_BYTE),
    "int8_zeros": CodeFormat(8, torch.float32, zeros=_BYTE, levels=_BYTE),
    "fp8": CodeFormat(8, torch.float32, levels=torch.float8_e4m3fn),
    "fp4": CodeFormat(
        4, torch.bfloat16, factors=torch.float32, levels=(*_E2M1, *(-each for each in _E2M1))
    ),
    "q4_0": CodeFormat(4, _HALF, zero=8),
    "q4_1": CodeFormat(4, _HALF, mins=_HALF),
    "q5_0": CodeFormat(5, _HALF, zero=16),
    "q5_1": CodeFormat(5, _HALF, mins=_HALF),
    "q8_0": CodeFormat(8, _HALF, levels=_BYTE),
    "q4_k": CodeFormat(4, _BYTE, factors=_HALF, mins=_BYTE, min_factors=_HALF),
    "q5_k": CodeFormat(5, _BYTE, factors=_HALF, mins=_BYTE, min_factors=_HALF),
    "q6_k": CodeFormat(6, _BYTE, factors=_HALF, zero=32),
    "iq4_nl": CodeFormat(4, _HALF, levels=_IQ4),
    "iq4_xs": CodeFormat(4, _BYTE, factors=_HALF, levels=_IQ4),
}


class Coding(NamedTuple):
    """A quantization scheme. Input k is in group `(lead + k) // group`."""

    type: str  # a key of FORMATS
    group: int
    lead: int = 0  # the inputs of the first group, or super-group, that belong to other ranks
    rounds_inputs: bool = False  # a back end may round the inputs to int8, for integer products
    super_group: int = 0  # the inputs that share a factor; 0 means a whole row

    @property
    def format(self) -> CodeFormat:
        return FORMATS[self.type]

    def group_count(self, inputs: int) -> int:
        return -(-(self.lead + inputs) // self.group)

    def factor_count(self, inputs: int) -> int:
        return -(-(self.lead + inputs) // self.super_group) if self.super_group else 1

    def has_one_scale_in(self, run: int, inputs: int) -> bool:
        """Whether each aligned run of this many inputs lies within one group."""
        return self.group % run == self.lead % run == 0 or self.group_count(inputs) == 1

    @property
    def has_nibbles(self) -> bool:
        return self.format.bits == 4

    def row_bytes(self, inputs: int) -> int:
        """The length of a row that `pack_codes` returns."""
        bits = self.format.bits
        return inputs if bits == 8 else -(-inputs // 2) - (-inputs * (bits - 4) // 8)


class Codes(NamedTuple):
    """The quantized weights of some of a matrix's outputs, before a back end packs them."""

    values: Tensor  # [outputs, inputs], uint8: one code in each byte
    scales: Tensor  # [outputs, groups], as are the zeros and the mins
    zeros: Tensor | None = None
    factors: Tensor | None = None  # [outputs, super-groups], as are the min factors
    mins: Tensor | None = None
    min_factors: Tensor | None = None

    def decode(self, coding: Coding) -> Tensor:
        """Dequantize the weights to float32."""
        levels, device = coding.format.levels, self.values.device
        groups = (coding.lead + torch.arange(self.values.shape[1], device=device)) // coding.group

        def of_inputs(table: Tensor, factors: Tensor | None) -> Tensor:
            if factors is not None and coding.super_group:
                firsts = torch.arange(table.shape[1], device=device) * coding.group
                factors = factors[:, firsts // coding.super_group]
            return (table if factors is None else table * factors.float())[:, groups]

        if isinstance(levels, tuple):
            weight = torch.tensor(levels, dtype=torch.float32, device=device)[self.values.int()]
        else:
            weight = self.values.view(levels).float()
        weight -= coding.format.zero if self.zeros is None else self.zeros[:, groups]
        weight *= of_inputs(self.scales, self.factors)
        if self.mins is not None:
            weight -= of_inputs(self.mins, self.min_factors)
        return weight


@dataclass(frozen=True)
class Groups:
    """The tables of a quantized matrix, which `Codes` describes.

    Each is `[groups, outputs or more]`, or `[panels, groups, outputs of a panel]`.
    """

    coding: Coding
    scales: Tensor
    zeros: Tensor | None = None
    factors: Tensor | None = None
    mins: Tensor | None = None
    min_factors: Tensor | None = None

    @classmethod
    def allocate(
        cls, coding: Coding, inputs: int, outputs: int, take: Allocator, panel: int = 0
    ) -> "Groups":
        def table(count: int, dtype: torch.dtype) -> Tensor:
            return take((-(-outputs // panel), count, panel) if panel else (count, outputs), dtype)

        own, groups, supers = coding.format, coding.group_count(inputs), coding.factor_count(inputs)
        wanted = (own.zeros, own.factors, own.mins, own.min_factors)
        others = zip((groups, supers, groups, supers), wanted, strict=True)
        tables = (table(count, dtype) if dtype else None for count, dtype in others)
        return cls(coding, table(groups, own.scales), *tables)

    @property
    def tables(self) -> tuple[Tensor | None, ...]:
        return self.scales, self.zeros, self.factors, self.mins, self.min_factors

    def of_outputs(self, values: Tensor, outputs: slice | Tensor) -> Codes:
        if isinstance(outputs, slice):
            outputs = torch.arange(len(values), device=values.device) + (outputs.start or 0)

        def entries(table: Tensor) -> Tensor:
            panels = table.view(-1, *table.shape[-2:])
            return panels[outputs // table.shape[-1], :, outputs % table.shape[-1]]

        others = (None if table is None else entries(table) for table in self.tables[1:])
        return Codes(values, entries(self.scales), *others)

    def write(self, first: int, codes: Codes) -> None:
        outputs = torch.arange(first, first + len(codes.values), device=self.scales.device)
        panels, columns = outputs // self.scales.shape[-1], outputs % self.scales.shape[-1]
        for table, entries in zip(self.tables, codes[1:], strict=True):
            if table is not None:
                assert entries is not None
                table.view(-1, *table.shape[-2:])[panels, :, columns] = entries.to(table)


def join_bits(values: Tensor, bits: int = 4) -> Tensor:
    """Pack the fields of the last dimension into bytes, the first in the lowest bits."""
    whole = torch.nn.functional.pad(values, (0, -values.shape[-1] % (8 // bits)))
    octets, *others = torch.unflatten(whole, -1, (-1, 8 // bits)).unbind(-1)
    for place, fields in enumerate(others, 1):
        octets = octets | fields << place * bits
    return octets


def split_bits(octets: Tensor, bits: int = 4) -> Tensor:
    """Undo `join_bits`."""
    fields = [octets >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=-1).flatten(-2)


def pack_codes(values: Tensor, bits: int) -> Tensor:
    """Pack rows of codes. Those of 5 or 6 bits are all low nibbles, and then all higher bits."""
    if bits in (4, 8):
        return join_bits(values, bits)
    return torch.cat([join_bits(values & 15), join_bits(values >> 4, bits - 4)], dim=1)


def unpack_codes(octets: Tensor, bits: int, inputs: int) -> Tensor:
    if bits in (4, 8):
        return split_bits(octets, bits)[:, :inputs]
    low, high = octets.tensor_split([-(-inputs // 2)], dim=1)
    return split_bits(low)[:, :inputs] | split_bits(high, bits - 4)[:, :inputs] << 4


def quantize(weight: Tensor, kind: str, group: int) -> Codes:
    """Quantize by rounding to nearest. The codes of a group span its weights."""
    inputs = weight.shape[1]
    groups = torch.nn.functional.pad(weight.float(), (0, -inputs % group)).unflatten(1, (-1, group))
    zeros = None
    if kind == "int4":
        low, high = groups.amin(dim=2).clamp_(max=0), groups.amax(dim=2).clamp_(min=0)
        scales = ((high - low) / 15).half()
        zeros = (-low / scales).nan_to_num_(0, 0, 0).round_().clamp_(0, 15).byte()
    else:
        largest = {"int8": 127, "fp8": LARGEST_FP8, "fp4": _E2M1[-1]}[kind]
        scales = (groups.abs().amax(dim=2) / largest).to(FORMATS[kind].scales)
    scaled = (groups / scales[..., None]).nan_to_num_(0, 0, 0)
    if zeros is not None:
        values = (scaled.round_() + zeros[..., None]).clamp_(0, 15).byte()
    elif kind == "int8":
        values = scaled.round_().clamp_(-127, 127).to(torch.int8).view(torch.uint8)
    elif kind == "fp8":
        values = to_fp8(scaled)
    else:
        midpoints = torch.tensor(_E2M1, device=weight.device).unfold(0, 2, 1).mean(dim=1)
        values = (torch.bucketize(scaled.abs(), midpoints) + 8 * (scaled < 0)).byte()
    factors = weight.new_ones(len(weight), 1, dtype=torch.float32) if kind == "fp4" else None
    return Codes(values.flatten(1)[:, :inputs], scales, zeros, factors)


def to_fp8(values: Tensor) -> Tensor:
    """Round to E4M3 codes. A value beyond their range gets the largest one."""
    return values.clamp(-LARGEST_FP8, LARGEST_FP8).to(torch.float8_e4m3fn).view(torch.uint8)
