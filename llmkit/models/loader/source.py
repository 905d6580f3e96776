"""Reads parts of a checkpoint's tensors by name, or generates them if it has no files."""

import itertools
import math
import mmap
import re
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from llmkit.checkpoint.family import rename_tensor
from llmkit.checkpoint.files import unreadable
from llmkit.checkpoint.header import read_header
from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.spec import Checkpoint
from llmkit.errors import ModelError

# A buffer of older checkpoints, and attention's scales, which only an FP8 cache reads.
_UNUSED = (
    r"rotary(_emb)?\.inv_freq$"
    r"|attn\.([qkv]_proj\.)?((q|k|v|kv|prob)_(scale|zero_point)|output_scale|[kv]_cache\.scale)$"
)
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}


class WeightFile:
    """A file of weights, which must not change while the model loads."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._version = self._current_version()
        except OSError as error:
            raise unreadable(path, error) from None

    def map(self, offset: int, size: int) -> Tensor:
        """Map some bytes. Their pages leave the process's memory when the tensor is dropped."""
        lead = offset % mmap.ALLOCATIONGRANULARITY
        try:
            with self.path.open("rb", buffering=0) as file:
                if self._current_version() != self._version:
                    raise ModelError(f"{self.path} changed while it was loaded. Start again.")
                pages = mmap.mmap(
                    file.fileno(), lead + size, access=mmap.ACCESS_COPY, offset=offset - lead
                )
        except OSError as error:
            raise unreadable(self.path, error) from None
        return torch.frombuffer(pages, dtype=torch.uint8, offset=lead)

    def _current_version(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns


class TensorEntry(msgspec.Struct, gc=False):
    """Where a tensor is stored. A model may have 100,000 of these, so the struct is kept small."""

    file: WeightFile
    name: str  # as stored
    dtype: str
    shape: tuple[int, ...]
    offset: int
    is_read: bool = False


class TensorSource(ABC):
    """Reads slices of a checkpoint's tensors, and tracks which tensors have been read.

    Callers use Llama's tensor names. Each file's header is parsed once, so the cost of a read does
    not depend on the other tensors.
    """

    config_name = "config.json"  # what describes the model, for messages

    def __init__(self) -> None:
        self._entries: dict[str, TensorEntry] = {}
        self._copies: dict[str, list[TensorEntry]] = {}  # for names that are stored more than once
        self._skipped_patterns, self._skipped_names = [_UNUSED], set[str]()

    def _add(self, name: str, entry: TensorEntry) -> None:
        if self._entries.setdefault(name, entry) is not entry:
            self._copies.setdefault(name, []).append(entry)

    @abstractmethod
    def _read_part(self, name: str, entry: TensorEntry, axes: Sequence[Axis]) -> Tensor: ...

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shape(self, name: str) -> list[int]:
        return list(self._entries[name].shape)

    def has_suffix(self, suffix: str) -> bool:
        return any(name.endswith(suffix) for name in self._entries)

    def stored_name(self, name: str) -> str:
        return self._entries[name].name

    def read(self, name: str, *axes: Axis) -> Tensor:
        """Read the kept part of a tensor. Raises ModelError unless its shape matches `axes`."""
        entry = self._entry(name, axes)
        tensor = self._read_part(name, entry, axes)
        for copy in self._copies.get(name, ()):
            self._check_shape(copy, axes)
            if not torch.equal(self._read_part(name, copy, axes).double(), tensor.double()):
                raise ModelError(
                    f"The weight {entry.name!r} is in both {entry.file.path} and "
                    f"{copy.file.path}, with different values. Save the model again."
                )
        return tensor

    def _entry(self, name: str, axes: Sequence[Axis]) -> TensorEntry:
        """Find a tensor that is about to be read."""
        if name not in self._entries:
            raise ModelError(f"The checkpoint lacks the weight {name!r}. {self._remedy}")
        entry = self._entries[name]
        self._check_shape(entry, axes)
        entry.is_read = True
        return entry

    def _check_shape(self, entry: TensorEntry, axes: Sequence[Axis]) -> None:
        if list(entry.shape) != (expected := [axis.size for axis in axes]):
            raise ModelError(
                f"The weight {entry.name!r} has the shape {list(entry.shape)}, "
                f"and {self.config_name} implies {expected}. {self._remedy}"
            )

    @property
    def _remedy(self) -> str:
        return f"Check that the weights and {self.config_name} belong to the same model."

    def read_whole(self, name: str) -> Tensor:
        """Read a tensor of any shape."""
        shape = self._entries[name].shape if name in self._entries else ()
        return self.read(name, *map(Axis.whole, shape))

    def read_scale(self, name: str) -> float:
        stored = self.read_whole(name).double().flatten()
        if len(stored) != 1 or not 0 < stored[0] < math.inf:
            found = f"{len(stored)} numbers" if len(stored) != 1 else float(stored[0])
            raise ModelError(f"The scale {name!r} must be one positive number, and is {found}.")
        return float(stored[0])

    def skip(self, pattern: str) -> None:
        """Let the tensors that match stay unread. Each pattern is tried on all unread names."""
        self._skipped_patterns.append(pattern)

    def skip_name(self, name: str) -> None:
        """Let one tensor, or all tensors of one module, stay unread. It takes constant time."""
        self._skipped_names.add(name)

    def finish(self) -> None:
        """Raise ModelError if any tensor was neither read nor skipped."""
        unread = (name for name, entry in self._entries.items() if not entry.is_read)
        unused = [name for name in unread if not self._is_skipped_by_name(name)]
        for pattern in self._skipped_patterns:
            unused = list(itertools.filterfalse(re.compile(pattern).search, unused))
        if unused:
            raise ModelError(
                f"The checkpoint has {len(unused)} weights that its {self.config_name} has no use "
                f"for, such as {self.stored_name(min(unused))!r}. {self._remedy}"
            )

    def _is_skipped_by_name(self, name: str) -> bool:
        while name and name not in self._skipped_names:
            name = name.rpartition(".")[0]
        return bool(name)


class SafetensorsSource(TensorSource):
    """Reads safetensors files. `renames` turns their tensors' names into Llama's."""

    def __init__(self, checkpoint: Checkpoint, renames: Mapping[str, str]) -> None:
        super().__init__()
        by_file = {}
        if pooling := checkpoint.spec.pooling:
            by_file = {layer.file: {"^linear": layer.name} for layer in pooling.dense}
        for name in checkpoint.weights:
            self._add_file(WeightFile(Path(checkpoint.folder, name)), by_file.get(name, renames))

    def _add_file(self, file: WeightFile, renames: Mapping[str, str]) -> None:
        start, tensors = read_header(file.path)
        shapes: dict[tuple[int, ...], tuple[int, ...]] = {}  # shared, since there are few
        while tensors:  # emptied as it is read, so that both tables are never full at once
            name, tensor = tensors.popitem()
            shape, offset = shapes.setdefault(tensor.shape, tensor.shape), tensor.data_offsets[0]
            entry = TensorEntry(file, name, sys.intern(tensor.dtype), shape, start + offset)
            self._add(rename_tensor(name, renames), entry)

    def _read_part(self, name: str, entry: TensorEntry, axes: Sequence[Axis]) -> Tensor:
        if entry.dtype not in DTYPES:
            raise ModelError(
                f"llmkit does not support the type {entry.dtype}, which {entry.name!r} has in "
                f"{entry.file.path}: choose another model."
            )
        dtype = DTYPES[entry.dtype]
        raw = entry.file.map(entry.offset, math.prod(entry.shape) * dtype.itemsize)
        part = raw.view(*entry.shape, dtype.itemsize)[tuple(axis.part for axis in axes)]
        if entry.offset % dtype.itemsize:  # the format does not promise alignment, as PyTorch needs
            part = part.clone()
        return part.view(dtype).squeeze(-1)


class RandomTensorSource(SafetensorsSource):
    """Generates seeded dummy weights, for --load-format dummy."""

    def __init__(self, checkpoint: Checkpoint, seed: int, device: torch.device) -> None:
        super().__init__(checkpoint, {})
        self._seed, self._dtype = seed, getattr(torch, checkpoint.spec.dtype)
        self._device = device if device.type == "cuda" else torch.device("cpu")

    def read(self, name: str, *axes: Axis) -> Tensor:
        shape: Sequence[int] = [len(axis.kept) for axis in axes]
        if len(axes) == 1:
            return torch.full(shape, float(name.endswith("weight")), device=self._device)
        identity = f"{self._seed} {name} {[axis.kept for axis in axes]}"
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(identity.encode()))
        bound = axes[-1].size ** -0.5
        weight = torch.empty(shape, dtype=self._dtype, device=self._device)
        return weight.uniform_(-bound, bound, generator=generator)
