"""Lists the files of a cache folder, and evicts them to keep the folder under its size cap.

There is no separate index: a file's modification time records its last use. So the cache survives
any crash, and servers that share the folder need no lock.
"""

import contextlib
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from llmkit.engine.kv.tiers.store import Unwritable

_NAMESPACE = re.compile(r"[0-9a-f]{16}")
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(kv|[0-9a-f]{16}\.tmp)")
_STALE_NS = 600 * 10**9  # a younger temporary file may still be in use by another server
_MAX_RESERVE = 2**28  # the most disk space that is kept free for dumps and logs
# Fractions of the cap. Eviction starts at the high one, before a writer has to wait, and goes down
# to the low one, so that it runs rarely.
_HIGH_WATER, _LOW_WATER = 0.95, 0.85
# The folder is counted again after it has grown by this fraction of the cap, because only a count
# finds the files of other servers.
_RECOUNT = 0.1


def own_files(root: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield the namespace and file of each entry or temporary file, without following links."""
    for folder in _listing(root):
        if _NAMESPACE.fullmatch(folder.name) and folder.is_dir(follow_symlinks=False):
            for file in _listing(folder.path):
                if _OWN_FILE.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    yield folder.name, file


def _listing(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as listing:
        yield from listing


class FolderPruner:
    """Measures the folder's size, and evicts the least recently used entries.

    It works on its own thread, which sleeps until enough has been written.
    """

    def __init__(self, root: Path, cap: int, max_wait: float) -> None:
        self._root = root
        self._cap = cap
        self._max_wait = max_wait
        self._changed = threading.Condition()
        self._counted: int | None = None
        self._growth = 0  # bytes added since the last count began
        self._needed = 0  # bytes that a waiting writer needs
        # The file system has refused a write for lack of space, whatever free space it reports.
        self._is_refused = False
        self._is_due = True
        self._is_closed = False
        threading.Thread(target=self._serve, name="llmkit-tier-evict", daemon=True).start()

    def bytes_held(self) -> int | None:
        """The folder's estimated size, or None until it has been counted once."""
        return None if self._counted is None else self._held()

    def make_room(self, size: int) -> None:
        """Block until `size` more bytes fit in the folder, or raise `Unwritable`."""
        if size > self._cap:
            raise Unwritable("one block is larger than --kv-cache-dir-size")
        limit = self._limit(self._held())
        with self._changed:
            if self._held() + size <= limit:
                return
            if size > limit:
                raise Unwritable("its disk is full")
            self._needed = size
            self._wake()
            has_room = self._changed.wait_for(lambda: self._held() + size <= limit, self._max_wait)
            self._needed = 0
        if not has_room:
            raise Unwritable("old blocks are not evicted in time")

    def note_growth(self, size: int) -> None:
        """Record a change in the folder's size, and start a sweep if one is due."""
        with self._changed:
            self._growth += size
            if size > 0 and (
                self._growth > self._cap * _RECOUNT or self._held() > self._cap * _HIGH_WATER
            ):
                self._wake()

    def note_refusal(self) -> None:
        """Start a sweep that evicts entries, because the file system has run out of space."""
        with self._changed:
            self._is_refused = True
            self._wake()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._wake()

    def _held(self) -> int:
        return max((self._counted or 0) + self._growth, 0)

    def _limit(self, held: int) -> int:
        disk = shutil.disk_usage(self._root)
        if not disk.total:  # some network file systems do not report their size
            return self._cap
        return min(self._cap, held + disk.free - min(disk.total // 50, _MAX_RESERVE))

    def _wake(self) -> None:
        self._is_due = True
        self._changed.notify_all()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_due)
                if self._is_closed:
                    return
                self._is_due = False
                growth, needed, is_refused = self._growth, self._needed, self._is_refused
                self._is_refused = False
            try:
                counted = self._sweep(needed, is_refused)
            # The writer reports the problem, when it gets the same error or runs out of room.
            except OSError:
                continue
            with self._changed:
                self._counted = counted
                self._growth -= growth
                self._changed.notify_all()

    def _sweep(self, needed: int, is_refused: bool) -> int:
        """Count the entries, evict the oldest if necessary, and return the bytes that remain."""
        paths, sizes, last_used, held = [], [], [], 0
        for _, file in own_files(self._root):
            with contextlib.suppress(FileNotFoundError):
                status = file.stat(follow_symlinks=False)
                if file.name.endswith(".kv"):
                    paths.append(file.path)
                    sizes.append(status.st_size)
                    last_used.append(status.st_mtime_ns)
                    held += status.st_size
                elif time.time_ns() - status.st_mtime_ns > _STALE_NS:
                    Path(file).unlink()
        limit = held if is_refused else self._limit(held)
        if held + needed <= limit * _HIGH_WATER:
            return held
        goal = min(limit * _LOW_WATER, limit - needed)
        # Unlike sorted(), argsort releases the GIL, so the event loop keeps running.
        for index in np.argsort(last_used):
            if held <= goal:
                break
            with contextlib.suppress(FileNotFoundError):
                path = Path(paths[index])
                if path.stat().st_mtime_ns != last_used[index]:  # it was used since the count
                    continue
                path.unlink()
            held -= sizes[index]
        return held
