"""Emits exact dot products of four bytes in each lane, with the CPU's best instruction."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from llmkit.kernels.cpu.vector import I32, LANES, call_llvm, target_features

WORDS = ir.VectorType(I32, LANES)
BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
_BITS = 32 * LANES
_MULTIPLY_BYTES, _MULTIPLY_SHORTS, _SHUFFLE_BYTES = {
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx2.pshuf.b"),
    16: (
        "llvm.x86.avx512.pmaddubs.w.512",
        "llvm.x86.avx512.pmaddw.d.512",
        "llvm.x86.avx512.pshuf.b.512",
    ),
}[LANES]


def _filled(kind: Any, value: int) -> Any:
    return kind([value] * kind.count)


def _lanes(b: Any, first: Any, second: Any, indices: range) -> Any:
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(indices))(list(indices)))


class InputNeeds(NamedTuple):
    """What a kind of dot product needs from the rounding of its inputs."""

    # A sum starts at the inputs' sum times minus this. It then ends as if each level had its
    # middle value subtracted.
    middle: int
    has_short_sums: bool = False  # a lane has two int16 sums, one for each half of a quad
    limits_pairs: bool = False  # the sum of two neighbouring inputs must be within +-128


class DotProducts:
    """Sums the products of levels and inputs. This class needs no special instruction.

    Inputs are within +-127. Levels are unsigned, and have `bits` bits.
    """

    def __init__(self, builder: Any, bits: int) -> None:
        self._builder, self._bits = builder, bits

    @staticmethod
    def needs(bits: int) -> InputNeeds:
        return InputNeeds(2 ** (bits - 1) % 128)

    def prepare(self, levels: Any) -> Any:
        """Do the work that all rows share. Here, that is to make 8-bit levels signed."""
        return self._builder.xor(levels, _filled(BYTES, -128)) if self._bits == 8 else levels

    def add(self, total: Any, weights: Any, inputs: Any) -> Any:
        b, wide = self._builder, ir.VectorType(I32, BYTES.count)
        products = b.mul(b.sext(weights, wide), b.sext(inputs, wide))
        for place in range(4):
            total = b.add(total, _lanes(b, products, products, range(place, BYTES.count, 4)))
        return total

    def start(self, words: Any) -> Any:
        return words

    def finish(self, total: Any) -> Any:
        """Return the sums as one int32 for each lane."""
        return total


class Sdot(DotProducts):
    """Arm's dot product extension, on each half of a vector."""

    def add(self, total: Any, weights: Any, inputs: Any) -> Any:
        b, halves = self._builder, []
        for half in (0, 1):
            parts = [
                _lanes(b, each, each, range(half * size, (half + 1) * size))
                for each, size in ((total, 4), (weights, 16), (inputs, 16))
            ]
            halves.append(call_llvm(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", parts[0].type, *parts))
        return _lanes(b, halves[0], halves[1], range(LANES))


class Vnni(DotProducts):
    """`vpdpbusd`, whose weights are unsigned."""

    @staticmethod
    def needs(bits: int) -> InputNeeds:
        return InputNeeds(2 ** (bits - 1))

    def prepare(self, levels: Any) -> Any:
        return levels

    def add(self, total: Any, weights: Any, inputs: Any) -> Any:
        b = self._builder
        operands = (b.bitcast(each, WORDS) for each in (weights, inputs))
        return call_llvm(b, f"llvm.x86.avx512.vpdpbusd.{_BITS}", WORDS, total, *operands)


class Maddubs(DotProducts):
    """`vpmaddubsw`, whose weights are unsigned, and whose sums of two products saturate at 16 bits.

    With 8-bit levels, the limit on pairs of inputs prevents that. Moving each weight's sign to its
    input would too, but `vpsignb` needs the same execution units as the multiplications.
    Narrower levels are summed in 16 bits. A partial sum may wrap around, but the final one fits.
    """

    @staticmethod
    def needs(bits: int) -> InputNeeds:
        return InputNeeds(2 ** (bits - 1), has_short_sums=bits < 8, limits_pairs=bits == 8)

    def prepare(self, levels: Any) -> Any:
        return levels

    def add(self, total: Any, weights: Any, inputs: Any) -> Any:
        pairs = call_llvm(self._builder, _MULTIPLY_BYTES, _SHORTS, weights, inputs)
        return self._builder.add(total, pairs if self._bits < 8 else self._widen(pairs))

    def start(self, words: Any) -> Any:
        return self._builder.bitcast(words, _SHORTS) if self._bits < 8 else words

    def finish(self, total: Any) -> Any:
        return self._widen(total) if self._bits < 8 else total

    def _widen(self, pairs: Any) -> Any:
        return call_llvm(self._builder, _MULTIPLY_SHORTS, WORDS, pairs, _filled(_SHORTS, 1))


@functools.cache
def best_dot_products() -> type[DotProducts]:
    features = target_features().split(",")
    if "+avx512vnni" in features or ("+avxvnni" in features and LANES == 8):
        return Vnni
    if _has_byte_vectors():
        return Maddubs
    return Sdot if "+dotprod" in features else DotProducts


def _has_byte_vectors() -> bool:
    return ("+avx2" if LANES == 8 else "+avx512bw") in target_features().split(",")


def look_up(b: Any, table: Sequence[int], indices: Any) -> Any:
    """Replace each byte with its entry of a table of 16."""
    if _has_byte_vectors():
        return call_llvm(b, _SHUFFLE_BYTES, BYTES, BYTES(list(table) * (LANES // 4)), indices)
    if "+neon" in target_features().split(","):
        entries = ir.VectorType(BYTES.element, 16)(list(table))
        low, high = (
            call_llvm(b, "llvm.aarch64.neon.tbl1.v16i8", entries.type, entries, half)
            for half in (_lanes(b, indices, indices, range(at, at + 16)) for at in (0, 16))
        )
        return _lanes(b, low, high, range(BYTES.count))
    found = BYTES(None)
    for index, entry in enumerate(table):
        is_own = b.icmp_signed("==", indices, _filled(BYTES, index))
        found = b.select(is_own, _filled(BYTES, entry), found)
    return found
