"""Prevents a restart from loading weights that differ from those the engine started with."""

from pathlib import Path

from llmkit.checkpoint.digests import sha256_of
from llmkit.checkpoint.spec import Checkpoint
from llmkit.errors import ModelError


class WeightGuard:
    """Detects changes to a checkpoint's weight files."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder, self._digests = Path(checkpoint.folder), checkpoint.weights
        self._stamps = self._read_stamps()

    def check(self) -> None:
        """Raise ModelError if a file's content changed. Only files with new metadata are hashed."""
        stamps = self._read_stamps()
        touched = [name for name, stamp in stamps.items() if stamp != self._stamps[name]]
        for name, digest in sha256_of(self._folder, touched).items():
            if digest != self._digests[name]:
                raise ModelError(
                    f"{self._folder / name} has changed since the start, so new workers would be "
                    "another model. Start llmkit again to use it."
                )
        self._stamps = stamps

    def _read_stamps(self) -> dict[str, tuple[int, int, int] | None]:
        return {name: _stamp(self._folder / name) for name in self._digests}


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:  # whoever reads the file reports it
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino
