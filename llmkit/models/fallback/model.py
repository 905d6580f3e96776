"""A model of transformers', in the form that the runner needs."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import shard_of
from llmkit.checkpoint.spec import ModelSpec
from llmkit.kernels.interface import Kernels, Matrix
from llmkit.models.context import Cache, CacheSizes, ForwardContext
from llmkit.models.fallback.attention import PagedAttention, attending, still_table
from llmkit.models.fallback.layers import HeadTap, LogitCurve
from llmkit.util.progress_board import NO_LAYER


class TransformersModel:
    invariant = False  # PyTorch's own operations may round by the shape of the batch

    def __init__(self, module: Any, head: Matrix, spec: ModelSpec, device: torch.device) -> None:
        self.spec, self.shard, self.head = spec, shard_of(spec, 0, 1), head
        self.curve = LogitCurve()
        self._module, self._tap = module, HeadTap(spec.vocab_size, device)
        module.get_output_embeddings().forward = self._tap

    def new_caches(self, kernels: Kernels, sizes: CacheSizes) -> list[Cache]:
        spec = self.spec
        shape = (sizes.blocks, sizes.block_size, spec.num_kv_heads, spec.head_dim)
        return [
            dataclasses.replace(
                kernels.new_cache(*shape, getattr(torch, spec.dtype)),
                window=spec.window if index in spec.windowed_layers else 0,
            )
            for index in range(spec.num_layers)
        ]

    def rope_table(self, positions: int) -> Tensor:
        return still_table(positions)

    def __call__(self, run: ForwardContext, out: Tensor) -> None:
        def forward() -> None:
            self.forward(run, out)

        run.kernels.call(forward)  # a recording would miss what PyTorch does

    def forward(self, run: ForwardContext, out: Tensor) -> Tensor:
        """Also returns what the model made of the probes."""
        batch, attention = run.batch, PagedAttention(run)
        tokens = batch.history[batch.slots, batch.positions]
        with torch.no_grad(), attending(attention):
            probed: Tensor = self._module(
                input_ids=tokens[None].long(),
                position_ids=batch.positions[None].long(),
                use_cache=False,
            ).logits
        attention.finish()
        run.kernels.enter_layer(NO_LAYER)
        out.copy_(self._tap.hidden)
        return probed[0, 0]

    def adjust_logits(self, kernels: Kernels, logits: Tensor) -> None:
        if self.curve != LogitCurve():
            kernels.call(functools.partial(self._apply_curve, logits))

    def _apply_curve(self, logits: Tensor) -> None:
        self.curve.apply(logits)
