"""llmkit's entry in transformers' attention interface."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from llmkit.kernels.interface import KVCache
from llmkit.models.context import ForwardContext
from llmkit.models.fallback.builder import Unfit

# transformers makes no mask for a name that has no mask function.
PAGED = "llmkit"

Attend = Callable[..., Tensor]
# Not every model hands its keyword arguments down to its layers.
_attend: ContextVar[Attend] = ContextVar("attend")


def register(name: str) -> None:
    AttentionInterface.register(name, lambda *args, **kw: (_attend.get()(*args, **kw), None))


@contextlib.contextmanager
def attending(attend: Attend) -> Iterator[None]:
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


class PagedAttention:
    """The attention of one pass. The model takes the step's rows for one long sequence."""

    def __init__(self, run: ForwardContext) -> None:
        self._run, self._layers = run, enumerate(run.caches)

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
        """From `[1, heads, rows, head_dim]` each, to `[1, rows, heads, head_dim]`."""
        run, (index, cache) = self._run, next(self._layers)
        assert isinstance(cache, KVCache)
        run.kernels.enter_layer(index)
        heads, rows, size = query.shape[1:]
        # The kernel scales by size ** -0.5.
        scaled = query if scaling is None else query.float() * (scaling * size**0.5)
        qkv = run.buffer("qkv", (heads + 2 * cache.kv_heads) * size)
        parts = qkv.view(rows, -1, size).split([heads, cache.kv_heads, cache.kv_heads], dim=1)
        for part, given in zip(parts, (scaled, key, value), strict=True):
            part.copy_(given[0].transpose(0, 1))
        mixed = run.buffer("mixed", heads * size).zero_()  # padding's rows are not written
        run.kernels.rope_and_cache(qkv, run.rope, run.batch, cache, None)
        run.kernels.attention(qkv, run.batch, cache, mixed)
        return mixed.view(1, rows, heads, size).to(query.dtype, copy=True)

    def finish(self) -> None:
        if next(self._layers, None):
            raise Unfit("some of its layers go past the attention interface")


def still_table(positions: int) -> Tensor:
    """A rotary table that turns nothing, since the model has dealt with positions itself."""
    return torch.tensor([1.0, 0.0]).repeat(positions, 1)


register(PAGED)
