"""Builds a model again from weights that are already packed, without opening its checkpoint."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import msgspec
from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.kernels.operands import Experts, Matrix
from llmkit.models.loader.formats import OutputRows


class WeightCatalog(msgspec.Struct):
    """All that a model's layers got from their loader, in the order in which they asked."""

    floats: list[Tensor] = []
    matrices: list[Matrix] = []
    experts: list[Experts] = []
    found: list[bool] = []
    scales: list[float] = []


class WeightLoader(Protocol):
    """Gives a model's layers their weights. `Weights` documents the methods."""

    catalog: WeightCatalog

    def floats(self, name: str, *axes: Axis) -> Tensor: ...

    def matrix(
        self, parts: Sequence[OutputRows], inputs: Axis, *, bias: bool = False
    ) -> Matrix: ...

    def experts(
        self, name: str, each: Sequence[Sequence[OutputRows]], inputs: Axis, *, bias: bool = False
    ) -> Experts: ...

    def expert_biases(self, each: Sequence[Sequence[OutputRows]]) -> Tensor: ...

    def head_matrices(
        self, heads: Sequence[OutputRows], inputs: Axis, *, transposed: bool
    ) -> Experts: ...

    def whole_matrix(
        self, name: str, *shape: int, bias: str = "", transposed: bool = False
    ) -> Matrix: ...

    def difference(self, plus: OutputRows, minus: OutputRows, inputs: Axis) -> Matrix: ...

    def can_stack(self, pairs: Sequence[tuple[OutputRows, OutputRows]], inputs: Axis) -> bool: ...

    def scale(self, names: Sequence[str]) -> float: ...

    def has(self, name: str, shape: Sequence[int] = ()) -> bool: ...

    def skip(self, name: str) -> None: ...

    def finish(self, unused_patterns: Iterable[str]) -> None: ...


class CatalogLoader:
    """Repeats the answers of an earlier load. The same model asks in the same order."""

    def __init__(self, catalog: WeightCatalog) -> None:
        self.catalog = catalog
        self._floats, self._matrices = iter(catalog.floats), iter(catalog.matrices)
        self._experts, self._found = iter(catalog.experts), iter(catalog.found)
        self._scales = iter(catalog.scales)

    def floats(self, name: str, *axes: Axis) -> Tensor:
        return next(self._floats)

    def matrix(self, parts: Sequence[OutputRows], inputs: Axis, *, bias: bool = False) -> Matrix:
        return next(self._matrices)

    def experts(
        self, name: str, each: Sequence[Sequence[OutputRows]], inputs: Axis, *, bias: bool = False
    ) -> Experts:
        return next(self._experts)

    def expert_biases(self, each: Sequence[Sequence[OutputRows]]) -> Tensor:
        return next(self._floats)

    def head_matrices(
        self, heads: Sequence[OutputRows], inputs: Axis, *, transposed: bool
    ) -> Experts:
        return next(self._experts)

    def whole_matrix(
        self, name: str, *shape: int, bias: str = "", transposed: bool = False
    ) -> Matrix:
        return next(self._matrices)

    def difference(self, plus: OutputRows, minus: OutputRows, inputs: Axis) -> Matrix:
        return next(self._matrices)

    def can_stack(self, pairs: Sequence[tuple[OutputRows, OutputRows]], inputs: Axis) -> bool:
        return next(self._found)

    def scale(self, names: Sequence[str]) -> float:
        return next(self._scales)

    def has(self, name: str, shape: Sequence[int] = ()) -> bool:
        return next(self._found)

    def skip(self, name: str) -> None:
        pass

    def finish(self, unused_patterns: Iterable[str]) -> None:
        pass
