"""The minimum bytes and FLOPs of each kernel call, and the PyTorch call to compare it with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from llmkit.kernels.operands import Batch, Experts, KVCache, Matrix, Routes, States

Call = Callable[[], object]


class Work(NamedTuple):
    shape: tuple[int, ...]
    bytes: int
    flops: int = 0
    # Allocates its own operands, and returns PyTorch's call.
    torch_baseline: Callable[[], Call] | None = None


def work_of(kernel: str, arguments: tuple[Any, ...]) -> Work:
    """Count the work of one call. This may synchronize with the device.

    The step must be one prompt, or decodes whose contexts are equally long.
    """
    if kernel in _SPECIAL:
        return _SPECIAL[kernel](*arguments)
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    return Work(tuple(tensors[0].shape), sum(tensor.nbytes for tensor in tensors))


def _copy(*arguments: Any) -> Work:
    out = arguments[-1]
    return Work(tuple(out.shape), 2 * out.nbytes)


def _rope_and_cache(qkv: Tensor, *_: Any) -> Work:
    return _copy(qkv)


def _stored_bytes(matrix: Matrix) -> int:
    tensors = [matrix.data, *(matrix.groups.tables if matrix.groups else ())]
    tensors += [matrix.packed_12bit.spilled] if matrix.packed_12bit else []
    return sum(each.nbytes for each in tensors if each is not None)


def _linear(x: Tensor, matrix: Matrix, out: Tensor) -> Work:
    def torch_baseline() -> Call:
        left, weight = _like(x, *x.shape), _like(x, matrix.outputs, matrix.inputs)
        product = x.new_empty(len(x), matrix.outputs)
        return lambda: torch.mm(left, weight.T, out=product)

    size = matrix.outputs * matrix.inputs
    moved = _stored_bytes(matrix) + x.nbytes + out.nbytes
    return Work((*x.shape, matrix.outputs), moved, 2 * len(x) * size, torch_baseline)


def _expert_linear(x: Tensor, experts: Experts, routes: Routes, out: Tensor) -> Work:
    choices, used = int(routes.bounds[-1]), int(routes.bounds.diff().count_nonzero())
    size = experts.outputs * x.shape[1]
    moved = used * _stored_bytes(experts.matrix) // experts.count
    moved += min(choices, len(x)) * x[0].nbytes + choices * out[0].nbytes

    def torch_baseline() -> Call:
        left = _like(x, used, -(-choices // used), x.shape[1])
        weights = _like(x, used, experts.outputs, x.shape[1]).mT
        product = x.new_empty(*left.shape[:2], experts.outputs)
        return lambda: torch.bmm(left, weights, out=product)

    shape = (choices, x.shape[1], experts.outputs)
    return Work(shape, moved, 2 * choices * size, torch_baseline if used else None)


def _mix_experts(
    outputs: Tensor, routes: Routes, shared: Tensor | None, gates: Tensor | None, out: Tensor
) -> Work:
    rows = int(routes.bounds[-1]) + len(out) * (1 if shared is None else 2)
    return Work(tuple(out.shape), rows * out[0].nbytes)


def _attention(qkv: Tensor, batch: Batch, cache: KVCache, out: Tensor) -> Work:
    spans, heads = len(batch.slots.unique()), out.shape[1] // cache.value_dim
    length, seen = len(qkv) // spans, batch.positions + 1
    seen = seen.clamp(max=cache.window) if cache.window else seen
    context = max(int(seen.max()), length)

    def torch_baseline() -> Call:
        queries = _like(qkv, spans, heads, length, cache.head_dim)
        keys, values = _like(qkv, 2, spans, cache.kv_heads, context, cache.head_dim)
        return lambda: scaled_dot_product_attention(
            queries, keys, values, is_causal=length > 1, enable_gqa=True
        )

    stored = spans * context * cache.kv_heads * cache.head_dim * cache.keys.element_size()
    stored *= 1 if cache.latent_dim else 2
    flops = 2 * int(seen.sum()) * heads * (cache.head_dim + cache.value_dim)
    comparable = not (cache.latent_dim or 0 < cache.window < length)  # PyTorch's has neither
    shape = (len(qkv), heads, cache.head_dim, *([cache.window] if cache.window else []))
    return Work(shape, stored + 2 * out.nbytes, flops, torch_baseline if comparable else None)


def _delta_rule(
    qkv: Tensor, rates: Tensor, decays: Tensor, batch: Batch, states: States, out: Tensor
) -> Work:
    memory = states.memories[0]
    moved = qkv.nbytes + out.nbytes + 2 * len(batch.slots.unique()) * memory.nbytes
    # Each entry is multiplied by the decay, and takes part in three multiply-adds.
    return Work((len(qkv), *memory.shape), moved, 7 * len(qkv) * memory.numel())


def _like(x: Tensor, *shape: int) -> Tensor:
    """Random values like `x`. With zeros, a GPU would draw less power and run faster."""
    return x.new_empty(shape).uniform_(-1, 1)


_SPECIAL: dict[str, Callable[..., Work]] = {
    "embed": _copy,
    "gather_rows": _copy,
    "cache_latent": _copy,
    "add_rows": _copy,
    "rope_and_cache": _rope_and_cache,
    "linear": _linear,
    "gated_linear": _linear,
    "expert_linear": _expert_linear,
    "gated_expert_linear": _expert_linear,
    "mix_experts": _mix_experts,
    "attention": _attention,
    "delta_rule": _delta_rule,
}
