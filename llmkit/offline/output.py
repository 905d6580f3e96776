"""The output file, and the progress file beside it from which a run resumes.

New rows are first stored in the progress file, which is replaced atomically, and then appended to
the output. So whenever the process dies, the output ends with a prefix of those rows, and a resume
can complete it. No row is ever removed, and any other content shows that another program wrote to
the output.
"""

import fcntl
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from llmkit.errors import ConfigError, LLMKitError
from llmkit.offline.settings import Settings
from llmkit.util.atomic import atomic_write

VERSION = 1
SUFFIX = ".progress"
_BLOCK = 2**20


class _Versioned(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal["llmkit-run-progress"]
    version: int


class SavedProgress(_Versioned, frozen=True, kw_only=True):
    """The content of the progress file."""

    settings: Settings = {}
    max_model_len: int | None = None  # as the engine resolved it
    rows: int = 0  # of the input that are done, with those in `last_rows`
    failed: int = 0
    size: int = 0  # of the output, before `last_rows`
    sha256: str = hashlib.sha256().hexdigest()  # of the first `size` bytes
    last_rows: str = ""


class OutputFile:
    """An output file that is locked and verified. Nothing is written to it before `begin`."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self._descriptor = path, descriptor
        self._record = Path(f"{path.resolve()}{SUFFIX}")
        self._restart_hint = f"delete {path} to start again, or choose another -o."
        self._size, self._hash = 0, hashlib.sha256()
        self._header = b""  # written with the first rows, so that a failed start leaves nothing
        self.progress = SavedProgress(format="llmkit-run-progress", version=VERSION)
        stored = self._read_record()
        if os.fstat(descriptor).st_size:  # an empty file has nothing to lose, so it starts afresh
            if stored is None:
                raise ConfigError(
                    f"{path} exists, and no {path.name}{SUFFIX} shows it to be a run's output. "
                    "Move it away, or choose another -o."
                )
            self.progress = stored
            self._verify()

    def begin(self, settings: Settings, header: bytes) -> None:
        """Refuses changed settings, and completes a write that was interrupted."""
        stored = self.progress.settings
        changed = [name for name in settings | stored if settings.get(name) != stored.get(name)]
        if stored and changed:
            raise self._mismatch(", ".join(changed))
        self.progress = replace(self.progress, settings=settings)
        with _write_errors(self.path):
            self._write(self.progress.last_rows.encode())
        self._header = header

    def record_length(self, max_model_len: int) -> None:
        """Records the context length, or refuses one that differs from the recorded length."""
        if (stored := self.progress.max_model_len) not in (None, max_model_len):
            raise self._mismatch(f"--max-model-len, from {stored} to {max_model_len}")
        self.progress = replace(self.progress, max_model_len=max_model_len)

    def append(self, data: bytes, rows: int, failed: int) -> None:
        """Appends rows durably. Empty `data` clears the rows' text from the progress file."""
        data = data if self._size else self._header + data
        progress = replace(
            self.progress,
            rows=self.progress.rows + rows,
            failed=self.progress.failed + failed,
            size=self._size,
            sha256=self._hash.hexdigest(),
            last_rows=data.decode(),
        )
        with _write_errors(self.path):
            status = os.fstat(self._descriptor)
            if status.st_size != self._size or not _is_at(self.path, self._descriptor):
                raise LLMKitError(f"Another program changed or moved {self.path} during the run.")
            os.fsync(self._descriptor)  # before a record that no longer holds those rows
            self._store(progress, stat.S_IMODE(status.st_mode))
            self.progress = progress
            self._write(data)

    def _write(self, data: bytes) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], self._size + written)
        self._size += written
        self._hash.update(data)

    def _store(self, progress: SavedProgress, mode: int) -> None:
        temporary = Path(f"{self._record}.llmkit-tmp")
        temporary.unlink(missing_ok=True)  # a killed run may have left it
        with atomic_write(self._record, mode=mode, durable=True, temporary=temporary) as file:
            file.write(msgspec.json.encode(progress) + b"\n")

    def _read_record(self) -> SavedProgress | None:
        try:
            data = self._record.read_bytes()
            if (version := msgspec.json.decode(data, type=_Versioned).version) != VERSION:
                raise ConfigError(
                    f"{self._record} has version {version}, and this llmkit reads {VERSION}. "
                    "Resume with the release that wrote it, or choose another -o."
                )
            return msgspec.json.decode(data, type=SavedProgress)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ConfigError(f"{self._record} cannot be read: {error.strerror}.") from None
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise ConfigError(
                f"{self._record} is damaged, or is not llmkit's. "
                "Move it away, or choose another -o."
            ) from None

    def _verify(self) -> None:
        size, last = self.progress.size, self.progress.last_rows.encode()
        while block := os.pread(
            self._descriptor, max(min(_BLOCK, size - self._size), 0), self._size
        ):
            self._hash.update(block)
            self._size += len(block)
        tail = os.pread(self._descriptor, len(last) + 1, self._size)
        # A power cut can leave zeros where the last rows should be.
        is_ours = len(tail) <= len(last) and last.startswith(tail.rstrip(b"\0"))
        if not is_ours or self._hash.hexdigest() != self.progress.sha256:
            raise ConfigError(
                f"{self.path} was edited or replaced after llmkit wrote it. "
                f"Restore it, or {self._restart_hint}"
            )

    def _mismatch(self, what: str) -> ConfigError:
        return ConfigError(
            f"{self.path} holds another run. Changed since: {what}. "
            f"Undo that to resume, or {self._restart_hint}"
        )


@contextmanager
def claim_output(path: Path) -> Iterator[OutputFile]:
    """Opens the output and locks it against other runs. The lock ends if the process dies."""
    try:
        if (existed := path.exists()) and not path.is_file():
            raise ConfigError(f"{path} is a folder or a stream, and -o needs a file.")
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise ConfigError(f"-o cannot be {path}: {error.strerror}.") from None
    try:
        _lock(path, descriptor)
        try:
            yield OutputFile(path, descriptor)
        except BaseException:
            if not existed and _is_at(path, descriptor) and not os.fstat(descriptor).st_size:
                path.resolve().unlink()
            raise
    finally:
        os.close(descriptor)


def _lock(path: Path, descriptor: int) -> None:
    busy = ConfigError(f"Another process is writing to {path}. Let it end, or choose another -o.")
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise busy from None
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be locked ({error.strerror}). Put -o on another file system."
        ) from None
    if not _is_at(path, descriptor):
        raise busy


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


@contextmanager
def _write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = error.filename or path
        raise LLMKitError(f"{name} cannot be written: {error.strerror}.") from None
