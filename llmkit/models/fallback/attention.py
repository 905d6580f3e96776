"""llmkit's entry in transformers' attention interface."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from llmkit.kernels.operands import KVCache
from llmkit.models.context import ForwardContext
from llmkit.models.fallback.builder import UnsupportedModel

# transformers makes no mask for a name that has no mask function.
PAGED = "llmkit"

Attend = Callable[..., Tensor]
# A context variable, because not every model passes its keyword arguments on to its layers.
_attend: ContextVar[Attend] = ContextVar("attend")


def register(name: str) -> None:
    """Register an attention implementation that calls the function set by `attending`."""
    AttentionInterface.register(name, lambda *args, **kw: (_attend.get()(*args, **kw), None))


@contextlib.contextmanager
def attending(attend: Attend) -> Iterator[None]:
    """Make `attend` the attention function of the forward passes inside this block."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


class PagedAttention:
    """The attention function for one forward pass. The model sees the step as one long sequence."""

    def __init__(self, ctx: ForwardContext) -> None:
        self._ctx, self._layers = ctx, enumerate(ctx.caches)

    def __call__(
        self,
        module: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None = None,
        *,
        scaling: float | None = None,
        **_: Any,
    ) -> Tensor:
        """Map three `[1, heads, rows, head_dim]` tensors to `[1, rows, heads, head_dim]`."""
        ctx, (index, cache) = self._ctx, next(self._layers)
        assert isinstance(cache, KVCache)
        ctx.kernels.enter_layer(index)
        heads, rows, size = query.shape[1:]
        cache = dataclasses.replace(cache, attention_scale=scaling)
        qkv = ctx.buffer("qkv", (heads + 2 * cache.kv_heads) * size)
        parts = qkv.view(rows, -1, size).split([heads, cache.kv_heads, cache.kv_heads], dim=1)
        for part, given in zip(parts, (query, key, value), strict=True):
            part.copy_(given[0].transpose(0, 1))
        mixed = ctx.buffer("mixed", heads * size).zero_()  # padding's rows are not written
        batch = ctx.batches[cache.group]
        ctx.kernels.rope_and_cache(qkv, ctx.rope_tables[0], batch, cache, None)
        ctx.kernels.attention(qkv, batch, cache, mixed)
        return mixed.view(1, rows, heads, size).to(query.dtype, copy=True)

    def finish(self) -> None:
        """Check that the forward pass called this function once for every layer."""
        if next(self._layers, None):
            raise UnsupportedModel("some of its layers bypass the attention interface")


def identity_rope_table(positions: int) -> Tensor:
    """Return a RoPE table that rotates nothing, since the model encodes positions itself."""
    return torch.tensor([1.0, 0.0]).repeat(positions, 1)


register(PAGED)
