"""Replacements for a transformers model's linear layers and LM head."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import Conv1D

from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import Matrix

LINEAR = (nn.Linear, Conv1D)  # GPT-2's is a linear layer that is stored transposed
_SMALL, _HUGE = 1e-4, 1e20
# Test logits that reveal a model's final scale and soft cap. The first two determine those values,
# and the rest verify them.
PROBES = torch.tensor([_SMALL, _HUGE, -40.0, -3.0, 0.0, 1.0, 15.0, 90.0])


def take_matrix(layer: nn.Linear | Conv1D, kernels: Kernels) -> Matrix:
    """Pack the layer's weight for the kernels, and replace it with a meta tensor to free it."""
    weight = layer.weight.data
    bias = None if layer.bias is None else layer.bias.data
    layer.weight = nn.Parameter(weight.to("meta"), requires_grad=False)
    return kernels.pack(weight.T if isinstance(layer, Conv1D) else weight, bias)


def multiply(kernels: Kernels, matrix: Matrix, x: Tensor) -> Tensor:
    """Run a linear layer on llmkit's kernels.

    PyTorch's 16-bit matmul is many times slower on a CPU, and reports no progress to the watchdog.
    """
    rows = x.reshape(-1, matrix.inputs).to(kernels.activation_dtype).contiguous()
    out = rows.new_empty((len(rows), matrix.outputs))
    if len(rows):
        kernels.linear(rows, matrix, out)
    return out.view(*x.shape[:-1], matrix.outputs).to(x.dtype)


class HeadStub:
    """Replaces the LM head, which the sampler runs: it saves its input, and returns `PROBES`."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.hidden = torch.empty(0)
        self._probes = torch.zeros((1, 1, vocab_size), device=device)
        self._probes[0, 0, : len(PROBES)] = PROBES

    def __call__(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden[0]
        return self._probes.clone()


class LogitTransform(NamedTuple):
    """The transform `cap * tanh(scale * x / cap)` that a model applies to its logits.

    Families use different config keys for the two values, so they are measured with `PROBES`.
    """

    scale: float = 1.0
    cap: float = math.inf

    @classmethod
    def fit(cls, probed: Tensor) -> "LogitTransform":
        small, huge = probed[:2].tolist()
        scale = float(f"{small / _SMALL:.6g}")  # without float32's rounding, so that 1 stays 1
        return cls(scale, huge if huge < _HUGE**0.5 else math.inf)

    def apply(self, logits: Tensor) -> Tensor:
        if self.cap == math.inf:
            return logits.mul_(self.scale)
        return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
