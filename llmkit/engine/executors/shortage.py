"""Recognises the errors of a machine that is short of file descriptors, processes or memory."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from llmkit.errors import EngineError

_REMEDIES = {
    errno.EMFILE: "Raise the limit on open files (ulimit -n)",
    errno.ENFILE: "Close other programs' files, or raise fs.file-max",
    errno.EAGAIN: "Raise the limit on processes (ulimit -u, or the container's)",
    errno.ENOMEM: "Free some memory",
    errno.ENOBUFS: "Free some memory",
}


class ShortageError(EngineError):
    """A worker cannot be started now, and a later attempt may succeed."""


@contextmanager
def detecting_shortage() -> Iterator[None]:
    """Turn an `OSError` that a shortage caused into a `ShortageError`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _REMEDIES:
            raise
        raise ShortageError(
            f"A worker cannot be started: {error.strerror}. {_REMEDIES[error.errno]}."
        ) from None
