"""Reads the tensors of a GGUF model, under the names and in the order that transformers has."""

import logging
import math
from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from llmkit.checkpoint.files import damaged
from llmkit.checkpoint.gguf.config import used_tensors
from llmkit.checkpoint.gguf.model import open_gguf
from llmkit.checkpoint.gguf.names import QUANTIZED_BITS
from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.spec import Checkpoint, QuantSpec
from llmkit.kernels.codes import Codes, Coding
from llmkit.kernels.interface import Kernels
from llmkit.models.loader import gguf_layout
from llmkit.models.loader.formats import OutputRows, QuantizedAtLoad, WeightFormat, covering
from llmkit.models.loader.gguf_blocks import block_size, coding_of, stored_bytes, unpack_blocks
from llmkit.models.loader.source import DTYPES, TensorEntry, TensorSource, WeightFile

log = logging.getLogger(__name__)

_BLOCK = 32  # the fewest inputs that the kernels give a scale of their own
# Latent attention keeps these as floats, so converting them to int8 first would only lose bits.
_ALWAYS_FLOATS = (".kv_b_proj.weight", ".k_b_proj.weight", ".v_b_proj.weight")


class GgufTensorSource(TensorSource):
    """`read` gives floats, also for a quantized tensor. `read_codes` keeps it quantized."""

    config_name = "metadata"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self._spec, model = checkpoint.spec, open_gguf(checkpoint.location)
        files = [WeightFile(path) for path in model.parts]
        for name, stored in used_tensors(checkpoint.location, model.summary).items():
            for view in gguf_layout.views_of(name, stored.shape, self._spec):
                offset = stored.offset + view.first * stored.size // math.prod(stored.shape)
                entry = TensorEntry(files[stored.part], name, stored.type, view.shape, offset)
                self._add(view.name, entry)

    def quantized_types(self) -> set[str]:
        return {entry.dtype for entry in self._entries.values()} & QUANTIZED_BITS.keys()

    def coding(self, name: str) -> Coding | None:
        """The coding of whole rows, or None if the tensor cannot stay quantized."""
        if name not in self or (kind := self._entries[name].dtype) not in QUANTIZED_BITS:
            return None
        if name.endswith(_ALWAYS_FLOATS):
            return None
        coding, delta = coding_of(kind), self._spec.delta
        if not delta or gguf_layout.stored_columns(name, self._spec) is None:
            return coding
        if delta.value_dim % _BLOCK:
            return None
        # Each head takes a copy of its super-group's factors with it.
        super_group = coding.super_group and math.gcd(coding.super_group, delta.value_dim)
        return coding._replace(super_group=super_group)

    def read_codes(self, name: str, outputs: Axis, inputs: Axis) -> Codes:
        """The tables begin with the group, or super-group, that has the first kept input."""
        entry, coding = self._entry(name, (outputs, inputs)), self.coding(name)
        assert coding
        first = inputs.kept.start - inputs.kept.start % (coding.super_group or coding.group)
        order, stored = gguf_layout.stored_columns(name, self._spec), coding_of(entry.dtype)
        if order is None:
            codes = self._unpack(name, entry, outputs, covering(inputs, block_size(entry.dtype)))
            order, values = torch.arange(inputs.kept.stop - first), codes.values
            values = values[:, inputs.kept.start - first : len(order)]
        else:
            codes = self._unpack(name, entry, outputs, Axis.whole(1))
            order, values = order[first : inputs.kept.stop], codes.values[:, order[inputs.part]]
        groups = order[:: coding.group] // coding.group
        supers = order[:: coding.super_group] // stored.super_group if coding.super_group else [0]
        tables = zip(codes[2:], (groups, supers, groups, supers), strict=True)
        others = (None if table is None else table[:, index] for table, index in tables)
        return Codes(values, codes.scales[:, groups], *others)

    def _read_part(self, name: str, entry: TensorEntry, axes: Sequence[Axis]) -> Tensor:
        if entry.dtype in DTYPES:
            rows = self._rows(name, entry, axes[0]).contiguous().view(DTYPES[entry.dtype])
        elif len(axes) == 2:
            rows = self._unpack(name, entry, axes[0], Axis.whole(1)).decode(coding_of(entry.dtype))
        else:
            raise damaged(entry.file.path, f"{entry.name!r} is {entry.dtype}, and is not a matrix")
        if (order := gguf_layout.stored_columns(name, self._spec)) is not None:
            rows = rows[:, order]
        part = rows.view(-1, *entry.shape[1:])[:, *(axis.part for axis in axes[1:])]
        return gguf_layout.original_values(name, part, self._spec)

    def _unpack(self, name: str, entry: TensorEntry, outputs: Axis, blocks: Axis) -> Codes:
        """`blocks` divides a row into equal parts, of which only the kept ones are unpacked."""
        rows = self._rows(name, entry, outputs).unflatten(1, (blocks.size, -1))
        codes = unpack_blocks(rows[:, blocks.part], entry.dtype)
        if not all(table is None or table.isfinite().all() for table in codes[1:]):
            raise damaged(entry.file.path, f"a scale of {entry.name!r} is not a finite number")
        return codes

    def _rows(self, name: str, entry: TensorEntry, kept: Axis) -> Tensor:
        """The bytes of the kept rows."""
        size = stored_bytes(entry.dtype, math.prod(entry.shape))
        rows = entry.file.map(entry.offset, size).view(kept.size, -1)
        order = gguf_layout.stored_rows(name, kept.size, self._spec)
        return rows[kept.part if order is None else order[kept.part]]


class _PackedGguf(WeightFormat):
    """Keeps each tensor in its own type."""

    piece_size = 2**20  # unpacking is about three times as fast while it stays in the CPU's cache
    _source: GgufTensorSource

    def holds(self, rows: OutputRows) -> bool:
        return self._source.coding(rows.weight) is not None

    def coding(self, rows: OutputRows, inputs: Axis) -> Coding:
        coding = self._source.coding(rows.weight)
        assert coding
        return coding._replace(lead=inputs.kept.start % (coding.super_group or coding.group))

    def read(self, rows: OutputRows, inputs: Axis) -> Codes:
        return self._source.read_codes(rows.weight, rows.axis, inputs)


class _GgufAsInt8(QuantizedAtLoad):
    """Converts the quantized tensors to int8, for a back end that lacks GGUF's types.

    MXFP4 stays as it is, since every back end has FP4.
    """

    _source: GgufTensorSource

    def holds(self, rows: OutputRows) -> bool:
        return self._source.coding(rows.weight) is not None

    def coding(self, rows: OutputRows, inputs: Axis) -> Coding:
        coding = super().coding(rows, inputs)
        return coding._replace(type="fp4") if self._is_fp4(rows) else coding

    def read(self, rows: OutputRows, inputs: Axis) -> Codes:
        if not self._is_fp4(rows):
            return super().read(rows, inputs)
        codes = self._source.read_codes(rows.weight, rows.axis, inputs)
        return codes._replace(values=codes.values.to(self._device))

    def _is_fp4(self, rows: OutputRows) -> bool:
        return self._source.coding(rows.weight) == coding_of("MXFP4")


def open_gguf_format(source: TensorSource, spec: QuantSpec, kernels: Kernels) -> WeightFormat:
    if kernels.packs_gguf:
        return _PackedGguf(source, spec, kernels.device)
    assert isinstance(source, GgufTensorSource)
    if converted := sorted(source.quantized_types() - {"MXFP4"}):
        log.warning(
            "The %s kernels lack GGUF's %s, so those weights are converted to int8 and take 9 bits "
            "each. Without that, the model's weights would average %.1f bits.",
            kernels.name,
            ", ".join(converted),
            spec.average_bits,
        )
    return _GgufAsInt8(source, replace(spec, codes="int8"), kernels.device)
