"""Quantized weights. A weight is `(code - zero) * scale`, with a zero and a scale per group."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from llmkit.checkpoint.spec import CodeType


class Coding(NamedTuple):
    """A quantization scheme. Input k is in group `(lead + k) // group`. Only int4 has zeros."""

    type: CodeType
    group: int
    lead: int = 0  # the inputs of the first group that belong to other ranks

    def group_count(self, inputs: int) -> int:
        return -(-(self.lead + inputs) // self.group)

    def row_bytes(self, inputs: int) -> int:
        return -(-inputs // 2) if self.type == "int4" else inputs

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float16 if self.type == "int4" else torch.float32


class Codes(NamedTuple):
    """The quantized weights of some of a matrix's outputs, before a back end packs them."""

    values: Tensor  # [outputs, inputs], uint8: one code in each byte
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # [outputs, groups], uint8

    def decode(self, coding: Coding) -> Tensor:
        """Dequantize the weights to float32."""
        inputs = torch.arange(self.values.shape[1], device=self.values.device)
        groups = (coding.lead + inputs) // coding.group
        stored = {"int4": torch.uint8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
        weight = self.values.view(stored[coding.type]).float()
        if self.zeros is not None:
            weight -= self.zeros[:, groups]
        return weight.mul_(self.scales[:, groups])


@dataclass(frozen=True)
class Groups:
    """The scales and zero points of a quantized matrix, in the same layout in every back end."""

    coding: Coding
    scales: Tensor  # [groups, outputs or more]
    zeros: Tensor | None

    def write(self, first: int, codes: Codes) -> None:
        outputs = slice(first, first + len(codes.values))
        self.scales[:, outputs] = codes.scales.T
        if self.zeros is not None:
            assert codes.zeros is not None
            self.zeros[:, outputs] = codes.zeros.T


def join_nibbles(values: Tensor) -> Tensor:
    """Pack two 4-bit codes of the last dimension into each byte, the first in the low half."""
    even = torch.nn.functional.pad(values, (0, values.shape[-1] % 2))
    return even[..., ::2] | even[..., 1::2] << 4


def split_nibbles(octets: Tensor) -> Tensor:
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def quantize(weight: Tensor, kind: CodeType, group: int) -> Codes:
    """Quantize by rounding to nearest. Each group's largest magnitude maps to the largest code."""
    inputs, largest = weight.shape[1], {"int4": 7, "int8": 127, "fp8": 448}[kind]
    groups = torch.nn.functional.pad(weight.float(), (0, -inputs % group)).unflatten(1, (-1, group))
    scales = groups.abs().amax(dim=2) / largest
    values = (groups / scales[..., None]).nan_to_num_(0, 0, 0).flatten(1)[:, :inputs]
    if kind == "fp8":
        return Codes(values.to(torch.float8_e4m3fn).view(torch.uint8), scales)
    values = values.round_().clamp_(-largest, largest).to(torch.int8).view(torch.uint8)
    if kind == "int8":
        return Codes(values, scales)
    return Codes(values + 8, scales, torch.full_like(scales, 8, dtype=torch.uint8))
