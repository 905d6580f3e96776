"""The size limits of an engine and of its steps."""

import math
from typing import NamedTuple

import msgspec

from llmkit.checkpoint.cache_specs import ONE_FULL_GROUP, Windows
from llmkit.checkpoint.lora.spec import LoraSpec


class ImageLimits(msgspec.Struct, frozen=True, kw_only=True):
    """What the scheduler needs to know of a vision encoder."""

    cache_tokens: int  # the encoder's outputs that a worker keeps, unless one crop has more
    most_tokens: int  # of one crop
    layers: int
    # One layer's work on a crop of n tokens, in tokens of the language model, is
    # `n * token_cost + n * n * pair_cost`.
    token_cost: float
    pair_cost: float
    whole_crops: bool = False  # a crop's tokens see each other, so they must be in one span

    def layer_cost(self, tokens: int) -> int:
        return math.ceil(tokens * (self.token_cost + tokens * self.pair_cost))


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """The sizes that the scheduler and the workers agree on."""

    num_blocks: int  # in the pool that all cache groups share; an unused 1 if there are none
    block_size: int
    max_model_len: int
    max_seqs: int
    max_tokens: int  # the token budget of one step
    max_span: int  # the most tokens of one request in one step
    chunked_prefill: bool = True
    whole_prompts: bool = False  # a prompt is never split, even if it exceeds a lowered budget
    prefix_caching: bool = True
    snapshots: int | None = None  # how many recurrent states are saved; None without such state
    backups: int | None = None  # how many of those the running requests may hold, for a recovery
    # A request's last, partial block gets a checksum after every so many positions, if at all.
    partial_interval: int | None = None
    stages: int = 1  # pipeline stages
    windows: Windows = ONE_FULL_GROUP  # the sliding window of each cache group
    lora: LoraSpec | None = None
    max_drafts: int | None = None  # the most draft tokens in a span, or None without speculation
    images: ImageLimits | None = None

    @property
    def whole_crops(self) -> bool:
        return bool(self.images and self.images.whole_crops)

    @property
    def most_whole_crop_tokens(self) -> int:
        """With `whole_crops`, the longest crop. Its span may begin anywhere in a block."""
        return min(self.max_span, self.max_tokens) - self.block_size

    @property
    def blocks_per_group(self) -> int:
        """The size of the cache in blocks of all layers, which is how users count it."""
        return self.num_blocks // len(self.windows) if self.windows else 0

    def count_blocks(self, length: int, span: int) -> int:
        """The blocks that a request needs to reach `length` tokens in spans of `span` tokens."""
        size = self.block_size
        whole, one_span = -(-length // size), -(-span // size)
        return sum(
            min(whole, -(-window // size) + one_span) if window else whole
            for window in self.windows
        )

    @property
    def max_table_entries(self) -> int:
        """The most block ids in one step. A span that starts inside a block touches one more."""
        longest = self.count_blocks(self.max_model_len, self.max_tokens + self.block_size)
        return self.max_seqs * longest

    @property
    def states(self) -> int:
        """The number of recurrent states: one per slot, one for padding, and the snapshots."""
        return self.first_snapshot + (self.snapshots or 0)

    @property
    def first_snapshot(self) -> int:
        return self.max_seqs + 1


class StepSize(NamedTuple):
    """The number of tokens and of requests in a step."""

    tokens: int
    seqs: int
