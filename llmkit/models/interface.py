"""The interface between the model runner and a model."""

from typing import Protocol

from torch import Tensor

from llmkit.checkpoint.cache_specs import CacheSpec
from llmkit.checkpoint.sharding import Shard
from llmkit.checkpoint.spec import ModelSpec
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import Matrix
from llmkit.models.context import ForwardContext
from llmkit.models.layers.pooling import PoolingLayer


class Model(Protocol):
    """A loaded model: a native `Decoder` or `Encoder`, or a `TransformersModel`."""

    spec: ModelSpec
    shard: Shard
    cache_specs: list[CacheSpec]  # one for each layer
    invariant: bool  # whether it is batch-invariant, given kernels that are

    def rope_tables(self, positions: int) -> list[Tensor]: ...

    def __call__(self, ctx: ForwardContext, out: Tensor) -> None:
        """Write each token's final hidden state to `out`."""


class GeneratingModel(Model, Protocol):
    """A model whose hidden states go to an LM head."""

    head: Matrix
    token_ids: Tensor | None  # of the LM head's outputs, if it has only some of the vocabulary

    def adjust_logits(self, kernels: Kernels, logits: Tensor) -> None:
        """Apply in place any scaling or soft cap that follows the LM head."""


class PoolingModel(Model, Protocol):
    """A model whose hidden states are pooled, as `spec.pooling` describes."""

    pooling_layers: list[PoolingLayer]
