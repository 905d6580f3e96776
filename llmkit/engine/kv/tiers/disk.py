"""The disk tier's store, with one file for each entry: `llmkit-kv/<namespace>/<hash>.kv`."""

import contextlib
import errno
import os
import secrets
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from llmkit.config.tiers import TierPlan
from llmkit.engine.kv.tiers.entry import HEADER_BYTES, CorruptEntry, header_of, payload_of
from llmkit.engine.kv.tiers.folder import FolderPruner, own_files
from llmkit.engine.kv.tiers.store import Entry, Unwritable
from llmkit.errors import ConfigError
from llmkit.util.atomic import atomic_write

# NFS reports ESTALE when another server evicts a file that is open here.
_GONE = (errno.ENOENT, errno.ESTALE)
_DAMAGED = (errno.EIO, errno.EBADMSG)  # a bad sector, or a failed file system checksum
_FULL = (errno.ENOSPC, errno.EDQUOT)
_UNWRITABLE = (*_FULL, errno.EROFS, errno.EACCES, errno.EPERM, errno.EFBIG)


class DiskStore:
    """A `KVStore` in a folder, which several servers may share."""

    def __init__(self, folder: Path, plan: TierPlan) -> None:
        self.title = f"The KV cache folder {folder}"
        # Entries go in a private subfolder, so `folder` itself may have any owner and other
        # contents.
        self._root = folder / "llmkit-kv"
        self._pruner: FolderPruner | None = None
        writes = plan.role != "kv_consumer"
        try:
            self._make_root()
            if writes and not os.access(self._root, os.W_OK | os.X_OK):
                raise OSError(errno.EACCES, "it is not writable")
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise ConfigError(f"{self.title} cannot be used: {cause}. Name another.") from None
        if writes:
            self._pruner = FolderPruner(self._root, plan.folder_bytes, max_wait=3 * plan.timeout)

    def bytes_held(self) -> int | None:
        return self._pruner.bytes_held() if self._pruner else None

    def probe(self) -> None:
        self._make_root()

    def read(self, keys: Sequence[bytes], size: int) -> Iterator[memoryview]:
        for key, times in zip(keys, _decreasing_times(), strict=False):
            try:
                with self._path(key).open("rb") as file:
                    payload = payload_of(key, file.read(HEADER_BYTES + size + 1), size)
                    with contextlib.suppress(OSError):  # a consumer's folder may be read-only
                        os.utime(file.fileno(), ns=times)
            except OSError as error:
                if error.errno in _GONE:
                    return
                # If the whole disk has failed, removing the entry fails too, and the tier is marked
                # as down.
                if error.errno in _DAMAGED:
                    raise CorruptEntry(key, f"it cannot be read ({error.strerror})") from None
                raise
            yield payload

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        return [self._path(key).exists() for key in keys]

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        found = []
        with _detect_unwritable():
            for key, times in zip(keys, _decreasing_times(), strict=False):
                try:
                    os.utime(self._path(key), ns=times)
                    found.append(True)
                except FileNotFoundError:
                    found.append(False)
        return found

    def write(self, entries: Sequence[Entry]) -> Iterator[bytes]:
        assert self._pruner, "a consumer writes nothing"
        with _detect_unwritable(self._pruner):
            self._make_root()  # someone may have emptied the folder
            for namespace in {key[:8] for key, _ in entries}:
                (self._root / namespace.hex()).mkdir(mode=0o700, exist_ok=True)
            for (key, payload), times in zip(entries, _decreasing_times(), strict=False):
                path, size = self._path(key), HEADER_BYTES + len(payload)
                self._pruner.make_room(size)
                replaced = _size_of(path)
                _write_entry(path, header_of(key, payload), payload, times)
                self._pruner.note_growth(size - replaced)
                yield key

    def remove(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self._unlink(self._path(key))

    def clear(self, prefix: bytes) -> None:
        for namespace, file in own_files(self._root):
            if file.name.endswith(".kv") and (namespace + file.name).startswith(prefix.hex()):
                self._unlink(Path(file))

    def close(self) -> None:
        if self._pruner:
            self._pruner.close()

    def _path(self, key: bytes) -> Path:
        return self._root / f"{key[:8].hex()}/{key[8:].hex()}.kv"

    def _unlink(self, path: Path) -> None:
        size = _size_of(path)
        with _detect_unwritable():
            path.unlink(missing_ok=True)
        if self._pruner:
            self._pruner.note_growth(-size)

    def _make_root(self) -> None:
        """Create the root folder if it is missing, and make sure that it is private.

        Entries reveal information about prompts and affect outputs, so no other user may read or
        write them.
        """
        self._root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._root.mkdir(mode=0o700, exist_ok=True)
        status = self._root.lstat()
        if not stat.S_ISDIR(status.st_mode):
            raise OSError(errno.ENOTDIR, f"its {self._root.name} is a link")
        if status.st_uid != os.geteuid():
            raise OSError(errno.EPERM, f"its {self._root.name} belongs to another user")
        if status.st_mode & 0o077:
            self._root.chmod(0o700)


def _decreasing_times() -> Iterator[tuple[int, int]]:
    """Yield decreasing file times, so that the tail of a prefix is evicted before its head."""
    return ((moment, moment) for moment in range(time.time_ns(), 0, -1))


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _write_entry(path: Path, header: bytes, payload: memoryview, times: tuple[int, int]) -> None:
    """Write an entry with no fsync, since a file that a power cut has torn fails its checksum."""
    temporary = path.with_suffix(f".{secrets.token_hex(8)}.tmp")  # a name that the pruner knows
    with atomic_write(path, mode=0o600, temporary=temporary) as file:
        file.write(header)
        file.write(payload)
        file.flush()  # a later write would change the times again
        os.utime(temporary, ns=times)


@contextlib.contextmanager
def _detect_unwritable(pruner: FolderPruner | None = None) -> Iterator[None]:
    """Turn the errors of a full or read-only file system into `Unwritable`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNWRITABLE:
            raise
        if pruner and error.errno in _FULL:
            pruner.note_refusal()
        raise Unwritable(error.strerror) from None
