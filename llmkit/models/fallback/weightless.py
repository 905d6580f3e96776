"""Runs a model whose weights are on the meta device, as if they were all zero."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from llmkit.models.fallback.builder import UnsupportedModel


class ZeroWeights(TorchFunctionMode):
    """Makes an operation on a meta tensor and a real one give real zeros of the right shape.

    A model's code may branch on its positions, its mask or its router's choices, and a meta tensor
    has no values to branch on. So inputs and activations are real, and weights take no memory.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lookups: list[list[int]] = []  # the rows that each embedding was asked for

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "conv1d":
            raise UnsupportedModel("it has convolutional layers")
        if name == "embedding":
            self.lookups.append(_zeros_if_meta(args[0]).flatten().tolist())
        tensors: list[Tensor] = []
        _map_tensors(tensors.append, (args, kwargs))
        if not any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)

        def call_with(change: Callable[[Tensor], Tensor]) -> Any:
            return func(*_map_tensors(change, args), **_map_tensors(change, kwargs))

        # A part of a weight, such as one expert's, is still a weight.
        is_slice = name == "__getitem__" and args[0].is_meta
        try:
            if is_slice or all(tensor.is_meta for tensor in tensors):
                return func(*args, **kwargs)
            return _map_tensors(_zeros_if_meta, call_with(lambda tensor: tensor.to("meta")))
        except RuntimeError:  # it needs values, as `.item()` and a copy to the CPU do
            return call_with(_zeros_if_meta)


def _zeros_if_meta(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor


def _map_tensors(change: Callable[[Tensor], object], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(change, item) for item in value)
    if isinstance(value, dict):
        return {key: _map_tensors(change, item) for key, item in value.items()}
    return value
