"""Linear layers whose outputs are those of several of a checkpoint's layers, side by side.

Layers that are stored alike share one matrix. Others get a matmul each, such as the `v_proj` of a
GGUF file that gives it more bits than `q_proj`.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.sublayers import Gating, SparseMoE
from llmkit.kernels.operands import Routes
from llmkit.models.context import ForwardContext
from llmkit.models.loader.catalog import WeightLoader
from llmkit.models.loader.formats import OutputRows
from llmkit.models.lora import LoraSite


class Linear:
    """`x @ W.T + bias`, into a buffer of the workspace."""

    def __init__(
        self, weights: WeightLoader, parts: Sequence[OutputRows], inputs: Axis, bias: bool = False
    ) -> None:
        runs = _stackable_runs(weights, [parts], inputs)
        self.matrices = [weights.matrix(parts[run], inputs, bias=bias) for run in runs]
        self._widths = [matrix.outputs for matrix in self.matrices]
        self.outputs, self.site = sum(self._widths), LoraSite(parts, inputs)

    def __call__(
        self, ctx: ForwardContext, x: Tensor, buffer: str, dtype: torch.dtype | None = None
    ) -> Tensor:
        out = ctx.buffer(buffer, self.outputs, dtype)
        for matrix, columns in zip(self.matrices, _split(out, self._widths), strict=True):
            ctx.kernels.linear(x, matrix, columns)
        if ctx.lora:
            ctx.lora.add(self.site, x, out)
        return out

    def gated(self, ctx: ForwardContext, x: Tensor, activation: Gating) -> Tensor:
        """activation(first half of the outputs) * second half."""
        out = ctx.buffer("gated", self.outputs // 2)
        is_adapted = ctx.lora and ctx.lora.adapts(self.site)
        if activation == "gelu_tanh":
            _gelu_mul(ctx, self(ctx, x, "gate_up"), out)
        elif ctx.kernels.fuses_gating and len(self.matrices) == 1 and not is_adapted:
            ctx.kernels.gated_linear(x, self.matrices[0], out)
        else:
            ctx.kernels.silu_mul(self(ctx, x, "gate_up"), out)
        return out


class ExpertLinear:
    """Like `Linear`, with a row of output for each choice of an expert."""

    def __init__(
        self,
        weights: WeightLoader,
        name: str,
        each: Sequence[Sequence[OutputRows]],
        inputs: Axis,
        bias: bool,
    ) -> None:
        runs = _stackable_runs(weights, each, inputs)
        self.stacks = [
            weights.experts(name, [parts[run] for parts in each], inputs, bias=bias) for run in runs
        ]
        self.biases = weights.expert_biases(each) if bias else None
        self._widths = [stack.outputs for stack in self.stacks]

    def __call__(self, ctx: ForwardContext, x: Tensor, routes: Routes, buffer: str) -> Tensor:
        out = _for_each_choice(ctx, routes, buffer, sum(self._widths))
        for stack, columns in zip(self.stacks, _split(out, self._widths), strict=True):
            ctx.kernels.expert_linear(x, stack, routes, columns)
        if self.biases is not None:
            ctx.kernels.add_rows(self.biases, routes.experts.view(-1), out)
        return out

    def gated(self, ctx: ForwardContext, x: Tensor, routes: Routes, kind: SparseMoE) -> Tensor:
        out = _for_each_choice(ctx, routes, "expert gated", sum(self._widths) // 2)
        if kind.activation == "gelu_tanh":
            _gelu_mul(ctx, self(ctx, x, routes, "expert gate_up"), out)
        elif clamp := kind.moe.clamp:
            ctx.kernels.clamped_swiglu(self(ctx, x, routes, "expert gate_up"), *clamp, out)
        elif ctx.kernels.fuses_gating and len(self.stacks) == 1 and self.biases is None:
            ctx.kernels.gated_expert_linear(x, self.stacks[0], routes, out)
        else:
            ctx.kernels.silu_mul(self(ctx, x, routes, "expert gate_up"), out)
        return out


def lora_sites_in(module: object) -> Iterator[LoraSite]:
    """The site of each `Linear` in a module, and in its submodules, which are callable too."""
    for member in vars(module).values():
        if isinstance(member, Linear):
            yield member.site
        elif callable(member):
            yield from lora_sites_in(member)


def _stackable_runs(
    weights: WeightLoader, each: Sequence[Sequence[OutputRows]], inputs: Axis
) -> list[slice]:
    """Divide the parts into runs that can share a matrix in all experts."""
    starts, count = [0], len(each[0])
    for index in range(1, count):
        if not weights.can_stack([(parts[index - 1], parts[index]) for parts in each], inputs):
            starts.append(index)
    return list(map(slice, starts, [*starts[1:], count]))


def _gelu_mul(ctx: ForwardContext, gate_up: Tensor, out: Tensor) -> None:
    gate, up = gate_up.chunk(2, dim=1)
    ctx.kernels.gelu_mul(gate, up, out)


def _split(out: Tensor, widths: list[int]) -> Sequence[Tensor]:
    return out.split_with_sizes(widths, dim=1) if len(widths) > 1 else (out,)


def _for_each_choice(ctx: ForwardContext, routes: Routes, name: str, width: int) -> Tensor:
    return ctx.buffer(name, routes.experts.shape[1] * width).view(-1, width)
