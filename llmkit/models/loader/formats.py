"""Reads quantized layers as each format stores them."""

import functools
import re
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from llmkit.checkpoint.quantization import is_quantized
from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.spec import QuantSpec
from llmkit.errors import ModelError
from llmkit.kernels.codes import Codes, Coding, quantize, split_nibbles
from llmkit.models.loader.source import RandomTensorSource, TensorSource

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs lies in its word
_SYMMETRIC_ZERO = 8  # the middle of the 4-bit codes


class OutputRows(NamedTuple):
    """A range of a linear layer's outputs, which are rows of its weight."""

    layer: str
    axis: Axis
    expert: Axis | None = None  # which expert, if the layer's tensor stacks all of them

    @property
    def weight(self) -> str:
        return self.layer if self.expert else f"{self.layer}.weight"

    def read(self, source: TensorSource, inputs: Axis, suffix: str = "") -> Tensor:
        if self.expert:
            return source.read(self.weight + suffix, self.expert, self.axis, inputs)[0]
        return source.read(self.weight + suffix, self.axis, inputs)


def read_floats(source: TensorSource, rows: OutputRows, inputs: Axis) -> Tensor:
    """Read the rows of an unquantized weight."""
    weight = rows.read(source, inputs)
    if weight.dtype == torch.float8_e4m3fn:
        raise ModelError(
            f"The weight {rows.weight!r} is FP8, and lacks either its scales or a "
            "quantization_config in config.json. Download the model again."
        )
    return weight


class WeightFormat(ABC):
    """Reads one quantization format. It unpacks on `device` if that is a GPU, which is faster."""

    def __init__(self, source: TensorSource, spec: QuantSpec, device: torch.device) -> None:
        self._source, self._spec = source, spec
        self._device = device if device.type == "cuda" else torch.device("cpu")

    @abstractmethod
    def holds(self, rows: OutputRows) -> bool:
        """Whether the layer of `rows` is quantized in this format."""

    @abstractmethod
    def read(self, rows: OutputRows, inputs: Axis) -> Codes: ...

    def coding(self, inputs: Axis) -> Coding:
        """The code type and the grouping of this rank's part of `inputs`."""
        size = self._spec.group or inputs.size
        return Coding(self._spec.code_type, size, inputs.kept.start % size)

    def _groups(self, inputs: Axis) -> Axis:
        return _covering(inputs, self._spec.group or inputs.size)

    def _words(self, name: str, across: Axis, along: Axis, *, packed_first: bool = False) -> Tensor:
        """Read the int32 words that hold the kept 4-bit codes of `along`, as `[across, words]`."""
        axes = (_covering(along, 8), across) if packed_first else (across, _covering(along, 8))
        words = self._source.read(name, *axes).to(self._device)
        return words.T if packed_first else words


class QuantizedAtLoad(WeightFormat):
    """Quantizes while loading: for --quantization int8, and for dummy weights in any scheme."""

    def holds(self, rows: OutputRows) -> bool:
        return is_quantized(self._spec, rows.layer)

    def read(self, rows: OutputRows, inputs: Axis) -> Codes:
        # Whole groups are read, so that the weights do not depend on the number of ranks.
        coding = self.coding(inputs)
        end = min(self._groups(inputs).kept.stop * coding.group, inputs.size)
        whole = Axis(inputs.size, range(inputs.kept.start - coding.lead, end))
        weight = read_floats(self._source, rows, whole).to(self._device)
        codes = quantize(weight, coding.type, coding.group)
        return codes._replace(values=_kept(codes.values, inputs, coding.group))


class _Int4(WeightFormat):
    def _scales(self, name: str, *axes: Axis) -> Tensor:
        stored = self._source.read(name, *axes)
        scales = stored.to(self._device, torch.float16)
        if stored.dtype != torch.float16 and scales.isinf().any():
            raise ModelError(
                f"llmkit keeps the scales of 4-bit codes in float16, and {name!r} has one that is "
                "too large for it: choose another model."
            )
        return scales

    def _symmetric(self, values: Tensor, scales: Tensor, zeros_name: str) -> Codes:
        """Use the zero point 8, as vLLM does. Tools disagree on which value to store."""
        self._source.skip_name(zeros_name)
        return Codes(values, scales, torch.full_like(scales, _SYMMETRIC_ZERO, dtype=torch.uint8))


class Awq(_Int4):
    """AutoAWQ's GEMM layout: each int32 word packs eight outputs, the even ones first."""

    def holds(self, rows: OutputRows) -> bool:
        return f"{rows.layer}.qweight" in self._source

    def read(self, rows: OutputRows, inputs: Axis) -> Codes:
        def outputs_of(name: str, across: Axis) -> Tensor:
            nibbles = _nibbles(self._words(f"{rows.layer}.{name}", across, rows.axis))
            return _kept(nibbles.unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1), rows.axis).T

        groups = self._groups(inputs)
        scales = self._scales(f"{rows.layer}.scales", groups, rows.axis).T
        return Codes(outputs_of("qweight", inputs), scales, outputs_of("qzeros", groups))


class Gptq(_Int4):
    """GPTQ: each int32 word packs the codes of eight inputs, or the zeros of eight outputs."""

    def holds(self, rows: OutputRows) -> bool:
        return f"{rows.layer}.qweight" in self._source

    def read(self, rows: OutputRows, inputs: Axis) -> Codes:
        self._check_order(f"{rows.layer}.g_idx", inputs)
        groups = self._groups(inputs)
        words = self._words(f"{rows.layer}.qweight", rows.axis, inputs, packed_first=True)
        values = _kept(_nibbles(words), inputs)
        scales = self._scales(f"{rows.layer}.scales", groups, rows.axis).T
        if self._is_symmetric(rows):
            return self._symmetric(values, scales, f"{rows.layer}.qzeros")
        zeros = self._words(f"{rows.layer}.qzeros", groups, rows.axis)
        if self._spec.scheme == "gptq":
            # Version 1 stores each zero point minus 1. GPTQModel subtracts from whole words, so
            # a zero of 0 borrows from its neighbour.
            zeros = zeros + 0x11111111
        return Codes(values, scales, _kept(_nibbles(zeros), rows.axis).T)

    def _is_symmetric(self, rows: OutputRows) -> bool:
        module = self._source.stored_name(f"{rows.layer}.qweight").removesuffix(".qweight")
        matching = (sym for pattern, sym in self._rules if pattern.match(module))
        return next(matching, self._spec.symmetric)

    @functools.cached_property
    def _rules(self) -> list[tuple[re.Pattern[str], bool]]:
        return [(re.compile(pattern), sym) for pattern, sym in self._spec.symmetric_rules]

    def _check_order(self, name: str, inputs: Axis) -> None:
        if name in self._source:
            in_order = torch.arange(inputs.size) // self.coding(inputs).group
            if (self._source.read(name, Axis.whole(inputs.size)) != in_order).any():
                raise ModelError(
                    f"llmkit does not support groups out of order (desc_act), which {name!r} has: "
                    "choose a model with desc_act false."
                )


class PackQuantized(_Int4):
    """compressed-tensors: signed codes plus 8, eight inputs to a word."""

    def holds(self, rows: OutputRows) -> bool:
        return f"{rows.weight}_packed" in self._source

    def read(self, rows: OutputRows, inputs: Axis) -> Codes:
        name, groups = rows.weight, self._groups(inputs)
        if f"{name}_shape" in self._source:  # config.json implies it
            self._source.read(f"{name}_shape", Axis.whole(2))
        values = _kept(_nibbles(self._words(f"{name}_packed", rows.axis, inputs)), inputs)
        scales = self._scales(f"{name}_scale", rows.axis, groups)
        if self._spec.symmetric:
            return self._symmetric(values, scales, f"{name}_zero_point")
        zeros = self._words(f"{name}_zero_point", groups, rows.axis, packed_first=True)
        return Codes(values, scales, _kept(_nibbles(zeros), rows.axis).T)


class BlockFp8(WeightFormat):
    """Block-scaled FP8 E4M3. Despite its name, `weight_scale_inv` multiplies a block's codes."""

    def holds(self, rows: OutputRows) -> bool:
        return f"{rows.weight}_scale_inv" in self._source

    def read(self, rows: OutputRows, inputs: Axis) -> Codes:
        stored, height = rows.read(self._source, inputs), self._spec.block_rows
        if stored.dtype != torch.float8_e4m3fn:
            raise ModelError(
                f"The weight {rows.weight!r} has FP8 scales, and is {stored.dtype}. "
                "Download the model again."
            )
        values = stored.view(torch.uint8).to(self._device)
        if (values & 127).max() == 127:  # the kernels would read it as 480
            raise ModelError(f"The weight {rows.weight!r} holds a NaN. Download the model again.")
        blocks = rows._replace(axis=_covering(rows.axis, height))
        scales = blocks.read(self._source, self._groups(inputs), "_scale_inv").float()
        each_row = _kept(scales.T.repeat_interleave(height, dim=1), rows.axis, height).T
        return Codes(values, each_row.to(self._device))


def open_format(source: TensorSource, spec: QuantSpec, device: torch.device) -> WeightFormat:
    """Choose the reader for a checkpoint's quantization scheme."""
    stored: dict[str, type[WeightFormat]] = {
        "awq": Awq,
        "gptq": Gptq,
        "gptq_v2": Gptq,
        "compressed-tensors": PackQuantized,
        "fp8": BlockFp8,
    }
    if spec.scheme == "int8" or isinstance(source, RandomTensorSource):
        return QuantizedAtLoad(source, spec, device)
    return stored[spec.scheme](source, spec, device)


def _covering(axis: Axis, size: int) -> Axis:
    """Split the axis into groups of `size`, and keep the groups that overlap its kept part."""
    return Axis(-(-axis.size // size), range(axis.kept.start // size, -(-axis.kept.stop // size)))


def _kept(covered: Tensor, axis: Axis, size: int = 8) -> Tensor:
    """Trim the columns of the groups that `_covering` chose to the axis's kept part."""
    return covered[:, axis.kept.start % size :][:, : len(axis.kept)]


def _nibbles(words: Tensor) -> Tensor:
    """Unpack each word into its eight 4-bit codes, starting from the lowest bits."""
    return split_nibbles(words.flatten().contiguous().view(torch.uint8)).view(len(words), -1)
