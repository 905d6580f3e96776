"""Builds the launches of a matmul: the rounding of its input, if any, and then the product."""

from collections.abc import Callable

import torch
from torch import Tensor

from llmkit.kernels.codes import LARGEST_FP8
from llmkit.kernels.operands import Experts, LoraRows, LoraWeights, Matrix, Routes
from llmkit.kernels.triton import linear, lora
from llmkit.kernels.triton.launch import Call, Hardware
from llmkit.kernels.triton.linear import Activations, PartialSums
from llmkit.kernels.triton.tiles import (
    ROW_CLASSES,
    Method,
    Problem,
    class_rows,
    schedule_experts,
    schedule_linear,
)

_FIRST_ARRIVALS = 2**16


class Matmuls:
    """Chooses each matmul's tile, and owns the split-K workspace."""

    def __init__(
        self, hardware: Hardware, device: torch.device, scratch: Callable[[int], Tensor]
    ) -> None:
        self.one_tile = False  # if set, every batch runs as the largest does
        self._hardware, self._scratch = hardware, scratch
        # Old buffers are kept because CUDA graphs hold their addresses.
        self._arrivals = [torch.zeros(_FIRST_ARRIVALS, dtype=torch.int32, device=device)]

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> list[Call]:
        schedule = schedule_linear(self._problem(x, matrix, matrix.outputs), self._rows(x))
        activations, calls = _activations(x, schedule.method)
        return [*calls, linear.linear(activations, matrix, out, schedule, self._partial_sums)]

    def expert_linear(self, x: Tensor, experts: Experts, routes: Routes, out: Tensor) -> list[Call]:
        problem = self._problem(x, experts.matrix, experts.outputs)
        schedule = schedule_experts(problem, self._rows(routes.experts), experts.count)
        activations, calls = _activations(x, schedule.method)
        product = linear.expert_linear(
            activations, experts, routes, out, schedule, self._partial_sums
        )
        return [*calls, product]

    def lora_shrink(self, x: Tensor, weights: LoraWeights, rows: LoraRows, out: Tensor) -> Call:
        tiling = lora.Tiling(self._hardware, self.one_tile)
        return lora.shrink(x, weights, rows, out, tiling, self._partial_sums)

    def lora_expand(self, x: Tensor, weights: LoraWeights, rows: LoraRows, out: Tensor) -> Call:
        return lora.expand(x, weights, rows, out, lora.Tiling(self._hardware, self.one_tile))

    def rounded(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Return `x` with the values that a product with `matrix` uses."""
        if self._problem(x, matrix, matrix.outputs).method != Method.FP8:
            return x
        largest = x.float().abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
        limit = torch.full_like(largest, LARGEST_FP8)
        return (x * (limit / largest)).to(torch.float8_e4m3fn).float() * (largest / limit)

    def _problem(self, x: Tensor, matrix: Matrix, outputs: int) -> Problem:
        coding = matrix.groups.coding if matrix.groups else None
        return Problem(outputs, matrix.inputs, coding, x.dtype, self._hardware)

    def _rows(self, x: Tensor) -> int:
        return class_rows(ROW_CLASSES[-1] if self.one_tile else len(x))

    def _partial_sums(self, tiles: int, floats: int) -> PartialSums:
        if tiles > len(self._arrivals[-1]):
            self._arrivals.append(self._arrivals[-1].new_zeros(tiles))
        return PartialSums(self._scratch(floats), self._arrivals[-1])


def _activations(x: Tensor, method: Method) -> tuple[Activations, list[Call]]:
    if method != Method.FP8:
        return Activations(x), []
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    rounded = Activations(values, x.new_empty(len(x), dtype=torch.float32))
    return rounded, [linear.round_to_fp8(x, rounded)]
