"""The layout of 4-bit weights on a GPU, and the dequantization of a tile of weights.

A matrix instruction gives each of four threads the inputs 8j + 2t and 8j + 2t + 1 of a weight row,
where t is the thread. The 4-bit layout puts a thread's codes next to each other, so it loads them
at once, and gets each pair with one mask.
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

_SMALL_EXPONENT = tl.constexpr(32)  # leaves room for scales from 2**-93 to 2**26
SMALL_BY = tl.constexpr(2.0**_SMALL_EXPONENT.value)
_BOTH = tl.constexpr(0x10001)  # a factor that copies 16 bits to both halves of a word
_NEGATIVE_ZEROS = tl.constexpr(0x80008000 - 2**32)  # adding these changes no product
_BF16_FMA = tl.constexpr("fma.rn.bf16x2 $0, $1, $2, $3;")
_FP16_FMA = tl.constexpr("fma.rn.f16x2 $0, $1, $2, $3;")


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

    `scales` and `zeros` have one column, or one for each run of `WORD_INPUTS` inputs. In bfloat16,
    the result is `SMALL_BY` times too small.
    """
    # Alone in a byte, a nibble is a subnormal float: 2**-133 of its code, or 2**-24 in float16.
    SIXTEENTH: tl.constexpr = 0x3D80 if tl.bfloat16 == DTYPE else 0x2C00
    if tl.bfloat16 == DTYPE:
        bits = scales.to(tl.float32).to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32)
        factors = (bits + (133 - _SMALL_EXPONENT << 7)) * _BOTH
    else:
        factors = tl.full(zeros.shape, 0x7800 * _BOTH, tl.int32)  # 2**15, the largest that fits
    offsets = _fma(zeros * _BOTH + _NEGATIVE_ZEROS, factors, _NEGATIVE_ZEROS, DTYPE)
    for_high = _fma(factors, SIXTEENTH * _BOTH, _NEGATIVE_ZEROS, DTYPE)
    is_high = tl.arange(0, 4)[None, None, None, :] % 2 == 1
    factors = tl.where(is_high, for_high[:, None, :, None], factors[:, None, :, None])
    pairs = _fma(_masked(words), factors, offsets[:, None, :, None], DTYPE)
    if tl.bfloat16 != DTYPE:  # its range is too narrow for one step, and needs scales under 128
        bits = (scales * 2.0**9).to(tl.uint16, bitcast=True).to(tl.int32)
        pairs = _fma(pairs, bits[:, None, :, None] * _BOTH, _NEGATIVE_ZEROS, DTYPE)
    return _in_order(pairs).to(DTYPE, bitcast=True)


@jit
def dequantize_fp4_pairs(words: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Like `dequantize_pairs`, to bfloat16 weights that are `SMALL_BY` times too small.

    `first` and `second` have the bits of the scales for each half of a run.
    """
    i = tl.arange(0, 4)[None, None, None, :]
    # The multiplication copies a code's magnitude to the low end of a bfloat16's exponent, and its
    # sign to the top. That gives 2**-126 of its value, and the scale makes up most of that.
    small = _masked(words) * (0x1040 >> i % 2 * 4) & (0x81C081C0 - 2**32)
    scales = tl.where(i < 2, first[:, None, :, None], second[:, None, :, None])
    pairs = _fma(
        small, (scales + (126 - _SMALL_EXPONENT << 7)) * _BOTH, _NEGATIVE_ZEROS, tl.bfloat16
    )
    return _in_order(pairs).to(tl.bfloat16, bitcast=True)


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
        values = _nibbles(codes).to(tl.float32)
    elif CODE == "fp4":
        # Read as a float16, these bits give 2**-14 of a code's value.
        nibbles = _nibbles(codes)
        half = ((nibbles & 8) << 12 | (nibbles & 7) << 9).to(tl.int16).to(tl.float16, bitcast=True)
        values = half.to(tl.float32) * 2.0**14
    elif CODE == "int8":
        # Under the exponent of 2**23, a byte is the float's whole part. A conversion is slower.
        biased = codes.to(tl.int32) ^ 0x4B000080
        values = biased.to(tl.float32, bitcast=True) - (2.0**23 + 128)
    else:
        # Not every GPU can convert E4M3. Read as a float16, its bits give 1/256 of its value.
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    return values


@jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`a * b + c` on words that each hold two 16-bit floats, for which Triton has no operation."""
    CODE: tl.constexpr = _BF16_FMA if tl.bfloat16 == DTYPE else _FP16_FMA
    return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@jit
def _masked(words: tl.tensor) -> tl.tensor:
    """Index [row, t, c, i] has a pair of codes, in the low or high nibbles of bytes 0 and 2."""
    i = tl.arange(0, 4)[None, None, None, :]
    by_thread = tl.reshape(words, (words.shape[0], 4, 4))[:, :, :, None]
    return by_thread >> i // 2 * 8 & 15 * _BOTH << i % 2 * 4


@jit
def _nibbles(words: tl.tensor) -> tl.tensor:
    return _in_order(_masked(words) >> tl.arange(0, 4)[None, None, None, :] % 2 * 4)


@jit
def _in_order(pairs: tl.tensor) -> tl.tensor:
    """The 16-bit halves of `pairs`, by [row, input]."""
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return tl.reshape(tl.permute(halves, (0, 2, 3, 1, 4)), (pairs.shape[0], 128))
