"""What a runner needs of a model."""

from typing import Protocol

from torch import Tensor

from llmkit.checkpoint.sharding import Shard
from llmkit.checkpoint.spec import ModelSpec
from llmkit.kernels.interface import Kernels, Matrix
from llmkit.models.context import Cache, CacheSizes, ForwardContext


class Model(Protocol):
    spec: ModelSpec
    shard: Shard
    head: Matrix
    invariant: bool  # whether it keeps the contract, on kernels that do

    def new_caches(self, kernels: Kernels, sizes: CacheSizes) -> list[Cache]: ...

    def rope_table(self, positions: int) -> Tensor: ...

    def __call__(self, run: ForwardContext, out: Tensor) -> None:
        """Write the hidden state of each row, ready for the head."""

    def adjust_logits(self, kernels: Kernels, logits: Tensor) -> None:
        """Do in place whatever follows the head."""
