"""Reads a model's small files, and says what is wrong with one that cannot be read."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from llmkit.errors import ModelError

T = TypeVar("T")

_LFS_POINTER = b"version https://git-lfs"


def read_bytes(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit)
    except FileNotFoundError:
        raise ModelError(f"{path} is missing: download or copy the model again.") from None
    except OSError as error:
        raise unreadable(path, error) from None
    if data.startswith(_LFS_POINTER):
        raise ModelError(
            f"{path} is a git-lfs pointer, not the file itself: run `git lfs pull` in its folder."
        )
    return data


def read_json(path: Path, shape: type[T]) -> T:
    try:
        # Unlike msgspec, `json` accepts byte order marks, and the NaN that Python writes.
        document = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{path} is not valid JSON ({error}): correct it, or download it again."
        ) from None
    return convert(path, document, shape)


def convert(path: Path, document: object, shape: type[T]) -> T:
    """Validate a parsed document as `shape`. An error names `path`, the file that it came from."""
    try:
        return msgspec.convert(document, shape, strict=False)
    except msgspec.ValidationError as error:
        raise bad_value(path, str(error)) from None


def bad_value(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} cannot be used ({reason}): correct it, or download it again.")


def unreadable(path: Path, error: OSError) -> ModelError:
    reason = error.strerror or error
    return ModelError(f"{path} cannot be read ({reason}): check the path and its permissions.")


def damaged(path: Path, reason: str) -> ModelError:
    # Deleting only the link in a hub snapshot would bring the same blob back.
    return ModelError(
        f"{path} is truncated or damaged ({reason}): "
        f"delete {path.resolve() if path.is_symlink() else 'it'}, and download or copy it again."
    )
