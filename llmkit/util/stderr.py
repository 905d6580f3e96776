"""A replacement for `sys.stderr` whose writes never wait, even if nobody reads the other end."""

import atexit
import io
import os
import select
import stat
import sys
import threading
from collections.abc import Callable
from typing import Any

MAX_QUEUED_BYTES = 2**20
_SECONDS_AT_EXIT = 5.0


class QueuedWriter(io.RawIOBase):
    """Writes to a file descriptor from a thread. When its queue is full, the oldest lines go.

    Dropping the oldest keeps the last lines before an exit, which say why the process ended.
    """

    def __init__(self, descriptor: int, describe_loss: Callable[[int], str]) -> None:
        """`describe_loss` returns the line that is written in place of so many dropped lines."""
        self.dropped = 0  # lines
        self._descriptor, self._describe_loss = descriptor, describe_loss
        self._reported = 0
        self._queue = bytearray()
        self._writing = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="stderr", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        with self._changed:
            self._queue += data
            if (excess := len(self._queue) - MAX_QUEUED_BYTES) > 0:
                self.dropped += self._take_lines(excess).count(b"\n")
            self._changed.notify_all()
        return len(data)

    def drain(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the queue to be written."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._queue or self._writing), timeout)

    def _take_lines(self, size: int) -> bytes:
        """Remove at least `size` bytes from the queue, up to the end of a line, or else all."""
        end = self._queue.find(b"\n", size - 1) + 1 or len(self._queue)
        lines = bytes(self._queue[:end])
        del self._queue[:end]
        return lines

    def _run(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue)
                self._writing = True
                # One line at a time, so that it does not mix with other processes' lines.
                line, dropped = self._take_lines(1), self.dropped
            try:
                if dropped > self._reported:
                    self._write_all(f"{self._describe_loss(dropped - self._reported)}\n".encode())
                    self._reported = dropped
                self._write_all(line)
            except OSError:  # such as a pipe whose reader has exited
                with self._changed:
                    self.dropped += line.count(b"\n")

    def _write_all(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # the parent process may have made the pipe non-blocking
                select.select([], [self._descriptor], [])


_writer: QueuedWriter | None = None


def queue_stderr(describe_loss: Callable[[int], str]) -> None:
    """Send all that Python writes to stderr through a `QueuedWriter`, until the process exits.

    A regular file has no reader to wait for. It is left alone, so that a SIGKILL loses no line.
    """
    global _writer
    stream = sys.__stderr__
    if not stream or sys.stderr is not stream or stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
        return
    _writer = QueuedWriter(stream.fileno(), describe_loss)
    sys.stderr = io.TextIOWrapper(
        io.BufferedWriter(_writer), stream.encoding, stream.errors, line_buffering=True
    )
    atexit.register(drain_stderr)


def drain_stderr() -> None:
    """Give the queued lines a few seconds to be written, before the process exits."""
    if _writer:
        sys.stderr.flush()
        _writer.drain(_SECONDS_AT_EXIT)


def count_dropped_lines() -> int:
    return _writer.dropped if _writer else 0
