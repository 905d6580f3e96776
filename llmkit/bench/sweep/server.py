"""Manages the server that a sweep measures."""

import itertools
import socket
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import psutil
import uvloop

import llmkit
from llmkit.bench.options.serve import BenchConfig
from llmkit.bench.options.sweep import ControlConfig
from llmkit.bench.results import ServerDescription
from llmkit.bench.serve.target import UnreachableError, discover, probe_for
from llmkit.bench.sweep import command_line
from llmkit.bench.sweep.chaos import pick_worker
from llmkit.bench.sweep.devices import local_devices, parse_devices
from llmkit.bench.sweep.plan import OWN_SERVER, Cell
from llmkit.bench.sweep.process import LoggedProcess
from llmkit.errors import LLMKitError
from llmkit.util.redaction import Redactor

_GRACE = 10.0  # seconds between SIGTERM and SIGKILL
_HUNG_GRACE = 2.0
_POLL = 0.1
_PROBE_TIMEOUT = 5.0
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class ServerUnavailableError(LLMKitError):
    """The server did not start, or did not come back after a failure."""


class ManagedServer:
    """Starts a server or waits for a running one, and replaces it after a hang or a crash."""

    def __init__(
        self,
        cell: Cell,
        control: ControlConfig,
        logs: Path,
        redactor: Redactor,
        say: Callable[[str], None],
    ) -> None:
        self._control, self._logs, self._redactor, self._say = control, logs, redactor, say
        self._cell = cell
        port = str(_free_port())
        self._command = [word.replace(command_line.PORT, port) for word in cell.command]
        self.url = cell.url.replace(command_line.PORT, port)
        self._probe = probe_for(self.point_at(cell.config), _PROBE_TIMEOUT)
        self._process: LoggedProcess | None = None
        self._is_up = self.was_up = False
        self.log: Path | None = None
        self.info = self._complete(ServerDescription(url=self.url))

    def point_at(self, config: BenchConfig) -> BenchConfig:
        """Return `config` with this server's address and API key."""
        key = config.target.api_key or command_line.flag_value(self._command, "api-key")
        address = {} if config.target.url == self.url else {"base_url": self.url}
        target = msgspec.structs.replace(
            config.target, **address, api_key=key, ready_check_timeout_sec=0.0
        )
        return msgspec.structs.replace(config, target=target)

    def ensure_up(self) -> bool:
        """Start or wait for the server if it is not up, and return whether that was needed."""
        if self._is_up and not self.death_reason():
            return False
        if self._is_up:
            self._say(f"The server {self.death_reason()} between two runs. Log: {self.log}")
            self.discard()
        if self._command:
            self._start()
        elif self.was_up or self._cell.config.target.ready_check_timeout_sec:
            self._say(f"Waiting for {self.url}")
        elif not uvloop.run(self._probe.accepts_connections()):
            raise ServerUnavailableError(
                f"Nothing answers at {self.url}: start it, or wait with --ready-check-timeout-sec."
            )
        self.info = self._complete(self._wait_until_it_generates())
        self._is_up = self.was_up = True
        return True

    def death_reason(self) -> str | None:
        """Describe how the server's process died, or return None if it has not.

        With `--stop-cmd`, exit status 0 is not a death: `docker run -d` exits and leaves the server
        running.
        """
        if self._process is None:
            return None
        self._process.descendants()
        exit_reason = self._process.exit_reason()  # read first: it may exit between the two checks
        return None if self._process.succeeded and self._control.stop_cmd else exit_reason

    def wait_for_death(self) -> str | None:
        """Like `death_reason`, but wait briefly: a port closes just before its process exits."""
        if self._process:
            self._process.wait(1)
        return self.death_reason()

    def discard(self) -> None:
        """Stop a hung or dead server. The next `ensure_up` starts a new one, or waits for one."""
        self._is_up = False
        if self._command:
            self._stop(_HUNG_GRACE)
        else:
            self._run_hook(self._control.stop_cmd, "--stop-cmd")

    def close(self) -> None:
        self._stop(_GRACE)

    def before_run(self) -> bool:
        """Reset the prefix cache if that is enabled, and return whether it is now empty."""
        return self._control.resets_cache and uvloop.run(self._probe.reset_prefix_cache())

    def after_run(self) -> None:
        if self._is_up:
            self._run_hook(self._control.after_bench_cmd, "--after-bench-cmd")

    def await_recovery(self) -> None:
        """Wait until the server has recovered, so that the next run does not time its restart."""
        deadline = time.monotonic() + self._control.server_ready_timeout
        while not uvloop.run(self._probe.is_ready()):
            if self.death_reason() or time.monotonic() > deadline:
                return self.discard()
            time.sleep(_POLL)

    def dumps(self) -> dict[str, str]:
        """Return the dump paths by incident id. A dump may appear only after the run has ended."""
        status = uvloop.run(self._probe.get_optional("/status"))
        return {each.id: each.dump for each in status.incidents() if each.dump}

    def worker(self) -> psutil.Process:
        """Return the worker process that `--chaos` will signal."""
        status = uvloop.run(self._probe.get_optional("/status"))
        reported = status.worker_pids()
        return pick_worker(self._process.descendants() if self._process else [], reported)

    def _start(self) -> None:
        if uvloop.run(self._probe.accepts_connections()):
            raise ServerUnavailableError(
                f"Another server answers at {self.url}, and would be measured instead: "
                "stop it, or give the command another --port."
            )
        self.log = self._new_log()
        self._say(f"Starting the server at {self.url}. Log: {self.log}")
        self._process = LoggedProcess(
            self._command,
            self.log,
            self._redactor,
            # vLLM has its reset route only in this mode.
            environment={"VLLM_SERVER_DEV_MODE": "1"} if self._control.resets_cache else {},
            echo=self._control.show_stdout,
        )

    def _wait_until_it_generates(self) -> ServerDescription:
        """Wait until the server generates a token, since a hung one still passes /health."""
        seconds = max(
            self._control.server_ready_timeout, self._cell.config.target.ready_check_timeout_sec
        )
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            timeout = min(left, self._cell.config.load.stall_timeout)
            if reported := uvloop.run(self._describe_if_it_generates(timeout)):
                return reported
            if self._process and self.death_reason():
                self._process.wait(1)
                raise ServerUnavailableError(
                    f"The server {self.death_reason()} before it was ready. "
                    f"Its last line: {self._process.last_line or '(none)'}"
                )
            time.sleep(_POLL)
        raise ServerUnavailableError(
            f"The server at {self.url} gave no token within --server-ready-timeout ({seconds:g} s)."
        )

    async def _describe_if_it_generates(self, timeout: float) -> ServerDescription | None:
        if not await self._probe.is_ready():
            return None
        config = self.point_at(self._cell.config)
        try:
            target = await discover(config)
        except UnreachableError:
            return None
        generates = await self._probe.generates(
            target.endpoint.url, target.request_name, is_chat=config.is_chat, timeout=timeout
        )
        return target.info if generates else None

    def _stop(self, grace: float) -> None:
        process, self._process = self._process, None
        if process:
            try:
                process.descendants()
                self._run_hook(self._control.stop_cmd, "--stop-cmd")
            finally:
                process.stop(grace)
            deadline = time.monotonic() + _GRACE  # a container's port closes a little later
            while uvloop.run(self._probe.accepts_connections()) and time.monotonic() < deadline:
                time.sleep(_POLL)

    def _run_hook(self, command: str | None, flag: str) -> None:
        if not command:
            return
        port = str(urlsplit(self.url).port or "")
        words = [
            word.replace(command_line.PORT, port) for word in command_line.split(command, flag)
        ]
        hook = LoggedProcess(words, self._logs / f"{flag[2:]}.log", self._redactor)
        try:
            hook.wait(self._control.server_ready_timeout)
        finally:
            exit_reason = hook.exit_reason()
            if exit_reason is None:  # a hook that finished may have left the new server running
                hook.stop(_HUNG_GRACE)
        if not hook.succeeded:
            self._say(f"{flag} {exit_reason or 'took too long'}: {hook.last_line}")

    def _new_log(self) -> Path:
        paths = (self._logs / f"server-{number}.log" for number in itertools.count(1))
        return next(path for path in paths if not path.exists())

    def _complete(self, reported: ServerDescription) -> ServerDescription:
        """Combine what the server reports with what the user and the sweep know about it."""
        control, is_own = self._control, self._command[: len(OWN_SERVER)] == OWN_SERVER
        flags = self._cell.record.serve_command
        if control.engine_flags:
            flags = self._redactor.command(
                command_line.split(control.engine_flags, "--engine-flags")
            )
        devices = parse_devices(control.devices) if control.devices else []
        if not devices and self._process and urlsplit(self.url).hostname in _LOOPBACK:
            devices = local_devices(self._process.pids())
        return ServerDescription(
            url=self.url,
            engine=control.engine_name or ("llmkit" if is_own else reported.engine),
            version=control.engine_version or (llmkit.__version__ if is_own else reported.version),
            flags=flags,
            devices=devices,
            max_model_len=reported.max_model_len,
        )


def _free_port() -> int:
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return int(sock.getsockname()[1])
