"""Reads and converts floating-point tensors with NumPy, which has no bfloat16."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llmkit.checkpoint.files import damaged, unreadable
from llmkit.checkpoint.header import read_header
from llmkit.checkpoint.spec import DType
from llmkit.errors import ModelError

_STORED_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_LARGEST = {"bfloat16": 3.38e38, "float16": 65504.0, "float32": 3.4e38}


class TensorFile:
    """A safetensors file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._start, self.tensors = read_header(path)

    def read(self, name: str, rows: range | None = None) -> NDArray[np.float32]:
        """Read a matrix, or some of its rows, as float32."""
        tensor = self.tensors[name]
        if tensor.dtype not in _STORED_TYPES:
            raise ModelError(
                f"{name!r} in {self.path} has the type {tensor.dtype}, and must be one of "
                f"{', '.join(_STORED_TYPES)}."
            )
        dtype, (first, end) = np.dtype(_STORED_TYPES[tensor.dtype]), tensor.data_offsets
        if first < 0 or end - first != math.prod(tensor.shape) * dtype.itemsize:
            raise damaged(self.path, f"the size of {name!r} does not match its shape")
        rows, width = rows or range(tensor.shape[0]), tensor.shape[1]
        offset = self._start + first + rows.start * width * dtype.itemsize
        try:
            stored = np.fromfile(self.path, dtype, len(rows) * width, offset=offset)
        except OSError as error:
            raise unreadable(self.path, error) from None
        if len(stored) != len(rows) * width:
            raise damaged(self.path, "it has changed while it was read")
        if tensor.dtype == "BF16":
            stored = (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32, copy=False).reshape(-1, width)


def fits(values: NDArray[np.float32], dtype: DType) -> bool:
    """Whether all values are finite in `dtype`."""
    return bool(np.abs(values).max() <= _LARGEST[dtype])


def to_bytes(values: NDArray[np.float32], dtype: DType) -> bytes:
    """Round finite values to the nearest in `dtype`, as PyTorch does, and list them row by row."""
    if dtype != "bfloat16":
        return values.astype(dtype).tobytes()
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).tobytes()
