"""Decides which part of a model each rank keeps, under tensor and pipeline parallelism."""

import itertools
from typing import NamedTuple

from llmkit.checkpoint.spec import ModelSpec


class Axis(NamedTuple):
    """A dimension of a weight, and the part of it that this rank keeps."""

    size: int
    kept: range

    @classmethod
    def whole(cls, size: int) -> "Axis":
        return cls(size, range(size))

    @classmethod
    def one(cls, size: int, index: int) -> "Axis":
        return cls(size, range(index, index + 1))

    @classmethod
    def joined(cls, *axes: "Axis") -> list["Axis"]:
        """Concatenate the axes into one dimension, and return each kept part's place in it."""
        *starts, size = itertools.accumulate((axis.size for axis in axes), initial=0)
        pairs = zip(starts, axes, strict=True)
        return [cls(size, range(at + axis.kept.start, at + axis.kept.stop)) for at, axis in pairs]

    def times(self, factor: int) -> "Axis":
        """Expand each entry into `factor` entries, such as heads into their dimensions."""
        return Axis(self.size * factor, range(self.kept.start * factor, self.kept.stop * factor))

    def within_each(self, size: int, part: range) -> list["Axis"]:
        """Expand each entry into `size` entries, and return this `part` of each kept one."""
        starts = (entry * size for entry in self.kept)
        return [Axis(self.size * size, range(at + part.start, at + part.stop)) for at in starts]

    @property
    def part(self) -> slice:
        return slice(self.kept.start, self.kept.stop, self.kept.step)


class Shard(NamedTuple):
    """The part of each sharded dimension that one rank keeps."""

    heads: Axis
    kv_heads: Axis
    intermediate: Axis
    vocab: Axis
    vocab_widths: tuple[int, ...]  # the size of each rank's part of the vocabulary
    experts: range
    shared: Axis  # the inner size of the shared expert
    delta_heads: Axis  # key heads, each with its value heads
    layers: Axis
    rank: int  # within its pipeline stage

    def split(self, size: int) -> Axis:
        """This rank's share of a dimension."""
        return Axis(size, split_range(size, len(self.vocab_widths), self.rank))

    def heads_for(self, kv_heads: int) -> tuple[Axis, Axis]:
        """The query heads and the KV heads, in a layer that has this many KV heads."""
        return _split_heads(self.heads.size, kv_heads, self.rank, len(self.vocab_widths))

    @property
    def is_first(self) -> bool:
        """Whether this is the first pipeline stage, which embeds the tokens."""
        return self.layers.kept.start == 0

    @property
    def is_last(self) -> bool:
        """Whether this is the last pipeline stage, which has the LM head and samples."""
        return self.layers.kept.stop == self.layers.size


def split_range(size: int, parts: int, index: int) -> range:
    """One of `parts` consecutive ranges over `size`, whose lengths differ by at most one."""
    return range(size * index // parts, size * (index + 1) // parts)


def shard_of(spec: ModelSpec, rank: int, ranks: int, stages: int = 1) -> Shard:
    """Compute the shard of the global `rank`, with `ranks` ranks in each of `stages` stages."""
    stage, rank = divmod(rank, ranks)
    heads, kv_heads = _split_heads(spec.num_heads, spec.num_kv_heads, rank, ranks)

    def split(size: int) -> Axis:
        return Axis(size, split_range(size, ranks, rank))

    return Shard(
        heads=heads,
        kv_heads=kv_heads,
        intermediate=split(spec.intermediate_size),
        vocab=split(spec.vocab_size),
        vocab_widths=tuple(len(split_range(spec.vocab_size, ranks, each)) for each in range(ranks)),
        experts=split(spec.moe.experts if spec.moe else 0).kept,
        shared=split(spec.moe.shared_size if spec.moe else 0),
        delta_heads=split(spec.delta.key_heads if spec.delta else 0),
        layers=Axis(spec.num_layers, split_range(spec.num_layers, stages, stage)),
        rank=rank,
    )


def _split_heads(count: int, kv_count: int, rank: int, ranks: int) -> tuple[Axis, Axis]:
    """Each of a rank's KV heads serves the same number of its query heads."""
    group = count // kv_count
    if ranks <= kv_count:
        kv_heads = Axis(kv_count, split_range(kv_count, ranks, rank))
        return kv_heads.times(group), kv_heads
    # Several ranks replicate each KV head, and split its query heads.
    ranks_by_head = [split_range(ranks, kv_count, head) for head in range(kv_count)]
    head = next(head for head, holders in enumerate(ranks_by_head) if rank in holders)
    within = split_range(group, len(ranks_by_head[head]), ranks_by_head[head].index(rank))
    heads = range(head * group + within.start, head * group + within.stop)
    return Axis(count, heads), Axis.one(kv_count, head)
