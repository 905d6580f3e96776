"""Loads a model's weights piece by piece, and shards, stacks and packs them for the kernels."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from llmkit.checkpoint import vision_spec
from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.spec import ModelSpec
from llmkit.errors import ModelError
from llmkit.kernels.codes import Coding
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import Experts, Matrix
from llmkit.models.loader.catalog import WeightCatalog
from llmkit.models.loader.formats import OutputRows, WeightFormat, read_floats
from llmkit.models.loader.open_format import open_format
from llmkit.models.loader.source import TensorSource

log = logging.getLogger(__name__)

_NOT_FOR_EMBEDDINGS = ("int4", "int8_zeros", "fp8", "fp4")  # the lookup kernels lack these


class Weights:
    """Builds the kernels' matrices from a source. `on_read` gets each piece's number of weights."""

    def __init__(
        self,
        source: TensorSource,
        spec: ModelSpec,
        kernels: Kernels,
        on_read: Callable[[int], None],
    ) -> None:
        self.source, self.catalog = source, WeightCatalog()
        self._kernels, self._on_read = kernels, on_read
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self._format = spec.quantization and open_format(source, spec.quantization, kernels)

    def floats(self, name: str, *axes: Axis) -> Tensor:
        """Read a small tensor as float32, so that it loses none of its stored precision."""
        self.catalog.floats.append(tensor := self._floats(name, *axes))
        return tensor

    def matrix(self, parts: Sequence[OutputRows], inputs: Axis, *, bias: bool = False) -> Matrix:
        """Load `parts` and stack their rows into one matrix."""
        biases = None
        if bias:
            biases = torch.cat([self._floats(f"{part.layer}.bias", part.axis) for part in parts])
            if inputs.kept.start:  # the ranks' outputs are summed, so only the first adds it
                biases = None
        else:
            self._skip_zero_biases(parts)
        matrix = self._new_matrix(_height(parts), [parts], inputs, biases)
        self._fill(matrix, 0, parts, inputs)
        names = dict.fromkeys(part.layer for part in parts)
        matrix = self._kernels.finish(
            matrix, many_rows=parts[0].layer.startswith(vision_spec.PREFIX)
        )
        matrix = dataclasses.replace(matrix, name=", ".join(names))
        self.catalog.matrices.append(matrix)
        return matrix

    def experts(
        self, name: str, each: Sequence[Sequence[OutputRows]], inputs: Axis, *, bias: bool = False
    ) -> Experts:
        """Load the parts of each expert, and stack all experts into one matrix.

        With `bias`, the caller loads their biases with `expert_biases`.
        """
        outputs = _height(each[0])
        stride = Experts.stride_for(outputs)
        if not bias:
            self._skip_zero_biases([part for parts in each for part in parts])
        matrix = self._new_matrix(len(each) * stride, each, inputs, None)
        for index, parts in enumerate(each):
            self._fill(matrix, index * stride, parts, inputs)
        matrix = dataclasses.replace(self._kernels.finish(matrix), name=name)
        self.catalog.experts.append(experts := Experts(matrix, len(each), outputs))
        return experts

    def expert_biases(self, each: Sequence[Sequence[OutputRows]]) -> Tensor:
        """Read `[experts, outputs]` in float32."""
        rows = [torch.cat([part.read_bias(self.source) for part in parts]) for parts in each]
        self.catalog.floats.append(
            table := torch.stack(rows).to(self._kernels.device, torch.float32)
        )
        return table

    def head_matrices(
        self, heads: Sequence[OutputRows], inputs: Axis, *, transposed: bool
    ) -> Experts:
        """Load each head's rows of a layer as one expert, in floats."""
        outputs, depth = (len(heads[0].axis.kept), len(inputs.kept))[:: -1 if transposed else 1]
        stride = Experts.stride_for(outputs)
        matrix = self._kernels.new_matrix(len(heads) * stride, depth, self._dtype, None)
        for index, head in enumerate(heads):
            weight = self._decoded(head, inputs).to(self._dtype)
            weight = weight.T.contiguous() if transposed else weight
            self._kernels.write_rows(matrix, index * stride, weight)
            self._on_read(weight.numel())
        matrix = dataclasses.replace(self._kernels.finish(matrix), name=heads[0].layer)
        self.catalog.experts.append(experts := Experts(matrix, len(heads), outputs))
        return experts

    def whole_matrix(
        self, name: str, *shape: int, bias: str = "", transposed: bool = False
    ) -> Matrix:
        """Load a small tensor of floats, such as a convolution's, with all its inputs in a row."""
        weight = self.source.read(name, *map(Axis.whole, shape)).flatten(1).to(self._dtype)
        weight = weight.T.contiguous() if transposed else weight
        biases = self._floats(bias, Axis.whole(len(weight))) if bias else None
        self.catalog.matrices.append(
            matrix := dataclasses.replace(self._kernels.pack(weight, biases), name=name)
        )
        self._on_read(weight.numel())
        return matrix

    def difference(self, plus: OutputRows, minus: OutputRows, inputs: Axis) -> Matrix:
        """Load the matrix whose outputs are those of `plus`, minus those of `minus`."""
        first, second = (self._decoded(part, inputs).float() for part in (plus, minus))
        weight = (first - second).to(self._kernels.activation_dtype)
        matrix = dataclasses.replace(self._kernels.pack(weight, None), name=plus.layer)
        self.catalog.matrices.append(matrix)
        return matrix

    def can_stack(self, pairs: Sequence[tuple[OutputRows, OutputRows]], inputs: Axis) -> bool:
        """Whether the two layers of each pair are stored alike, and so can share a matrix."""
        found = all(self._storage(a, inputs) == self._storage(b, inputs) for a, b in pairs)
        self.catalog.found.append(found)
        return found

    def scale(self, names: Sequence[str]) -> float:
        """Read the single number that has the first of these names, or return 1."""
        found = [self.source.read_scale(name) for name in names if name in self.source]
        self.catalog.scales.append(scale := found[0] if found else 1.0)
        return scale

    def has(self, name: str, shape: Sequence[int] = ()) -> bool:
        """Whether the checkpoint has the tensor, and with this shape if one is given."""
        found = name in self.source and (not shape or self.source.shape(name) == list(shape))
        self.catalog.found.append(found)
        return found

    def skip(self, name: str) -> None:
        """Let a module's tensors stay unread, because another rank loads them."""
        self.source.skip_name(name)

    def finish(self, unused_patterns: Iterable[str]) -> None:
        """Raise ModelError if a tensor is unread, and matches none of the patterns."""
        for pattern in unused_patterns:
            self.source.skip(pattern)
        self.source.finish()

    def _floats(self, name: str, *axes: Axis) -> Tensor:
        return self.source.read(name, *axes).to(self._kernels.device, torch.float32, copy=True)

    def _storage(self, part: OutputRows, inputs: Axis) -> tuple[Coding, bytes] | None:
        """The coding of a quantized layer, and the order of its inputs."""
        if not (self._format and self._format.holds(part)):
            return None
        order = self._format.input_order(part, inputs)
        return self._format.coding(part, inputs), b"" if order is None else order.numpy().tobytes()

    def _new_matrix(
        self, outputs: int, each: Sequence[Sequence[OutputRows]], inputs: Axis, bias: Tensor | None
    ) -> Matrix:
        """Allocate one matrix for the parts of each expert."""
        coding = self._shared_coding([part for parts in each for part in parts], inputs)
        if not (coding and self._format):
            return self._kernels.new_matrix(outputs, len(inputs.kept), self._dtype, bias)
        orders = [self._format.input_order(parts[0], inputs) for parts in each]
        if not (known := [order for order in orders if order is not None]):
            return self._kernels.new_quantized(outputs, len(inputs.kept), coding, bias)
        matrix = self._kernels.new_quantized(outputs, len(known[0]), coding, bias)
        stacked = torch.stack(known).to(self._kernels.device, torch.int32)
        return dataclasses.replace(matrix, input_order=stacked)

    def _shared_coding(self, parts: Sequence[OutputRows], inputs: Axis) -> Coding | None:
        """The coding of all parts, or None if their matrix must hold floats."""
        form, first = self._format, parts[0]
        if not form:
            return None
        coding, *others = {
            form.coding(each, inputs) if form.holds(each) else None for each in parts
        }
        if others:
            log.warning(
                "%s and the other experts differ in type, so all are dequantized.", first.layer
            )
        if others or not coding:
            return None
        if "embed_tokens" in first.layer and (
            coding.type in _NOT_FOR_EMBEDDINGS or form.input_order(first, inputs) is not None
        ):
            return None
        return coding._replace(rounds_inputs=self._dtype != torch.float32)

    def _skip_zero_biases(self, parts: Sequence[OutputRows]) -> None:
        """Accept the all-zero bias that AutoGPTQ saves for a layer that has none."""
        for part in parts:
            name = f"{part.layer}.bias"
            is_extra = self._format and name in self.source and self._format.holds(part)
            if is_extra and self.source.read(name, part.axis).any():
                raise ModelError(
                    f"The checkpoint has the bias {name!r}, which its config.json has no use for. "
                    "Check that the weights and config.json belong to the same model."
                )

    def _fill(self, matrix: Matrix, row: int, parts: Sequence[OutputRows], inputs: Axis) -> None:
        size = (self._format or WeightFormat).piece_size
        for piece in _pieces(parts, max(size // inputs.size, 1)):
            self._write(matrix, row, piece, inputs)
            self._on_read(len(piece.axis.kept) * len(inputs.kept))
            row += len(piece.axis.kept)

    def _write(self, matrix: Matrix, row: int, piece: OutputRows, inputs: Axis) -> None:
        if matrix.groups and self._format and self._format.holds(piece):
            self._kernels.write_codes(matrix, row, self._format.read(piece, inputs))
        else:
            self._kernels.write_rows(matrix, row, self._decoded(piece, inputs).to(self._dtype))

    def _decoded(self, piece: OutputRows, inputs: Axis) -> Tensor:
        if self._format and self._format.holds(piece):
            return self._format.decode(piece, inputs)
        return read_floats(self.source, piece, inputs)


def _height(parts: Sequence[OutputRows]) -> int:
    return sum(len(part.axis.kept) for part in parts)


def _pieces(parts: Sequence[OutputRows], most_rows: int) -> Iterator[OutputRows]:
    for part in parts:
        size, kept = part.axis
        for start in range(0, len(kept), most_rows):
            yield part._replace(axis=Axis(size, kept[start : start + most_rows]))
