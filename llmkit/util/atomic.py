"""Writes a file so that a reader sees either all of it, or the previous version."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


@contextmanager
def atomic_write(
    path: Path, *, mode: int = 0o666, durable: bool = False, temporary: Path | None = None
) -> Iterator[IO[bytes]]:
    """Yield a temporary file, which replaces `path` if the block ends without an error.

    The file is created with `mode`, less the umask. With `durable`, it also survives a power cut.
    A killed process leaves the temporary file behind, so a caller that cleans up after one can
    choose its name with `temporary`.
    """
    temporary = temporary or path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise
    if durable:
        _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
