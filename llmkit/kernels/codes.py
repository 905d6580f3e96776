"""Quantized weights. A weight is `(code - zero) * scale`, with a zero and a scale per group.

FP4's scales are multiplied by a factor of the output. Each is then exact in 16 bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from llmkit.checkpoint.spec import CodeType

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # FP4's magnitudes; the fourth bit is the sign
LARGEST_FP8 = 448.0

Allocator = Callable[[tuple[int, ...], torch.dtype], Tensor]


class Coding(NamedTuple):
    """A quantization scheme. Input k is in group `(lead + k) // group`. Only int4 has zeros."""

    type: CodeType
    group: int
    lead: int = 0  # the inputs of the first group that belong to other ranks
    rounds_inputs: bool = False  # a back end may round the inputs to int8, for integer products

    def group_count(self, inputs: int) -> int:
        return -(-(self.lead + inputs) // self.group)

    def has_one_scale_in(self, run: int, inputs: int) -> bool:
        """Whether each aligned run of this many inputs lies within one group."""
        return self.group % run == self.lead % run == 0 or self.group_count(inputs) == 1

    @property
    def has_nibbles(self) -> bool:
        return self.type in ("int4", "fp4")

    def row_bytes(self, inputs: int) -> int:
        return -(-inputs // 2) if self.has_nibbles else inputs

    @property
    def scale_dtype(self) -> torch.dtype:
        return {"int4": torch.float16, "fp4": torch.bfloat16}.get(self.type, torch.float32)


class Codes(NamedTuple):
    """The quantized weights of some of a matrix's outputs, before a back end packs them."""

    values: Tensor  # [outputs, inputs], uint8: one code in each byte
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # [outputs, groups], uint8
    factors: Tensor | None = None  # [outputs], float32

    def decode(self, coding: Coding) -> Tensor:
        """Dequantize the weights to float32."""
        inputs = torch.arange(self.values.shape[1], device=self.values.device)
        groups = (coding.lead + inputs) // coding.group
        if coding.type == "fp4":
            magnitudes = torch.tensor(_E2M1, device=self.values.device)
            weight = torch.cat([magnitudes, -magnitudes])[self.values.int()]
        else:
            stored = {"int4": torch.uint8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
            weight = self.values.view(stored[coding.type]).float()
        if self.zeros is not None:
            weight -= self.zeros[:, groups]
        scales = self.scales if self.factors is None else self.scales * self.factors[:, None]
        return weight.mul_(scales[:, groups])


@dataclass(frozen=True)
class Groups:
    """The scales and zero points of a quantized matrix, in the same layout in every back end."""

    coding: Coding
    scales: Tensor  # [groups, outputs or more]
    zeros: Tensor | None
    factors: Tensor | None = None

    @classmethod
    def allocate(cls, coding: Coding, inputs: int, outputs: int, take: Allocator) -> "Groups":
        shape = (coding.group_count(inputs), outputs)
        return cls(
            coding,
            take(shape, coding.scale_dtype),
            take(shape, torch.uint8) if coding.type == "int4" else None,
            take((outputs,), torch.float32) if coding.type == "fp4" else None,
        )

    def of_outputs(self, values: Tensor, outputs: slice | Tensor) -> Codes:
        zeros = None if self.zeros is None else self.zeros.T[outputs]
        factors = None if self.factors is None else self.factors[outputs]
        return Codes(values, self.scales.T[outputs], zeros, factors)

    def write(self, first: int, codes: Codes) -> None:
        outputs = slice(first, first + len(codes.values))
        self.scales[:, outputs] = codes.scales.T
        if self.zeros is not None:
            assert codes.zeros is not None
            self.zeros[:, outputs] = codes.zeros.T
        if self.factors is not None:
            self.factors[outputs] = 1.0 if codes.factors is None else codes.factors


def join_nibbles(values: Tensor) -> Tensor:
    """Pack two 4-bit codes of the last dimension into each byte, the first in the low half."""
    even = torch.nn.functional.pad(values, (0, values.shape[-1] % 2))
    return even[..., ::2] | even[..., 1::2] << 4


def split_nibbles(octets: Tensor) -> Tensor:
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def quantize(weight: Tensor, kind: CodeType, group: int) -> Codes:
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
        scales = (groups.abs().amax(dim=2) / largest).to(Coding(kind, group).scale_dtype)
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
    return Codes(values.flatten(1)[:, :inputs], scales, zeros)


def to_fp8(values: Tensor) -> Tensor:
    """Round to E4M3 codes. A value beyond their range gets the largest one."""
    return values.clamp(-LARGEST_FP8, LARGEST_FP8).to(torch.float8_e4m3fn).view(torch.uint8)
