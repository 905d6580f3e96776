"""Kernels that work on one row at a time."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    x = x.float()
    out.copy_(x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * weight)


def add_rms_norm(residual: Tensor, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    residual += x
    rms_norm(residual, weight, eps, out)


def silu_mul(gate_up: Tensor, out: Tensor) -> None:
    gate, up = gate_up.float().chunk(2, dim=-1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def gelu_mul(gate: Tensor, up: Tensor, out: Tensor) -> None:
    out.copy_(torch.nn.functional.gelu(gate.float(), approximate="tanh") * up)


def add(x: Tensor, y: Tensor | None, out: Tensor) -> None:
    out.copy_(x if y is None else x + y)


def clamped_swiglu(gate_up: Tensor, alpha: float, limit: float, out: Tensor) -> None:
    gate, up = gate_up.float().clamp(max=limit).chunk(2, dim=-1)
    out.copy_(gate * torch.sigmoid(alpha * gate) * (up.clamp(min=-limit) + 1))


def scale(x: Tensor, factor: float, cap: float | None = None) -> None:
    scaled = x.float() * factor
    x.copy_(cap * torch.tanh(scaled / cap) if cap else scaled)


def gather_rows(x: Tensor, rows: Tensor, out: Tensor) -> None:
    out.copy_(torch.where(rows[:, None] >= 0, x[rows], out))


def scatter_columns(x: Tensor, columns: Tensor, out: Tensor) -> None:
    out[:, columns] = x


def all_finite(x: Tensor, out: Tensor) -> None:
    out.copy_(x.isfinite().all(dim=-1))


def sigmoid_mul(gate: Tensor, x: Tensor) -> None:
    x.copy_(x * gate.float().sigmoid())


def gated_norm(gate: Tensor, weight: Tensor, eps: float, x: Tensor) -> None:
    heads = x.float().view(-1, len(weight))
    rms_norm(heads, weight, eps, heads)
    x.copy_(heads.view_as(x) * torch.nn.functional.silu(gate.float()))
