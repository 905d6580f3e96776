"""The size limits of an engine and of its steps."""

from typing import NamedTuple

import msgspec


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """The sizes that the scheduler and the workers agree on."""

    num_blocks: int
    block_size: int
    max_model_len: int
    max_seqs: int
    max_tokens: int  # the token budget of one step
    max_span: int  # the most tokens of one request in one step
    chunked_prefill: bool = True
    prefix_caching: bool = True
    snapshots: int | None = None  # how many recurrent states are saved; None without such state
    stages: int = 1  # pipeline stages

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
