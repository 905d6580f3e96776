"""Runs a server or a hook as a child process, logs its output, and stops all its descendants."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

from llmkit.bench.sweep.command_line import program_and_environment
from llmkit.errors import ConfigError
from llmkit.util.redaction import Redactor
from llmkit.util.text import printable

_LAST_LINE_CHARACTERS = 300


class LoggedProcess:
    """Runs a command in a session of its own, so that Ctrl-C is the sweep's to handle."""

    def __init__(
        self,
        words: Sequence[str],
        log: Path,
        redactor: Redactor,
        *,
        environment: Mapping[str, str] | None = None,
        echo: bool = False,
    ) -> None:
        program, variables = program_and_environment(words)
        log.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._child = subprocess.Popen(
                program,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {}), **variables},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise ConfigError(f"Cannot run {program[0]!r}: {error.strerror}.") from None
        self._root = psutil.Process(self._child.pid)
        # A dead server's workers are reparented, so remember them while they can still be found.
        self._seen: set[psutil.Process] = set()
        self.last_line = ""
        # Servers print their own flags, API keys included, so this thread redacts the log.
        self._log_thread = threading.Thread(
            target=self._copy, args=(self._child.stdout, log, redactor, echo), daemon=True
        )
        self._log_thread.start()

    def exit_reason(self) -> str | None:
        """Describe how the process ended, or return None while it runs."""
        status = self._child.poll()
        if status is None:
            return None
        if status >= 0:
            return f"exited with status {status}"
        return f"was killed by {signal.strsignal(-status) or 'a signal'!r} (signal {-status})"

    @property
    def succeeded(self) -> bool:
        return self._child.poll() == 0

    def descendants(self) -> list[psutil.Process]:
        """Return the current descendants, and remember them so that `stop` can kill them."""
        try:
            found = self._root.children(recursive=True)
        except psutil.Error:
            return []
        self._seen.update(found)
        return found

    def pids(self) -> set[int]:
        return {self._child.pid, *(process.pid for process in self.descendants())}

    def wait(self, seconds: float) -> None:
        """Wait up to `seconds` for the process to end, and briefly for its output to be logged."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(seconds)
            self._log_thread.join(1)

    def stop(self, grace: float) -> None:
        """SIGTERM, then SIGKILL for whatever is left after `grace` seconds or a second Ctrl-C."""
        self.descendants()
        try:
            self._signal_group(signal.SIGTERM)
            self._signal_group(signal.SIGCONT)
            self.wait(grace)
        finally:
            self.descendants()
            self._signal_group(signal.SIGKILL)
            for process in self._seen:
                with contextlib.suppress(psutil.Error):  # psutil refuses a pid that was reused
                    process.kill()
            self.wait(grace)

    def _signal_group(self, number: signal.Signals) -> None:
        # Once the leader is reaped and its group is empty, an unrelated process may get its pid.
        if self._child.poll() is None or not psutil.pid_exists(self._child.pid):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, number)

    def _copy(self, output: IO[bytes], log: Path, redactor: Redactor, echo: bool) -> None:
        with output:
            for raw in output:
                line = redactor.text(raw.decode(errors="replace"))
                self.last_line = line.strip()[-_LAST_LINE_CHARACTERS:] or self.last_line
                # A full disk must not stop the reading, which would block the server.
                with contextlib.suppress(OSError), log.open("a", encoding="utf-8") as file:
                    file.write(line)
                    if echo:
                        print(printable(line.rstrip()), flush=True)
