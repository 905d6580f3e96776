"""Finds the SHA-256 of weight files, and caches it so that a start rarely has to read them."""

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
_QUIET_BYTES = 256 << 20  # a smaller file is hashed too quickly to need a log message
# Timestamps are coarse: a file modified this recently can change again and keep its mtime.
_SETTLE_NS = 2 * 10**9


def sha256_of(folder: Path, names: Sequence[str]) -> dict[str, str]:
    """Map each of the file names in `folder` to the file's SHA-256."""
    digests = {}
    for name in names:
        path = folder / name
        try:
            digests[name] = _hub_blob_name(path) or _cached_or_computed(path)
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


def _cached_or_computed(path: Path) -> str:
    status = path.stat()
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"
    with contextlib.suppress(OSError, ValueError):
        cached_stamp, _, digest = _cache_entry(path).read_text().rpartition(" ")
        if cached_stamp == stamp and _SHA256.fullmatch(digest):
            return digest

    settled = abs(time.time_ns() - status.st_mtime_ns) > _SETTLE_NS
    digest = _compute(path, status.st_size)
    if settled:
        with contextlib.suppress(OSError):  # a half-written entry fails the checks above
            _cache_entry(path).write_text(f"{stamp} {digest}")
    return digest


def _cache_entry(path: Path) -> Path:
    return cache_folder("digests") / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()


def _compute(path: Path, size: int) -> str:
    if size >= _QUIET_BYTES:
        logging.getLogger(__name__).warning("Hashing %s (%.1f GB), once.", path.name, size / 1e9)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
