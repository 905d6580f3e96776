"""The SHA-256 of weight files, which a start should rarely have to read them for."""

import contextlib
import hashlib
import logging
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from llmkit.checkpoint.files import unreadable
from llmkit.util.paths import cache_folder

_SHA256 = re.compile(r"[0-9a-f]{64}")
_QUIET_BYTES = 256 << 20  # less is read too soon to be worth a message
# File times are coarse: a file this young can change again and keep its time.
_SETTLE_NS = 2 * 10**9


def sha256_of(folder: Path, names: Sequence[str]) -> dict[str, str]:
    digests = {}
    for name in names:
        path = folder / name
        try:
            digests[name] = _hub_blob_name(path) or _recall_or_compute(path)
        except OSError as error:
            raise unreadable(path, error) from None
    return digests


def _hub_blob_name(path: Path) -> str | None:
    """In the hub's cache, a large file is a link to a blob that is named by its SHA-256."""
    if not path.is_symlink():
        return None
    blob = path.readlink()  # one hop only: the blob may link on to a store with other names
    is_blob = blob.parent.name == "blobs" and "snapshots" in path.parts
    return blob.name if is_blob and _SHA256.fullmatch(blob.name) else None


def _recall_or_compute(path: Path) -> str:
    status = path.stat()
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"
    with contextlib.suppress(OSError, ValueError):
        noted_stamp, _, digest = _note_for(path).read_text().rpartition(" ")
        if noted_stamp == stamp and _SHA256.fullmatch(digest):
            return digest

    settled = abs(time.time_ns() - status.st_mtime_ns) > _SETTLE_NS
    digest = _compute(path, status.st_size)
    if settled:
        with contextlib.suppress(OSError):  # a half-written note fails the checks above
            _note_for(path).write_text(f"{stamp} {digest}")
    return digest


def _note_for(path: Path) -> Path:
    return cache_folder("digests") / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()


def _compute(path: Path, size: int) -> str:
    if size >= _QUIET_BYTES:
        logging.getLogger(__name__).warning("Hashing %s (%.1f GB), once.", path.name, size / 1e9)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
