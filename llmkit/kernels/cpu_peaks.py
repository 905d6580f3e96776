"""Loops that measure a CPU's peak bandwidth and arithmetic, for `bench kernels`.

They are outside `cpu/`, so that no server compiles them. Each releases the GIL.
"""

from typing import Any

import numba

from llmkit.kernels.cpu.native import compile_entry
from llmkit.kernels.cpu.vector import LANES, floats_at, fma, lane_sum, load, splat

FLOPS_PER_ROUND = 2 * 12 * LANES
READ_STEP = 4 * LANES  # floats; a count to read is a multiple of it


def compile_loops() -> tuple[Any, Any]:
    """Compile `read(floats, count, out)` and `multiply(rounds, out)`, which take addresses."""
    integer = numba.types.int64
    return compile_entry(_read, *[integer] * 3), compile_entry(_multiply, *[integer] * 2)


def _read(floats: int, count: int, out: int) -> None:
    """Read memory in four streams, since one does not keep a core's prefetchers busy."""
    values, part = floats_at(floats), count // 4
    a = b = c = d = splat(0.0)
    for i in range(0, part, LANES):
        a += load(values, i, count, 0.0)
        b += load(values, i + part, count, 0.0)
        c += load(values, i + 2 * part, count, 0.0)
        d += load(values, i + 3 * part, count, 0.0)
    floats_at(out)[0] = lane_sum(a + b + c + d)


def _multiply(rounds: int, out: int) -> None:
    """Run twelve independent chains of FMAs, which hides the latency of each."""
    x = splat(floats_at(out)[1])  # unknown to the compiler
    a, b, c, d, e, f = splat(1.0), splat(2.0), splat(3.0), splat(4.0), splat(5.0), splat(6.0)
    g, h, i, j, k, m = splat(7.0), splat(8.0), splat(9.0), splat(10.0), splat(11.0), splat(12.0)
    for _ in range(rounds):
        a, b, c, d = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d)
        e, f, g, h = fma(x, x, e), fma(x, x, f), fma(x, x, g), fma(x, x, h)
        i, j, k, m = fma(x, x, i), fma(x, x, j), fma(x, x, k), fma(x, x, m)
    floats_at(out)[0] = lane_sum(a + b + c + d + e + f + g + h + i + j + k + m)
