"""What the readers of all quantization formats share, and quantization while loading."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from llmkit.checkpoint.quantization import is_quantized
from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.spec import QuantSpec
from llmkit.errors import ModelError
from llmkit.kernels.codes import Codes, Coding, quantize
from llmkit.models.loader.source import TensorSource


class OutputRows(NamedTuple):
    """A range of a linear layer's outputs, which are rows of its weight."""

    layer: str
    axis: Axis
    expert: Axis | None = None  # which expert, if the layer's tensor stacks all of them
    transposed: bool = False  # whether stacked floats are [experts, inputs, outputs]

    @property
    def weight(self) -> str:
        return self.layer if self.expert else f"{self.layer}.weight"

    def read(self, source: TensorSource, inputs: Axis, suffix: str = "") -> Tensor:
        if self.expert and self.transposed and suffix in ("", "_scale_inv"):
            stored = source.read(self.weight + suffix, self.expert, inputs, self.axis)
            return stored[0].T.contiguous()
        if self.expert:
            return source.read(self.weight + suffix, self.expert, self.axis, inputs)[0]
        return source.read(self.weight + suffix, self.axis, inputs)

    def read_bias(self, source: TensorSource) -> Tensor:
        if self.expert:
            return source.read(f"{self.layer}_bias", self.expert, self.axis)[0]
        return source.read(f"{self.layer}.bias", self.axis)


def read_floats(source: TensorSource, rows: OutputRows, inputs: Axis) -> Tensor:
    """Read the rows of an unquantized weight."""
    weight = rows.read(source, inputs)
    if weight.element_size() == 1:
        kind = "FP8" if weight.is_floating_point() else "integer codes"
        raise ModelError(
            f"The weight {rows.weight!r} is {kind}, and lacks either its scales or a "
            "quantization_config in config.json. Download the model again."
        )
    return weight


class WeightFormat(ABC):
    """Reads one quantization format. It unpacks on `device` if that is a GPU, which is faster."""

    piece_size = 2**24  # the most weights read at once, which bounds the extra memory of loading

    def __init__(self, source: TensorSource, spec: QuantSpec, device: torch.device) -> None:
        self._source, self._spec = source, spec
        self._device = device if device.type == "cuda" else torch.device("cpu")

    @abstractmethod
    def holds(self, rows: OutputRows) -> bool:
        """Whether the layer of `rows` is quantized in this format."""

    @abstractmethod
    def read(self, rows: OutputRows, inputs: Axis) -> Codes: ...

    def input_order(self, rows: OutputRows, inputs: Axis) -> Tensor | None:
        """Each column's input, with -1 for padding. None if `read` keeps the inputs in order."""
        return None

    def decode(self, rows: OutputRows, inputs: Axis) -> Tensor:
        """Read the weights as floats, with their inputs in order."""
        weight = self.read(rows, inputs).decode(self.coding(rows, inputs))
        order = self.input_order(rows, inputs)
        return weight if order is None else weight[:, order.argsort()[-len(inputs.kept) :]]

    def coding(self, rows: OutputRows, inputs: Axis) -> Coding:
        """The code type and the grouping of this rank's part of `inputs`."""
        size = self._spec.group or inputs.size
        return Coding(self._spec.code_type, size, inputs.kept.start % size)

    def _groups(self, inputs: Axis) -> Axis:
        return covering(inputs, self._spec.group or inputs.size)


class QuantizedAtLoad(WeightFormat):
    """Quantizes while loading: for --quantization, and for dummy weights in any scheme."""

    def holds(self, rows: OutputRows) -> bool:
        return is_quantized(self._spec, rows.layer)

    def read(self, rows: OutputRows, inputs: Axis) -> Codes:
        # Whole groups are read, so that the weights do not depend on the number of ranks.
        coding = self.coding(rows, inputs)
        end = min(self._groups(inputs).kept.stop * coding.group, inputs.size)
        whole = Axis(inputs.size, range(inputs.kept.start - coding.lead, end))
        weight = read_floats(self._source, rows, whole).to(self._device)
        codes = quantize(weight, coding.type, coding.group)
        return codes._replace(values=kept(codes.values, inputs, coding.group))


def covering(axis: Axis, size: int) -> Axis:
    """Split the axis into groups of `size`, and keep the groups that overlap its kept part."""
    return Axis(-(-axis.size // size), range(axis.kept.start // size, -(-axis.kept.stop // size)))


def kept(covered: Tensor, axis: Axis, size: int) -> Tensor:
    """Trim the columns of the groups that `covering` chose to the axis's kept part."""
    return covered[:, axis.kept.start % size :][:, : len(axis.kept)]
