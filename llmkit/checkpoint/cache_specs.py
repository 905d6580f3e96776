"""What each layer keeps between steps, and how the layers are divided into cache groups.

The layers of a cache group share one block table for each request. All groups take their blocks
from one pool, so a block that leaves one group's sliding window can serve any other group. A block
has room for the layers of the largest group.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from llmkit.checkpoint.spec import DTYPE_BYTES, DType

# One entry for each cache group: its sliding window, or 0 if it keeps every position.
Windows = tuple[int, ...]
ONE_FULL_GROUP: Windows = (0,)
NO_GROUPS: Windows = ()  # an encoder's
MAX_GROUPS = 12  # the host's work for each block grows with the number of groups
DELTA_CHUNK = 16  # positions, where a gated delta net runs in chunks


class PagedSpec(NamedTuple):
    """The keys and values of an attention layer, which are kept in blocks."""

    kv_heads: int
    head_dim: int
    dtype: DType
    window: int = 0  # how many positions a query sees, its own included; 0 is all
    fp8: bool = False  # if so, each value is one byte
    latent_dim: int = 0  # if set, only keys are kept, and a key begins with its value of this size
    is_shared: bool = False  # if so, the layer reads the last earlier one's that has its window

    @property
    def token_bytes(self) -> int:
        vectors = 0 if self.is_shared else 1 if self.latent_dim else 2
        size = 1 if self.fp8 else DTYPE_BYTES[self.dtype]
        return vectors * self.kv_heads * self.head_dim * size


class RecurrentSpec(NamedTuple):
    """The float32 state of a recurrent layer. Each request has one, whatever its length."""

    recent: tuple[int, int]  # the convolution's earlier inputs: positions and channels
    memories: tuple[int, int, int]  # heads, key size and value size
    input_bytes: int = 0  # of one position; kernels that run in chunks keep the current chunk's

    def shapes(self, chunked: bool, rollback: int = 0) -> dict[str, tuple[int, ...]]:
        """The shape of each field of `States`, if a step may take back `rollback` positions."""
        (kept, channels), (heads, key_dim, value_dim) = self.recent, self.memories
        shapes: dict[str, tuple[int, ...]] = {
            "recent": (kept + rollback, channels),
            "memories": self.memories,
        }
        if chunked:
            shapes["pending"] = (DELTA_CHUNK, 4 * -(-self.input_bytes // 16))  # in 16-byte units
        elif rollback:
            shapes["deferred"] = (heads, 1 + rollback * (key_dim + value_dim + 2))
        return shapes

    def state_bytes(self, chunked: bool, rollback: int = 0) -> int:
        return DTYPE_BYTES["float32"] * sum(map(math.prod, self.shapes(chunked, rollback).values()))


CacheSpec = PagedSpec | RecurrentSpec


class LayerPlace(NamedTuple):
    """An attention layer's cache group, and its index among the layers of that group."""

    group: int
    order: int


def place_layers(specs: Sequence[CacheSpec], windows: Windows) -> dict[int, LayerPlace]:
    """Spread the attention layers evenly over the groups. The keys are indices into `specs`.

    A layer joins the groups that have its window or, if none has, those that keep every position.
    """
    places, placed, latest = {}, Counter[int](), dict[int, LayerPlace]()
    for index, spec in paged_specs(specs).items():
        if not spec.is_shared:
            window = spec.window if spec.window in windows else 0
            groups = [group for group, each in enumerate(windows) if each == window]
            order, turn = divmod(placed[window], len(groups))
            latest[spec.window] = LayerPlace(groups[turn], order)
            placed[window] += 1
        places[index] = latest[spec.window]
    return places


def paged_specs(specs: Sequence[CacheSpec]) -> dict[int, PagedSpec]:
    """The specs of the attention layers, by their indices."""
    return {index: spec for index, spec in enumerate(specs) if isinstance(spec, PagedSpec)}


def has_mixed_heads(specs: Sequence[CacheSpec]) -> bool:
    """Whether the attention layers differ in the shape of their keys and values."""
    shapes = {(s.kv_heads, s.head_dim, s.latent_dim) for s in paged_specs(specs).values()}
    return len(shapes) > 1


def token_bytes_in_block(specs: Sequence[CacheSpec], windows: Windows) -> int:
    """The bytes of one position in a block of the pool."""
    places, by_group = place_layers(specs, windows), Counter[int]()
    for index, spec in paged_specs(specs).items():
        by_group[places[index].group] += spec.token_bytes
    return max(by_group.values(), default=0)


def choose_groups(stages: Sequence[Sequence[CacheSpec]], length: int, span: int) -> Windows:
    """Return the groups with which a request of `length` tokens decodes in the least memory.

    `stages` has the layers of each pipeline stage. Groups of unequal size leave part of each block
    unused, so one group of full attention can be the best choice even for a model with windows.
    No choice needs more memory than that one does, even while it prefills in spans of `span`.
    """
    kinds = {spec.window for specs in stages for spec in paged_specs(specs).values()}
    window = max(kinds, default=0)
    candidates = [ONE_FULL_GROUP]
    if kinds == {window}:
        candidates.append((window,))
    else:
        candidates += [
            (0,) * full + (window,) * (count - full)
            for count in range(2, MAX_GROUPS + 1)
            for full in range(1, count)
        ]

    def request_bytes(windows: Windows, span: int = 0) -> int:
        positions = sum(min(each + span, length) if each else length for each in windows)
        return positions * max(token_bytes_in_block(specs, windows) for specs in stages)

    most = request_bytes(ONE_FULL_GROUP)
    fitting = [windows for windows in candidates if request_bytes(windows, span) <= most]
    return min(fitting, key=request_bytes)  # the first of equals has the fewest groups
