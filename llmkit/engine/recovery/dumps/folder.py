"""Writes dumps atomically and privately, and keeps their folder within its limits."""

import contextlib
import hashlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from llmkit.config.engine import DumpConfig
from llmkit.engine.recovery.dumps.format import SUFFIX, Dump, write_dump
from llmkit.engine.recovery.incident import Cause
from llmkit.util.atomic import atomic_write
from llmkit.util.paths import dump_folder

# Only files with such a name are ever deleted. The captured part identifies the cause.
_OWN_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}\.([a-z-]+-[0-9a-f]{6})" + re.escape(SUFFIX))


def save_dump(dump: Dump, path: Path) -> None:
    with atomic_write(path, mode=0o600, durable=True) as file:
        write_dump(dump, file)


class DumpFolder:
    """The folder that `--dump-dir` names."""

    def __init__(self, config: DumpConfig) -> None:
        self.path = dump_folder(config.dump_dir)
        self._config = config

    def check(self) -> None:
        """Raise OSError now, if a dump could not be written later."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.path).close()

    def save(self, dump: Dump) -> Path:
        incident = dump.manifest.incident
        path = self.path / f"{incident.id}.{_cause_key(incident.cause)}{SUFFIX}"
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(path, mode=0o600, durable=True) as file:
            write_dump(dump, file)
            if file.tell() > self._config.max_dump_bytes:
                raise OSError(f"its {file.tell()} bytes are more than --max-dump-bytes")
        self._prune(path)
        return path

    def _prune(self, newest: Path) -> None:
        """Delete dumps until the folder is within its limits.

        Repeats of a cause are deleted first, oldest first. The first dump of a cause is deleted
        only to make room for a new cause.
        """
        sizes, repeats, firsts = {}, [], dict[str, Path]()
        for _, path, cause, size in sorted(self._own_files()):
            sizes[path] = size
            if firsts.setdefault(cause, path) != path:
                repeats.append(path)
        for path in [*repeats, *(first for first in firsts.values() if first != newest)]:
            config = self._config
            if len(sizes) <= config.max_dumps and sum(sizes.values()) <= config.max_dump_bytes:
                return
            path.unlink(missing_ok=True)
            del sizes[path]

    def _own_files(self) -> Iterator[tuple[int, Path, str, int]]:
        for path in self.path.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another server may share the folder
                if named := _OWN_NAME.fullmatch(path.name):
                    status = path.stat()
                    yield status.st_mtime_ns, path, named[1], status.st_size


def _cause_key(cause: Cause) -> str:
    return f"{cause.kind}-{hashlib.sha256(cause.signature.encode()).hexdigest()[:6]}"
