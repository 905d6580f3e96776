"""Emits exact dot products of four bytes in each lane, with the CPU's best instruction."""

from typing import Any

from llvmlite import ir

from llmkit.kernels.cpu.vector import I32, LANES, call_llvm, target_features

WORDS = ir.VectorType(I32, LANES)
BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
_BITS = 32 * LANES
_MULTIPLY_BYTES, _MULTIPLY_SHORTS = {
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}[LANES]


def _filled(kind: Any, value: int) -> Any:
    return kind([value] * kind.count)


def _lanes(b: Any, first: Any, second: Any, indices: range) -> Any:
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(indices))(list(indices)))


class DotProducts:
    """Sums the products of one block's weights and inputs. This class needs no special instruction.

    Inputs are within +-127. Weights are 4-bit codes, or else any int8.
    """

    def __init__(self, builder: Any, has_nibbles: bool) -> None:
        self._builder, self._has_nibbles = builder, has_nibbles
        self.sum_type = WORDS
        self.added = 0  # what `prepare` adds to each weight, which the caller subtracts again

    def prepare(self, weights: Any) -> Any:
        """Do the work that all rows share."""
        return weights

    def add(self, total: Any, weights: Any, inputs: Any) -> Any:
        b, wide = self._builder, ir.VectorType(I32, BYTES.count)
        products = b.mul(b.sext(weights, wide), b.sext(inputs, wide))
        for place in range(4):
            total = b.add(total, _lanes(b, products, products, range(place, BYTES.count, 4)))
        return total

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

    def __init__(self, builder: Any, has_nibbles: bool) -> None:
        super().__init__(builder, has_nibbles)
        self.added = 0 if has_nibbles else 128

    def prepare(self, weights: Any) -> Any:
        return self._builder.xor(weights, _filled(BYTES, -self.added))

    def add(self, total: Any, weights: Any, inputs: Any) -> Any:
        b = self._builder
        operands = (b.bitcast(each, WORDS) for each in (weights, inputs))
        return call_llvm(b, f"llvm.x86.avx512.vpdpbusd.{_BITS}", WORDS, total, *operands)


class Maddubs(DotProducts):
    """`vpmaddubsw`, whose weights are unsigned, and whose sums of two products saturate at 16 bits.

    A block's sums of 4-bit codes fit in that. An int8 weight gives its sign to the input, so that
    its magnitude is at most 128, and each sum is widened at once.
    """

    def __init__(self, builder: Any, has_nibbles: bool) -> None:
        super().__init__(builder, has_nibbles)
        self.sum_type = _SHORTS if has_nibbles else WORDS

    def add(self, total: Any, weights: Any, inputs: Any) -> Any:
        b = self._builder
        if not self._has_nibbles:
            inputs = self._with_signs(inputs, weights)
            weights = call_llvm(b, f"llvm.abs.v{BYTES.count}i8", BYTES, weights, ir.IntType(1)(0))
        pairs = call_llvm(b, _MULTIPLY_BYTES, _SHORTS, weights, inputs)
        return b.add(total, pairs if self._has_nibbles else self._widen(pairs))

    def finish(self, total: Any) -> Any:
        return self._widen(total) if self._has_nibbles else total

    def _with_signs(self, inputs: Any, weights: Any) -> Any:
        b = self._builder
        if LANES == 8:
            return call_llvm(b, "llvm.x86.avx2.psign.b", BYTES, inputs, weights)
        return b.select(b.icmp_signed("<", weights, BYTES(None)), b.neg(inputs), inputs)

    def _widen(self, pairs: Any) -> Any:
        return call_llvm(self._builder, _MULTIPLY_SHORTS, WORDS, pairs, _filled(_SHORTS, 1))


def best_dot_products() -> type[DotProducts]:
    features = target_features().split(",")
    if "+avx512vnni" in features or ("+avxvnni" in features and LANES == 8):
        return Vnni
    if "+avx512bw" in features or ("+avx2" in features and LANES == 8):
        return Maddubs
    return Sdot if "+dotprod" in features else DotProducts
