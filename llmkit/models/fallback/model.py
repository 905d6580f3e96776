"""Adapts a transformers model to the model runner's interface."""

import functools
from typing import Any

import torch
from torch import Tensor

from llmkit.checkpoint.footprint import cache_specs
from llmkit.checkpoint.sharding import shard_of
from llmkit.checkpoint.spec import ModelSpec
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import Matrix
from llmkit.models.context import ForwardContext
from llmkit.models.fallback.attention import PagedAttention, attending, identity_rope_table
from llmkit.models.fallback.layers import HeadStub, LogitTransform
from llmkit.util.progress_board import NO_LAYER


class TransformersModel:
    """A transformers model whose attention uses llmkit's paged KV cache."""

    token_ids: Tensor | None = None
    invariant = False  # PyTorch's own operations may round differently for another batch shape

    def __init__(self, module: Any, head: Matrix, spec: ModelSpec, device: torch.device) -> None:
        self.spec, self.shard, self.head = spec, shard_of(spec, 0, 1), head
        self.cache_specs = cache_specs(spec, self.shard)
        self.logit_transform = LogitTransform()
        self._module, self._head_stub = module, HeadStub(spec.vocab_size, device)
        module.get_output_embeddings().forward = self._head_stub

    def rope_tables(self, positions: int) -> list[Tensor]:
        return [identity_rope_table(positions)]

    def __call__(self, ctx: ForwardContext, out: Tensor) -> None:
        def forward() -> None:
            self.forward(ctx, out)

        ctx.kernels.call(forward)  # a recorded step would miss PyTorch's own operations

    def forward(self, ctx: ForwardContext, out: Tensor) -> Tensor:
        """Write the hidden states to `out`. Returns `PROBES` after the model's scale and cap."""
        batch, attention = ctx.batch, PagedAttention(ctx)
        tokens = batch.history[batch.slots, batch.positions]
        with torch.no_grad(), attending(attention):
            probed: Tensor = self._module(
                input_ids=tokens[None].long(),
                position_ids=batch.positions[None].long(),
                use_cache=False,
            ).logits
        attention.finish()
        ctx.kernels.enter_layer(NO_LAYER)
        out.copy_(self._head_stub.hidden)
        return probed[0, 0]

    def adjust_logits(self, kernels: Kernels, logits: Tensor) -> None:
        if self.logit_transform != LogitTransform():
            kernels.call(functools.partial(self._transform_logits, logits))

    def _transform_logits(self, logits: Tensor) -> None:
        self.logit_transform.apply(logits)
