"""Unpacks the blocks of GGUF's quantized types into codes and their tables."""

from collections.abc import Callable

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from llmkit.kernels.codes import Codes, Coding, split_bits


def block_size(type_name: str) -> int:
    return GGML_QUANT_SIZES[GGMLQuantizationType[type_name]][0]


def stored_bytes(type_name: str, weights: int) -> int:
    size, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    return weights // size * block_bytes


def coding_of(type_name: str) -> Coding:
    size = block_size(type_name)
    group = 16 if type_name == "Q6_K" else 32
    kind = "fp4" if type_name == "MXFP4" else type_name.lower()
    return Coding(kind, group, super_group=size if size > group else 0)


def unpack_blocks(rows: Tensor, type_name: str) -> Codes:
    """`rows` has the bytes of whole blocks, for each output."""
    blocks = rows.reshape(-1, stored_bytes(type_name, block_size(type_name)))
    values, scales, *others = _UNPACKERS[type_name](blocks)
    tables = (None if table is None else table.reshape(len(rows), -1) for table in others)
    codes = Codes(values.reshape(len(rows), -1), scales.reshape(len(rows), -1), *tables)
    # The kernels' FP4 has a factor for each output, which MXFP4 has no use for.
    return codes._replace(factors=torch.ones(len(rows), 1)) if type_name == "MXFP4" else codes


def _half(octets: Tensor) -> Tensor:
    return _as(octets, torch.float16)


def _as(octets: Tensor, dtype: torch.dtype) -> Tensor:
    """A block's fields are not aligned, so they are copied."""
    return octets.clone(memory_format=torch.contiguous_format).view(dtype)


def _planes(octets: Tensor, bits: int, width: int, shift: int = 0) -> Tensor:
    """Unpack codes, or their bits from `shift` on.

    Each `width` bytes hold `width` codes in their lowest bits, the next `width` above those, and so
    on. Eight bytes are shifted at once, which is several times faster.
    """
    words = _as(octets, torch.int64).view(len(octets), -1, 1, width // 8)
    fields = words >> torch.arange(0, 8, bits).view(-1, 1)
    fields &= (2**bits - 1) * 0x0101010101010101
    return (fields << shift if shift else fields).view(len(octets), -1).view(torch.uint8)


def _q8_0(blocks: Tensor) -> Codes:
    return Codes(blocks[:, 2:], _half(blocks[:, :2]))


def _blocks_of_32(has_min: bool, has_fifth_bit: bool) -> Callable[[Tensor], Codes]:
    """Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL."""

    def unpack(blocks: Tensor) -> Codes:
        scale, least, high, low = blocks.split([2, 2 * has_min, 4 * has_fifth_bit, 16], dim=1)
        values = _planes(low, 4, 16)
        if has_fifth_bit:
            values |= split_bits(high, 1) << 4
        return Codes(values, _half(scale), mins=-_half(least) if has_min else None)

    return unpack


def _with_mins(has_fifth_bit: bool) -> Callable[[Tensor], Codes]:
    """Q4_K and Q5_K, which have eight 6-bit scales and eight 6-bit mins in 12 bytes."""

    def unpack(blocks: Tensor) -> Codes:
        sizes = [2, 2, 4, 4, 4, 32 * has_fifth_bit, 128]
        factor, min_factor, scales, mins, rest, high, low = blocks.split(sizes, dim=1)
        values = _planes(low, 4, 32)
        if has_fifth_bit:
            values |= _planes(high, 1, 32, shift=4)
        # The last four of each have their low nibble in `rest`, and their top above the first four.
        scales, mins = (
            torch.cat([first & 63, nibbles | first >> 6 << 4], dim=1).view(torch.int8)
            for first, nibbles in ((scales, rest & 15), (mins, rest >> 4))
        )
        return Codes(values, scales, None, _half(factor), mins, _half(min_factor))

    return unpack


def _q6_k(blocks: Tensor) -> Codes:
    low, high, scales, factor = blocks.split([128, 64, 16, 2], dim=1)
    values = _planes(low, 4, 64) | _planes(high, 2, 32, shift=4)
    return Codes(values, scales.view(torch.int8), factors=_half(factor))


def _iq4_xs(blocks: Tensor) -> Codes:
    factor, high, low, values = blocks.split([2, 2, 4, 128], dim=1)
    scales = (split_bits(low) | split_bits(high, 2) << 4).view(torch.int8) - 32
    return Codes(_planes(values, 4, 16), scales, factors=_half(factor))


def _mxfp4(blocks: Tensor) -> Codes:
    exponent, values = blocks.split([1, 16], dim=1)
    return Codes(_planes(values, 4, 16), _as(exponent, torch.float8_e8m0fnu).bfloat16())


_UNPACKERS = {
    "Q8_0": _q8_0,
    "Q4_0": _blocks_of_32(has_min=False, has_fifth_bit=False),
    "Q4_1": _blocks_of_32(has_min=True, has_fifth_bit=False),
    "Q5_0": _blocks_of_32(has_min=False, has_fifth_bit=True),
    "Q5_1": _blocks_of_32(has_min=True, has_fifth_bit=True),
    "IQ4_NL": _blocks_of_32(has_min=False, has_fifth_bit=False),
    "Q4_K": _with_mins(has_fifth_bit=False),
    "Q5_K": _with_mins(has_fifth_bit=True),
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
