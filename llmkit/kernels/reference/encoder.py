"""The kernels of encoders and pooling models."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from llmkit.checkpoint.spec import Activation
from llmkit.kernels.operands import Batch

_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": torch.relu,
    "tanh": torch.tanh,
}
_QUERIES_AT_ONCE = 256  # so that the scores of a long span fit in memory


def add_rows(table: Tensor, rows: Tensor, x: Tensor) -> None:
    x.copy_(x.float() + torch.where(rows[:, None] < 0, 0, table[rows]))


def layer_norm(x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> None:
    total = x.float() if update is None else x.float() + update.float()
    x.copy_(functional.layer_norm(total, weight.shape, weight, bias, eps))


def activate(x: Tensor, function: Activation) -> None:
    x.copy_(_FUNCTIONS[function](x.float()))


def encoder_attention(
    qkv: Tensor, batch: Batch, heads: int, out: Tensor, advance: Callable[[], None]
) -> None:
    for first, end in itertools.pairwise(batch.bounds.tolist()):
        queries, keys, values = qkv[first:end].float().unflatten(1, (3, heads, -1)).unbind(1)
        for start in range(0, end - first, _QUERIES_AT_ONCE):
            own = slice(start, start + _QUERIES_AT_ONCE)
            scores = torch.einsum("qhd,khd->hqk", queries[own], keys) * keys.shape[2] ** -0.5
            mixed = torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), values)
            out[first:end][own] = mixed.flatten(1)
            advance()


def pool(x: Tensor, firsts: Tensor, lasts: Tensor, takes_max: bool, out: Tensor) -> None:
    for index, (first, last) in enumerate(zip(firsts.tolist(), lasts.tolist(), strict=True)):
        rows = x[first : last + 1].float()
        out[index] = rows.amax(dim=0) if takes_max else rows.mean(dim=0)
