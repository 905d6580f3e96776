"""Builds the launches of a matmul: the rounding of its input, if any, and then the product."""

from collections.abc import Callable

import torch
from torch import Tensor

from llmkit.kernels.codes import LARGEST_FP8
from llmkit.kernels.operands import Experts, Matrix, Routes
from llmkit.kernels.triton import linear
from llmkit.kernels.triton.launch import Call, Hardware
from llmkit.kernels.triton.linear import Activations, PartialSums
from llmkit.kernels.triton.tiles import (
    ROW_CLASSES,
    Method,
    choose_method,
    schedule_experts,
    schedule_linear,
)

_PARTIAL_FLOATS = 2**18  # for each multiprocessor: eight parts of the largest tile


class Matmuls:
    """Chooses each matmul's tile, and owns the split-K workspace."""

    def __init__(
        self, hardware: Hardware, device: torch.device, scratch: Callable[[int], Tensor]
    ) -> None:
        self.one_tile = False  # if set, every batch runs as the largest does
        self._hardware, self._scratch = hardware, scratch
        self._arrivals = torch.zeros(hardware.multiprocessors, dtype=torch.int32, device=device)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> list[Call]:
        schedule = schedule_linear(self._rows(x), matrix, x.dtype, self._hardware)
        activations, calls = _activations(x, schedule.method)
        partial = PartialSums(self._scratch(_PARTIAL_FLOATS * len(self._arrivals)), self._arrivals)
        return [*calls, linear.linear(activations, matrix, out, schedule, partial)]

    def expert_linear(self, x: Tensor, experts: Experts, routes: Routes, out: Tensor) -> list[Call]:
        rows = self._rows(routes.experts)
        schedule = schedule_experts(rows, experts.matrix, x.dtype, self._hardware)
        activations, calls = _activations(x, schedule.method)
        return [*calls, linear.expert_linear(activations, experts, routes, out, schedule)]

    def rounded(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Return `x` with the values that a product with `matrix` uses."""
        if choose_method(matrix, x.dtype, self._hardware) != Method.FP8:
            return x
        largest = x.float().abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
        limit = torch.full_like(largest, LARGEST_FP8)
        return (x * (limit / largest)).to(torch.float8_e4m3fn).float() * (largest / limit)

    def _rows(self, x: Tensor) -> int:
        return ROW_CLASSES[-1] if self.one_tile else len(x)


def _activations(x: Tensor, method: Method) -> tuple[Activations, list[Call]]:
    if method != Method.FP8:
        return Activations(x), []
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    rounded = Activations(values, x.new_empty(len(x), dtype=torch.float32))
    return rounded, [linear.round_to_fp8(x, rounded)]
