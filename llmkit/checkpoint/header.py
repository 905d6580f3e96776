"""Reads the header of a safetensors file, which says where each tensor lies.

The safetensors library does not expose offsets. It either maps the whole file, whose pages then
stay resident, or reads a whole tensor for every slice of it.
"""

import os
from pathlib import Path

import msgspec

from llmkit.checkpoint.files import damaged, unreadable

_LENGTH_BYTES = 8  # the file starts with the length of its JSON header
_LONGEST_HEADER = 100_000_000  # the format's own limit


class StoredTensor(msgspec.Struct, gc=False):
    """One tensor's entry in the header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]  # from the end of the header


def read_header(path: Path) -> tuple[int, dict[str, StoredTensor]]:
    """Return the offset at which the file's data starts, and its tensors by name."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            text = file.read(length) if length <= _LONGEST_HEADER else b""
        entries = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        decode = msgspec.json.Decoder(StoredTensor).decode
        tensors = {name: decode(entry) for name, entry in entries.items()}
    except OSError as error:
        raise unreadable(path, error) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise damaged(path, f"{size:,} bytes; its header cannot be read: {error}") from None
    start = _LENGTH_BYTES + length
    end = start + max((tensor.data_offsets[1] for tensor in tensors.values()), default=0)
    if end != size:
        raise damaged(path, f"{size:,} bytes, and its header describes {end:,}")
    return start, tensors
