"""The host's side of a process that decodes images, so that a decoder's crash costs one request."""

import logging
import socket
import subprocess
import threading

import msgspec

from llmkit.checkpoint.vision_spec import VisionKind
from llmkit.engine.wire import MessageDecoder, frame, receive_frame
from llmkit.errors import UnavailableError
from llmkit.frontend.images import child
from llmkit.frontend.images.messages import Accepted, Refused, Result, Task
from llmkit.util.children import child_environment, module_command

logger = logging.getLogger(__name__)

TIMEOUT = 60  # seconds, for a start and for one image

_decode_accepted = MessageDecoder[Accepted](Accepted)
_decode_result = MessageDecoder[Result](Result)


class ImageProcess:
    """A child process that is replaced when it fails. Only one thread at a time may call `run`."""

    def __init__(self, kind: VisionKind) -> None:
        self._kind = kind
        self._lock = threading.Lock()  # `close` may come from another thread
        self._closed = False
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start(self) -> socket.socket:
        """Starts the process unless it runs, and does not wait for it."""
        with self._lock:
            if self._closed:
                raise UnavailableError("llmkit is shutting down.")
            if self._running is None:
                ours, theirs = socket.socketpair()
                ours.settimeout(TIMEOUT)
                with theirs:
                    process = subprocess.Popen(
                        [*module_command(child.__name__), self._kind],
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        # Each of NumPy's threads would count against the limit on its memory.
                        env=child_environment() | {"OPENBLAS_NUM_THREADS": "1"},
                        start_new_session=True,  # Ctrl-C is the host's to handle
                    )
                self._running = process, ours
            return self._running[1]

    def run(self, task: Task) -> Result:
        connection = self._hand_over(frame(task))
        try:
            return _decode_result(receive_frame(connection))
        except TimeoutError:
            self._stop()
            reason = f"took over {TIMEOUT} s to decode"
        except (OSError, msgspec.DecodeError):
            reason = f"crashed the image decoder (status {self._stop()})"
        self.start()
        logger.warning("An image %s. Its request is refused, and a new decoder starts.", reason)
        return Refused(f"{reason}.")

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._stop()

    def _hand_over(self, message: bytes) -> socket.socket:
        """Sends a task. It tries twice, because the process may have died while it was idle."""
        for _ in range(2):
            try:
                connection = self.start()
                connection.sendall(message)
                _decode_accepted(receive_frame(connection))
                return connection
            except (OSError, msgspec.DecodeError):
                status = self._stop()
        command = f"python -m {child.__name__} {self._kind}"
        logger.error("The image decoder cannot start (status %s). `%s` shows why.", status, command)
        raise UnavailableError("The image decoder cannot start. The server's log has more.")

    def _stop(self) -> int | None:
        """Ends the process, and returns its exit status."""
        with self._lock:
            running, self._running = self._running, None
        if running is None:
            return None
        process, connection = running
        process.kill()
        status = process.wait()
        connection.close()
        return status
