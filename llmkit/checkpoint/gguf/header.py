"""Reads the header of one GGUF file: its metadata, and where each tensor lies."""

import itertools
import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import msgspec
import numpy as np
from gguf import GGUFValueType

from llmkit.checkpoint.files import damaged, read_bytes, unreadable
from llmkit.checkpoint.gguf.names import TYPE_REMEDY
from llmkit.errors import ModelError

_LONGEST_HEADER = 2**25  # bytes. The largest vocabularies take half of this.
_SCALAR_BYTES = {
    kind: np.dtype(scalar).itemsize for kind, scalar in gguf.GGUFReader.gguf_scalar_to_np.items()
}
_LENGTH = struct.Struct("<Q")


class GgufTensor(msgspec.Struct, frozen=True, gc=False):
    """Where a tensor is stored."""

    type: str  # such as "Q4_K"
    shape: tuple[int, ...]  # in PyTorch's order
    part: int  # the index of its file
    offset: int
    size: int  # in bytes


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def read_header(path: Path, part: int) -> Header:
    """Parse a header that `header_bytes` has accepted. A large vocabulary takes several seconds."""
    try:
        reader = gguf.GGUFReader(path)
        metadata = {name: _value_of(field) for name, field in reader.fields.items()}
    except OSError as error:
        raise unreadable(path, error) from None
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        raise damaged(path, " ".join(str(error).split())[:200]) from None
    tensors = {
        each.name: GgufTensor(
            each.tensor_type.name,
            tuple(reversed(each.shape.tolist())),
            part,
            each.data_offset,
            each.n_bytes,
        )
        for each in sorted(reader.tensors, key=lambda each: each.data_offset)
    }
    for (name, first), (_, second) in itertools.pairwise(tensors.items()):
        if not 0 <= second.offset - first.offset - first.size < reader.alignment:
            raise damaged(path, f"the tensor {name!r} does not end where the next begins")
    return Header(metadata, tensors)


def _value_of(field: gguf.ReaderField) -> Any:
    if field.types == [GGUFValueType.FLOAT32]:
        return float(str(np.float32(field.contents())))  # 1e-05, and not 9.99999974e-06
    return field.contents()


def header_bytes(path: Path) -> bytes:
    """Return the header, once every length in it is known to lie within the file.

    `GGUFReader` trusts those lengths, and never returns if one of them is damaged.
    """
    start = read_bytes(path, _LONGEST_HEADER)
    if start[:4] != b"GGUF":
        raise ModelError(f"{path} is not a GGUF file: download or copy it again.")
    size, cursor = path.stat().st_size, _Cursor(start)
    try:
        _, version, tensors, keys = cursor.read("<4sIQQ")
        if version not in (2, 3):
            what = "big-endian GGUF" if version % 2**16 == 0 else f"GGUF version {version}"
            raise ModelError(f"llmkit does not support {what}, which {path} is: convert it again.")
        for _ in range(keys):
            cursor.skip_values(GGUFValueType.STRING, 1)
            cursor.skip_values(cursor.read("<I")[0], 1)
        data_bytes = max((_tensor_end(path, cursor) for _ in range(tensors)), default=0)
    except (struct.error, OverflowError):
        limit = "its end" if size <= _LONGEST_HEADER else f"the limit of {_LONGEST_HEADER:,} bytes"
        raise damaged(path, f"{size:,} bytes; its header goes past {limit}") from None
    except ValueError as error:
        raise damaged(path, str(error)) from None
    if cursor.at + data_bytes > size:
        raise damaged(path, f"{size:,} bytes, and its header describes {cursor.at + data_bytes:,}")
    return start[: cursor.at]


class _Cursor:
    """Steps over the values of a header. Past its end, it raises `struct.error`."""

    def __init__(self, data: bytes) -> None:
        self._data, self.at = data, 0

    def read(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(layout, self._data, self.at)
        self.at += struct.calcsize(layout)
        return values

    def skip_values(self, kind: int, count: int, in_array: bool = False) -> None:
        if kind == GGUFValueType.STRING:
            for _ in range(count):
                self.at += _LENGTH.size + _LENGTH.unpack_from(self._data, self.at)[0]
        elif kind == GGUFValueType.ARRAY and not in_array:
            item_kind, length = self.read("<IQ")
            self.skip_values(item_kind, length, in_array=True)
        elif kind in _SCALAR_BYTES:
            self.at += count * _SCALAR_BYTES[GGUFValueType(kind)]
        else:
            raise ValueError(f"its header has a value of the type {kind}")
        self.read("")


def _tensor_end(path: Path, cursor: _Cursor) -> int:
    """Step over a tensor's entry, and return where it ends among the data."""
    cursor.skip_values(GGUFValueType.STRING, 1)
    (dimensions,) = cursor.read("<I")
    if not 1 <= dimensions <= 4:
        raise ValueError(f"a tensor has {dimensions} dimensions")
    *shape, kind, offset = cursor.read(f"<{dimensions}QIQ")
    if kind not in gguf.GGML_QUANT_SIZES:
        raise ModelError(f"{path} has a tensor of the unknown type {kind}: {TYPE_REMEDY}.")
    if not all(shape):
        raise ValueError("a tensor is empty")
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    return int(offset + math.prod(shape) * size // weights)
