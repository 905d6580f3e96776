"""The sizes of an engine, and of its steps."""

from typing import NamedTuple

import msgspec


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """The sizes that the scheduler and the workers agree on."""

    num_blocks: int
    block_size: int
    max_model_len: int
    max_seqs: int
    max_tokens: int  # in one step
    max_span: int  # of one request in one step
    chunked_prefill: bool = True
    prefix_caching: bool = True
    snapshots: int | None = None  # of recurrent states; None for a model that has no such state
    stages: int = 1

    @property
    def states(self) -> int:
        """One for each slot, one for padding, and the snapshots."""
        return self.first_snapshot + (self.snapshots or 0)

    @property
    def first_snapshot(self) -> int:
        return self.max_seqs + 1


class StepSize(NamedTuple):
    tokens: int
    seqs: int
