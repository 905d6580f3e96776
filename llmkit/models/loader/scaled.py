"""The formats that store codes beside a `weight_scale`: FP8, int8, NVFP4 and MXFP4."""

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.errors import ModelError
from llmkit.kernels.codes import Codes, split_bits
from llmkit.models.loader.formats import OutputRows, WeightFormat, covering, kept

_REMEDY = "Download the model again."


class ScaledBytes(WeightFormat):
    """FP8 E4M3 or int8 codes, with a scale for each tensor, output or block.

    Despite its name, a `weight_scale_inv` multiplies the codes, as a `weight_scale` does.
    """

    def holds(self, rows: OutputRows) -> bool:
        return bool(self._scale_suffix(rows))

    def read(self, rows: OutputRows, inputs: Axis) -> Codes:
        is_fp8, stored = self._spec.code_type == "fp8", rows.read(self._source, inputs)
        _check_dtype(rows.weight, stored, torch.float8_e4m3fn if is_fp8 else torch.int8)
        values = stored.view(torch.uint8).to(self._device)
        if is_fp8 and (values & 127).max() == 127:  # the kernels would read it as 480
            raise ModelError(f"The weight {rows.weight!r} holds a NaN. {_REMEDY}")
        self._source.skip_name(f"{rows.weight}_zero_point")  # older checkpoints store zeros
        scales = self._of_blocks(rows, inputs) if self._spec.group else self._of_outputs(rows)
        if not scales.is_floating_point():  # the exponents of MXFP8
            raise ModelError(
                f"llmkit does not support the {scales.dtype} scales of {rows.weight!r}."
            )
        return Codes(values, scales.float().to(self._device))

    def _scale_suffix(self, rows: OutputRows) -> str:
        return next((s for s in ("_scale_inv", "_scale") if rows.weight + s in self._source), "")

    def _of_blocks(self, rows: OutputRows, inputs: Axis) -> Tensor:
        height = self._spec.block_rows
        blocks = rows._replace(axis=covering(rows.axis, height))
        scales = blocks.read(self._source, self._groups(inputs), self._scale_suffix(rows))
        each_row = torch.arange(rows.axis.kept.start, rows.axis.kept.stop) // height
        wide = scales.float() if scales.is_floating_point() else scales
        return wide[each_row - blocks.axis.kept.start]

    def _of_outputs(self, rows: OutputRows) -> Tensor:
        name = rows.weight + self._scale_suffix(rows)
        stored, experts = self._source.read_whole(name), rows.expert or Axis.whole(1)
        if stored.numel() not in (experts.size, experts.size * rows.axis.size):
            raise ModelError(
                f"The scales {name!r} have the shape {list(stored.shape)}, and config.json implies "
                f"one for the tensor or for each of its {rows.axis.size} outputs. {_REMEDY}"
            )
        own = stored.reshape(experts.size, -1, 1)[experts.kept.start]
        return own.expand(rows.axis.size, 1)[rows.axis.part]


class Fp4(WeightFormat):
    """E2M1 codes, two to a byte.

    NVFP4 has FP8 scales, and one global scale for each tensor. MXFP4's scales are powers of two.
    """

    def holds(self, rows: OutputRows) -> bool:
        return f"{rows.weight}_scale" in self._source

    def read(self, rows: OutputRows, inputs: Axis) -> Codes:
        is_modelopt, name = self._spec.scheme == "modelopt", rows.weight
        octets = rows.read(self._source, covering(inputs, 2), "" if is_modelopt else "_packed")
        _check_dtype(name, octets, torch.uint8)
        values = kept(split_bits(octets.to(self._device)), inputs, 2)
        scales, factor = rows.read(self._source, self._groups(inputs), "_scale"), 1.0
        if self._spec.group == 32:
            _check_dtype(f"{name}_scale", scales, torch.uint8, torch.float8_e8m0fnu)
            scales = scales.view(torch.float8_e8m0fnu)
        else:
            _check_dtype(f"{name}_scale", scales, torch.float8_e4m3fn)
            if is_modelopt:
                factor = self._source.read_scale(f"{name}_scale_2")
            else:
                factor = 1 / self._source.read_scale(f"{name}_global_scale")
        factors = torch.full((len(values), 1), factor, device=self._device)
        return Codes(values, scales.bfloat16().to(self._device), None, factors)


class Mxfp4Experts(WeightFormat):
    """gpt-oss's stacks of experts. Each block has 32 E2M1 codes in 16 bytes, and an exponent."""

    def holds(self, rows: OutputRows) -> bool:
        return f"{rows.weight}_blocks" in self._source

    def read(self, rows: OutputRows, inputs: Axis) -> Codes:
        assert rows.expert, "only stacks have these names"
        groups, octets = self._groups(inputs), Axis.whole(16)
        blocks = self._source.read(f"{rows.weight}_blocks", rows.expert, rows.axis, groups, octets)
        values = kept(split_bits(blocks[0].flatten(1).to(self._device)), inputs, 32)
        scales = rows.read(self._source, groups, "_scales").view(torch.float8_e8m0fnu).bfloat16()
        factors = torch.ones((len(values), 1), device=self._device)
        return Codes(values, scales.to(self._device), None, factors)


def _check_dtype(name: str, stored: Tensor, *wanted: torch.dtype) -> None:
    if stored.dtype not in wanted:
        raise ModelError(
            f"The weight {name!r} is {stored.dtype}, and its quantization implies {wanted[0]}. "
            + _REMEDY
        )
