"""The formats that pack integer codes into int32 words: AWQ, GPTQ and compressed-tensors."""

import functools
import re

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.spec import QuantSpec
from llmkit.errors import ModelError
from llmkit.kernels.codes import Codes, Coding, split_bits
from llmkit.models.loader.activation_order import SortedInputs, run_length, sort_by_group
from llmkit.models.loader.formats import OutputRows, WeightFormat, covering, kept
from llmkit.models.loader.source import TensorSource

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs lies in its word
_SYMMETRIC_ZERO = 8  # the middle of the 4-bit codes


class _PackedIntegers(WeightFormat):
    def __init__(self, source: TensorSource, spec: QuantSpec, device: torch.device) -> None:
        super().__init__(source, spec, device)
        # Each order is needed several times, and a matrix has one for each of its experts.
        self._sorted = functools.lru_cache(2048)(self._sort)

    def coding(self, rows: OutputRows, inputs: Axis) -> Coding:
        coding = super().coding(rows, inputs)
        if coding.type == "int8" and not self._is_symmetric(rows):
            coding = coding._replace(type="int8_zeros")
        if self._spec.reordered:
            return coding._replace(group=run_length(coding.group, inputs), lead=0)
        return coding

    def input_order(self, rows: OutputRows, inputs: Axis) -> Tensor | None:
        if not self._spec.reordered:
            return None
        return self._sorted(self._group_indices(rows), inputs).inputs

    def _is_symmetric(self, rows: OutputRows) -> bool:
        return self._spec.symmetric

    def _group_indices(self, rows: OutputRows) -> str:
        """The name of the tensor with each input's group."""
        return f"{rows.layer}.g_idx"

    def _groups(self, inputs: Axis) -> Axis:
        groups = super()._groups(inputs)
        return Axis.whole(groups.size) if self._spec.reordered else groups

    def _sort(self, name: str, inputs: Axis) -> SortedInputs:
        return sort_by_group(
            name, self._source.read(name, Axis.whole(inputs.size)), self._spec.group, inputs
        )

    def _finish(
        self, rows: OutputRows, inputs: Axis, values: Tensor, scales: Tensor, zeros: Tensor | None
    ) -> Codes:
        """Bring unsigned codes into the kernels' form. Without `zeros`, the middle code is zero."""
        if self._spec.code_type == "int8":
            codes = Codes(
                values ^ 128, scales, None if zeros is None else (zeros ^ 128).view(torch.int8)
            )
        else:
            middle = torch.full_like(scales, _SYMMETRIC_ZERO, dtype=torch.uint8)
            codes = Codes(values, scales, middle if zeros is None else zeros)
        if self._spec.reordered:
            return self._sorted(self._group_indices(rows), inputs).apply(codes)
        if (name := self._group_indices(rows)) in self._source:
            in_order = torch.arange(inputs.size) // (self._spec.group or inputs.size)
            if (self._source.read(name, Axis.whole(inputs.size)) != in_order).any():
                raise ModelError(
                    f"The groups of {name!r} are out of order, and the quantization_config does "
                    "not say so: set its desc_act, or download the model again."
                )
        return codes

    def _codes(self, name: str, across: Axis, along: Axis, *, packed_first: bool = False) -> Tensor:
        """Read the kept codes of `along`, as `[across, codes]`."""
        words = self._words(name, across, along, packed_first=packed_first)
        return kept(self._unpack(words), along, self._per_word)

    def _words(self, name: str, across: Axis, along: Axis, *, packed_first: bool = False) -> Tensor:
        """Read the words that hold the kept codes of `along`, as `[across, words]`."""
        packed = covering(along, self._per_word)
        words = self._source.read(name, *((packed, across) if packed_first else (across, packed)))
        if words.dtype != torch.int32:
            raise ModelError(f"The weight {name!r} must be int32, and is {words.dtype}.")
        return (words.T if packed_first else words).to(self._device)

    @property
    def _per_word(self) -> int:
        return 8 if self._spec.code_type == "int4" else 4

    def _unpack(self, words: Tensor) -> Tensor:
        """Unpack each word into its codes, starting from the lowest bits."""
        octets = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
        return split_bits(octets) if self._spec.code_type == "int4" else octets

    def _scales(self, name: str, *axes: Axis) -> Tensor:
        stored = self._source.read(name, *axes)
        if self._spec.code_type == "int8":
            return stored.to(self._device, torch.float32)
        scales = stored.to(self._device, torch.float16)
        if stored.dtype != torch.float16 and scales.isinf().any():
            raise ModelError(
                f"llmkit keeps the scales of 4-bit codes in float16, and {name!r} has one that is "
                "too large for it: choose another model."
            )
        return scales


class Awq(_PackedIntegers):
    """AutoAWQ's GEMM layout: each int32 word packs eight outputs, the even ones first."""

    def holds(self, rows: OutputRows) -> bool:
        return f"{rows.layer}.qweight" in self._source

    def read(self, rows: OutputRows, inputs: Axis) -> Codes:
        def outputs_of(name: str, across: Axis) -> Tensor:
            nibbles = self._unpack(self._words(f"{rows.layer}.{name}", across, rows.axis))
            return kept(nibbles.unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1), rows.axis, 8).T

        groups = self._groups(inputs)
        scales = self._scales(f"{rows.layer}.scales", groups, rows.axis).T
        return Codes(outputs_of("qweight", inputs), scales, outputs_of("qzeros", groups))


class Gptq(_PackedIntegers):
    """GPTQ: each int32 word packs the codes of consecutive inputs, or the zeros of outputs."""

    def holds(self, rows: OutputRows) -> bool:
        return f"{rows.layer}.qweight" in self._source

    def read(self, rows: OutputRows, inputs: Axis) -> Codes:
        groups = self._groups(inputs)
        values = self._codes(f"{rows.layer}.qweight", rows.axis, inputs, packed_first=True)
        scales = self._scales(f"{rows.layer}.scales", groups, rows.axis).T
        if self._is_symmetric(rows):
            self._source.skip_name(f"{rows.layer}.qzeros")  # as in vLLM. Tools disagree on them.
            return self._finish(rows, inputs, values, scales, None)
        zeros = self._words(f"{rows.layer}.qzeros", groups, rows.axis)
        if self._spec.scheme == "gptq":
            # Version 1 stores each zero point minus 1. GPTQModel subtracts from whole words, so
            # a zero of 0 borrows from its neighbour.
            zeros = zeros + (0x11111111 if self._per_word == 8 else 0x01010101)
        zeros = kept(self._unpack(zeros), rows.axis, self._per_word).T
        return self._finish(rows, inputs, values, scales, zeros)

    def _is_symmetric(self, rows: OutputRows) -> bool:
        module = self._source.stored_name(f"{rows.layer}.qweight").removesuffix(".qweight")
        matching = (sym for pattern, sym in self._rules if pattern.match(module))
        return next(matching, self._spec.symmetric)

    @functools.cached_property
    def _rules(self) -> list[tuple[re.Pattern[str], bool]]:
        return [(re.compile(pattern), sym) for pattern, sym in self._spec.symmetric_rules]


class PackQuantized(_PackedIntegers):
    """compressed-tensors: signed codes plus the middle one, consecutive inputs in a word."""

    def holds(self, rows: OutputRows) -> bool:
        return f"{rows.weight}_packed" in self._source

    def read(self, rows: OutputRows, inputs: Axis) -> Codes:
        name, groups = rows.weight, self._groups(inputs)
        if f"{name}_shape" in self._source:  # config.json implies it
            self._source.read(f"{name}_shape", Axis.whole(2))
        values = self._codes(f"{name}_packed", rows.axis, inputs)
        scales = self._scales(f"{name}_scale", rows.axis, groups)
        if self._spec.symmetric:
            self._source.skip_name(f"{name}_zero_point")
            return self._finish(rows, inputs, values, scales, None)
        zeros = self._codes(f"{name}_zero_point", groups, rows.axis, packed_first=True)
        return self._finish(rows, inputs, values, scales, zeros.T)

    def _group_indices(self, rows: OutputRows) -> str:
        return f"{rows.weight}_g_idx"
