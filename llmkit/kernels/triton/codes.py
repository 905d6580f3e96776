"""The layout of 4-bit weights on a GPU, and the dequantization of a tile of weights.

A matrix instruction gives each of four threads the inputs 8j + 2t and 8j + 2t + 1 of a weight row,
where t is the thread. The 4-bit layout puts a thread's codes next to each other, so it loads them
at once, and gets each pair with one shift and one mask.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from llmkit.kernels.codes import join_bits, split_bits
from llmkit.kernels.triton.launch import INTERPRETING, jit

# A panel is 16 rows by 128 inputs, as 16 words a row. Input 32c + 8i + 2t + e is in word 4t + c,
# at bit 4i + 16e.
PANEL_ROWS, PANEL_INPUTS, PANEL_WORDS = tl.constexpr(16), tl.constexpr(128), tl.constexpr(16)
WORD_INPUTS = 32  # the codes of a word lie within an aligned run of this many inputs

# Under these bits, a code is the whole part of the float 128 + code, or 1024 + code.
BF16_BIAS, FP16_BIAS = tl.constexpr(0x43004300), tl.constexpr(0x64006400)
# Triton has no arithmetic on two 16-bit floats in one register. This computes
# ((word & mask | bias) - biased zero) * scale. In bfloat16, sm_80 has only the FMA.
_PAIR = """lop3.b32 $0, $1, 0x000F000F, {bias}, 0xEA;
{{ .reg .b32 one, zero; mov.b32 one, {one}; mov.b32 zero, 0x80008000;
fma.rn.{type}x2 $0, $0, one, $2; fma.rn.{type}x2 $0, $0, $3, zero; }}"""
_BF16_PAIR = tl.constexpr(_PAIR.format(type="bf16", bias=BF16_BIAS.value, one=0x3F803F80))
_FP16_PAIR = tl.constexpr(_PAIR.format(type="f16", bias=FP16_BIAS.value, one=0x3C003C00))
# The multiplication copies a code's magnitude to the low end of a bfloat16's exponent, and its
# sign to the top. That gives 2**-126 of its value.
FP4_PAIR = tl.constexpr("""and.b32 $0, $1, 0x000F000F; mul.lo.u32 $0, $0, 0x1040;
{ .reg .b32 big, zero; mov.b32 big, 0x7E807E80; mov.b32 zero, 0x80008000;
and.b32 $0, $0, 0x81C081C0; fma.rn.bf16x2 $0, $0, big, zero; fma.rn.bf16x2 $0, $0, $2, zero; }""")


def panels_shape(outputs: int, inputs: int) -> tuple[int, int]:
    """The rows and the bytes a row of a 4-bit matrix, padded to whole panels."""
    return outputs + -outputs % PANEL_ROWS.value, (inputs + -inputs % PANEL_INPUTS.value) // 2


def write_panels(data: Tensor, first: int, values: Tensor) -> None:
    """Write the rows from `first` on. `values` has one code in each byte."""
    values = torch.nn.functional.pad(values.to(data.device), (0, -values.shape[1] % 128))
    by_word = values.unflatten(1, (-1, 4, 4, 4, 2)).permute(0, 1, 4, 2, 5, 3)
    rows = torch.arange(first, first + len(values), device=data.device)
    _by_row(data)[rows // PANEL_ROWS.value, rows % PANEL_ROWS.value] = join_bits(by_word.flatten(2))


def read_panels(data: Tensor, outputs: int, inputs: int) -> Tensor:
    """Return the codes in the reference kernels' layout."""
    by_word = split_bits(_by_row(data).flatten(0, 1)).unflatten(2, (4, 4, 2, 4))
    return join_bits(by_word.permute(0, 1, 3, 5, 2, 4).flatten(1)[:outputs, :inputs])


def _by_row(data: Tensor) -> Tensor:
    rows, row_bytes = PANEL_ROWS.value, PANEL_INPUTS.value // 2
    return data.view(len(data) // rows, -1, rows, row_bytes).transpose(1, 2)


@jit
def dequantize_pairs(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Dequantize a panel's width of 4-bit codes, two at a time, in a 16-bit type.

    `scales` and `zeros` have one column, or one for each run of `WORD_INPUTS` inputs.
    """
    BIAS: tl.constexpr = BF16_BIAS if tl.bfloat16 == DTYPE else FP16_BIAS
    CODE: tl.constexpr = _BF16_PAIR if tl.bfloat16 == DTYPE else _FP16_PAIR
    scales = scales.to(tl.float32).to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001
    offsets = zeros * 0x10001 | BIAS | 0x80008000 - 2**32  # negated
    shifted = _shifted(words)
    offsets = tl.broadcast_to(offsets[:, None, :, None], shifted.shape)
    scales = tl.broadcast_to(scales[:, None, :, None], shifted.shape)
    pairs = tl.inline_asm_elementwise(
        CODE, "=&r,r,r,r", [shifted, offsets, scales], tl.int32, True, 1
    )
    return _in_order(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@jit
def dequantize_fp4_pairs(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Like `dequantize_pairs`, to bfloat16. `scales` has 4 or 8 bit patterns for each row."""
    ROWS: tl.constexpr = words.shape[0]
    by_half = tl.reshape(scales * 0x10001, (ROWS, 1, 4, scales.shape[1] // 4, 1))
    scales = tl.reshape(tl.broadcast_to(by_half, (ROWS, 4, 4, 2, 2)), (ROWS, 4, 4, 4))
    operands = [_shifted(words), scales]
    pairs = tl.inline_asm_elementwise(FP4_PAIR, "=&r,r,r", operands, tl.int32, True, 1)
    return _in_order(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)


@jit
def from_fp8(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if not INTERPRETING and cuda_capability_geq(8, 9):
        return codes.to(tl.float8e4nv, bitcast=True).to(DTYPE)
    else:
        return widen(codes, "fp8").to(DTYPE)


@jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """Round float32 values to E4M3 codes, on any GPU. Beyond their range, give the largest."""
    bits = values.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    normal = tl.minimum((size + (size >> 20 & 1) + (2**19 - 1 - (120 << 23))) >> 20, 126)
    # Beside 2**14, a float's last bit is worth as much as a subnormal code's.
    small = (tl.abs(values) + 2.0**14).to(tl.int32, bitcast=True) & 15
    return (tl.where(size < 121 << 23, small, normal) | bits >> 24 & 128).to(tl.uint8)


@jit
def widen(codes: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """The value of each code, as float32."""
    if CODE == "int4":
        shifted = _shifted(codes)
        values = _in_order(shifted & 15, shifted >> 16 & 15).to(tl.float32)
    elif CODE == "fp4":
        # Read as a float16, these bits give 2**-14 of a code's value.
        shifted = _shifted(codes)
        nibbles = _in_order(shifted, shifted >> 16)
        half = ((nibbles & 8) << 12 | (nibbles & 7) << 9).to(tl.int16).to(tl.float16, bitcast=True)
        values = half.to(tl.float32) * 2.0**14
    elif CODE == "int8":
        # Under the exponent of 2**23, a byte is the float's whole part. A conversion is slower.
        biased = codes.to(tl.int32) ^ 0x4B000080
        values = biased.to(tl.float32, bitcast=True) - (2.0**23 + 128)
    else:
        # Not every GPU can convert E4M3. Read as a float16, its bits give 1/256 of its value.
        bits = codes.to(tl.uint16)
        half = ((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True)
        values = half.to(tl.float32) * 256
    return values


@jit
def _shifted(words: tl.tensor) -> tl.tensor:
    """Index [row, t, c, i] has the codes of e = 0 and e = 1 at bits 0 and 16."""
    return tl.reshape(words, (words.shape[0], 4, 4))[:, :, :, None] >> (
        4 * tl.arange(0, 4)[None, None, None, :]
    )


@jit
def _in_order(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(even, odd), (0, 2, 3, 1, 4)), (even.shape[0], 128))
