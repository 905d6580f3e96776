"""The files of a cache folder, and keeping them under its cap.

The folder is its own index: a file's time of modification is its last use. So it survives any
crash, and servers that share it need no lock.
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
_STALE_NS = 600 * 10**9  # a younger temporary file may be another server's, and in use
_MOST_RESERVE = 2**28  # of free space, which is left for dumps and logs
# Shares of the cap. Eviction starts before a writer has to wait, and goes far enough to be rare.
_HIGH, _LOW = 0.95, 0.85
_RECOUNT = 0.1  # other servers' files show only in a count


def own_files(root: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each with its namespace. Links are never followed."""
    for folder in _listing(root):
        if _NAMESPACE.fullmatch(folder.name) and folder.is_dir(follow_symlinks=False):
            for file in _listing(folder.path):
                if _OWN_FILE.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    yield folder.name, file


def _listing(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as listing:
        yield from listing


class FolderPruner:
    """Counts and evicts on its own thread, which sleeps until enough has been written."""

    def __init__(self, root: Path, cap: int, patience: float) -> None:
        self._root = root
        self._cap = cap
        self._patience = patience
        self._changed = threading.Condition()
        self._counted: int | None = None
        self._growth = 0  # since that count began
        self._needed = 0  # by a writer that waits
        self._is_refused = False  # by the file system, whatever it says is free
        self._is_due = True
        self._is_closed = False
        threading.Thread(target=self._serve, name="llmkit-tier-evict", daemon=True).start()

    def bytes_held(self) -> int | None:
        return None if self._counted is None else self._held()

    def make_room(self, size: int) -> None:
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
            has_room = self._changed.wait_for(lambda: self._held() + size <= limit, self._patience)
            self._needed = 0
        if not has_room:
            raise Unwritable("old blocks are not evicted in time")

    def note_growth(self, size: int) -> None:
        with self._changed:
            self._growth += size
            if size > 0 and (
                self._growth > self._cap * _RECOUNT or self._held() > self._cap * _HIGH
            ):
                self._wake()

    def note_refusal(self) -> None:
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
        if not disk.total:  # some network file systems do not say
            return self._cap
        return min(self._cap, held + disk.free - min(disk.total // 50, _MOST_RESERVE))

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
            except OSError:  # the writer meets the same fault, or runs out of room, and reports it
                continue
            with self._changed:
                self._counted = counted
                self._growth -= growth
                self._changed.notify_all()

    def _sweep(self, needed: int, is_refused: bool) -> int:
        """Returns the bytes that remain."""
        paths, sizes, uses, held = [], [], [], 0
        for _, file in own_files(self._root):
            with contextlib.suppress(FileNotFoundError):
                status = file.stat(follow_symlinks=False)
                if file.name.endswith(".kv"):
                    paths.append(file.path)
                    sizes.append(status.st_size)
                    uses.append(status.st_mtime_ns)
                    held += status.st_size
                elif time.time_ns() - status.st_mtime_ns > _STALE_NS:
                    Path(file).unlink()
        limit = held if is_refused else self._limit(held)
        if held + needed <= limit * _HIGH:
            return held
        goal = min(limit * _LOW, limit - needed)
        for index in np.argsort(uses):  # unlike sorted(), it lets the event loop run
            if held <= goal:
                break
            with contextlib.suppress(FileNotFoundError):
                path = Path(paths[index])
                if path.stat().st_mtime_ns != uses[index]:  # it was used since the count
                    continue
                path.unlink()
            held -= sizes[index]
        return held
