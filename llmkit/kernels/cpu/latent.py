"""The cache of multi-head latent attention, in which one vector is both the key and the value.

It is stored once, as pages of values. Attention transposes each page that it reads into a page of
keys, which costs little beside the products with all the heads.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from torch import Tensor

from llmkit.kernels.cpu import panels
from llmkit.kernels.cpu.elementwise import Split, normalise, rows_of
from llmkit.kernels.cpu.native import Call, FloatPointer, float32, helper, kernel
from llmkit.kernels.cpu.pages import PagedRows, rotate_halves, write_value
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.cpu.tile import PAGE
from llmkit.kernels.cpu.vector import I32, I64, LANES, advance, copy, floats_at, operation
from llmkit.kernels.operands import Batch, KVCache, LatentInputs

# A panel row as units that stay together: the bits of one, and their number. Where two vectors are
# interleaved, a unit is a pair of dimensions.
_UNITS = {
    panels.BFLOAT16: (32, LANES),
    panels.FP8: (16, LANES),
    panels.FLOAT16: (16, PANEL),
    panels.FLOAT32: (32, PANEL),
}


class _CacheLatent(NamedTuple):
    absorbed: FloatPointer
    rotary: FloatPointer
    key: FloatPointer
    norm: FloatPointer
    eps: float
    interleaved: int
    rotations: FloatPointer
    queries: FloatPointer
    cache: PagedRows
    factor: float
    heads: int
    latent_dim: int
    rotary_dim: int
    rows: int
    per_task: int


def cache_latent(
    inputs: LatentInputs, table: Tensor, batch: Batch, cache: KVCache, queries: Tensor
) -> Call:
    split = Split.of(queries)
    arguments = _CacheLatent(
        **vars(inputs),
        rotations=table,
        queries=queries,
        cache=PagedRows.of(batch, cache),
        factor=1 / cache.scales[0],
        heads=queries.shape[1] // cache.head_dim,
        latent_dim=cache.latent_dim,
        rotary_dim=table.shape[1],
        **split._asdict(),
    )
    return _cache_latent.call(arguments, split.tasks, cache.head_dim)


@kernel(_CacheLatent, common=False)
def _cache_latent(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    size, key = a.latent_dim + a.rotary_dim, floats_at(scratch)
    for row in rows_of(task, a.rows, a.per_task):
        cosines = advance(a.rotations, a.cache.positions[row] * a.rotary_dim)
        for head in range(row * a.heads, (row + 1) * a.heads):
            query, rotary = advance(a.queries, head * size), advance(a.rotary, head * a.rotary_dim)
            copy(advance(a.absorbed, head * a.latent_dim), query, a.latent_dim)
            _rotate(a, rotary, cosines, advance(query, a.latent_dim))
        given = advance(a.key, row * size)
        normalise(given, a.norm, a.eps, a.latent_dim, key)
        _rotate(a, advance(given, a.latent_dim), cosines, advance(key, a.latent_dim))
        write_value(a.cache, row, 0, key, size, float32(a.factor))


@helper
def _rotate(a: _CacheLatent, x: Any, cosines: Any, out: Any) -> None:
    half = a.rotary_dim // 2
    if not a.interleaved:
        copy(x, out, a.rotary_dim)
        rotate_halves(out, cosines, half)
        return
    for i in range(half):
        cos, sin, low, high = cosines[i], cosines[half + i], x[2 * i], x[2 * i + 1]
        out[2 * i], out[2 * i + 1] = low * cos - high * sin, high * cos + low * sin


@helper
def copy_query(kind: int, query: Any, size: int, out: Any) -> None:
    """Pad a query to whole panels, in the order that `transpose_page` gives the dimensions."""
    is_interleaved = kind == panels.BFLOAT16 or kind == panels.FP8
    for i in range((size + PANEL - 1) // PANEL * PANEL):
        d = i // PANEL * PANEL + i % 2 * LANES + i % PANEL // 2 if is_interleaved else i
        out[i] = query[d] if d < size else 0.0


@helper
def transpose_page(kind: int, values: int, size: int, keys: int) -> None:
    """Write the page of values at one address as a page of keys at another."""
    row_bytes = PANEL * panels.item_bytes(kind)
    for first in range(0, (size + PANEL - 1) // PANEL * PAGE * row_bytes, PAGE * row_bytes):
        for part in range(PAGE // LANES):
            source = values + first + part * LANES * row_bytes
            _transpose_rows(kind, source, keys + first + part * row_bytes)


@operation(types.void, types.int64, types.int64, types.int64)
def _transpose_rows(b: Any, kind: Any, source: Any, target: Any) -> None:
    """Transpose the panel rows of a vector of tokens, by interleaving pairs of rows repeatedly."""
    for each, (bits, count) in _UNITS.items():
        row = ir.VectorType(ir.IntType(bits), count)
        order = [i // 2 + i % 2 * count for i in range(2 * count)]
        masks = [ir.VectorType(I32, count)(half) for half in (order[:count], order[count:])]
        with b.if_then(b.icmp_signed("==", kind, I64(each))):
            first, out = (b.inttoptr(at, row.as_pointer()) for at in (source, target))
            rows = [b.load(b.gep(first, [I32(token)]), align=2) for token in range(LANES)]
            for _ in range(LANES.bit_length() - 1):
                pairs = zip(rows[: LANES // 2], rows[LANES // 2 :], strict=True)
                rows = [b.shuffle_vector(*pair, mask) for pair in pairs for mask in masks]
            for index, value in enumerate(rows):
                b.store(value, b.gep(out, [I32(index * PAGE // LANES)]), align=2)
