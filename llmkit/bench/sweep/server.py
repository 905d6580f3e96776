"""Keeps the server of some cells fit to measure: starts it, waits for it, and replaces it."""

import itertools
import socket
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import psutil

import llmkit
from llmkit.bench.options.serve import BenchConfig
from llmkit.bench.options.sweep import ControlConfig
from llmkit.bench.results import ServerInfo
from llmkit.bench.sweep import commands
from llmkit.bench.sweep.chaos import pick_worker
from llmkit.bench.sweep.devices import local_devices, parse_devices
from llmkit.bench.sweep.plan import OWN_SERVER, Cell
from llmkit.bench.sweep.probe import Probe
from llmkit.bench.sweep.process import Process
from llmkit.bench.sweep.redaction import Redactor
from llmkit.errors import LLMKitError

_GRACE = 10.0  # seconds between SIGTERM and SIGKILL
_HUNG_GRACE = 2.0
_POLL = 0.1
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class ServerUnavailableError(LLMKitError):
    """It did not start, or did not come back."""


class Server:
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
        self._command = [word.replace(commands.PORT, port) for word in cell.command]
        self.url = cell.url.replace(commands.PORT, port)
        self._probe = Probe(self.aim(cell.config))
        self._process: Process | None = None
        self._is_up = self.was_up = False
        self.log: Path | None = None
        self.info = self._complete(ServerInfo(url=self.url))

    def aim(self, config: BenchConfig) -> BenchConfig:
        """`config`, with this server's address and key."""
        key = config.target.api_key or commands.flag_value(self._command, "api-key")
        address = {} if config.target.url == self.url else {"base_url": self.url}
        target = msgspec.structs.replace(
            config.target, **address, api_key=key, ready_check_timeout_sec=0.0
        )
        return msgspec.structs.replace(config, target=target)

    def ensure_up(self) -> bool:
        """Whether it has just been started, or has just come back."""
        if self._is_up and not self.death():
            return False
        if self._is_up:
            self._say(f"The server {self.death()} between two runs. Log: {self.log}")
            self.give_up_on()
        if self._command:
            self._start()
        elif self.was_up or self._cell.config.target.ready_check_timeout_sec:
            self._say(f"Waiting for {self.url}")
        elif not self._probe.answers():
            raise ServerUnavailableError(
                f"Nothing answers at {self.url}: start it, or wait with --ready-check-timeout-sec."
            )
        self.info = self._complete(self._wait_until_it_generates())
        self._is_up = self.was_up = True
        return True

    def death(self) -> str | None:
        """How its process ended. `docker run -d` ends well, and leaves the server running."""
        if self._process is None:
            return None
        self._process.descendants()
        ending = self._process.ending()  # first, since it may end between two looks
        return None if self._process.succeeded and self._control.stop_cmd else ending

    def wait_for_death(self) -> str | None:
        """A port closes a moment before its process is gone."""
        if self._process:
            self._process.wait(1)
        return self.death()

    def give_up_on(self) -> None:
        """After a hang or a death. The next `ensure_up` brings a new one, or waits for one."""
        self._is_up = False
        if self._command:
            self._stop(_HUNG_GRACE)
        else:
            self._run_hook(self._control.stop_cmd, "--stop-cmd")

    def close(self) -> None:
        self._stop(_GRACE)
        self._probe.close()

    def before_run(self) -> bool:
        """Whether its prefix cache is known to be empty."""
        wanted = self._control.reset_cache and not self._control.after_bench_cmd
        return wanted and self._probe.reset_prefix_cache()

    def after_run(self) -> None:
        if self._is_up:
            self._run_hook(self._control.after_bench_cmd, "--after-bench-cmd")

    def await_recovery(self) -> None:
        """An incident's restart must not be timed as part of the next run."""
        deadline = time.monotonic() + self._control.server_ready_timeout
        while not self._probe.is_up():
            if self.death() or time.monotonic() > deadline:
                return self.give_up_on()
            time.sleep(_POLL)

    def dumps(self) -> dict[str, str]:
        """By incident. A dump may be written only after the run has ended."""
        status = self._probe.status()
        return {each.id: each.dump for each in status.incidents if each.dump} if status else {}

    def worker(self) -> psutil.Process:
        status = self._probe.status()
        reported = [worker.pid for worker in status.workers] if status else []
        return pick_worker(self._process.descendants() if self._process else [], reported)

    def _start(self) -> None:
        if self._probe.answers():
            raise ServerUnavailableError(
                f"Another server answers at {self.url}, and would be measured instead: "
                "stop it, or give the command another --port."
            )
        self.log = self._new_log()
        self._say(f"Starting the server at {self.url}. Log: {self.log}")
        # vLLM has its reset route only in this mode.
        resets = self._control.reset_cache and not self._control.after_bench_cmd
        self._process = Process(
            self._command,
            self.log,
            self._redactor,
            environment={"VLLM_SERVER_DEV_MODE": "1"} if resets else {},
            echo=self._control.show_stdout,
        )

    def _wait_until_it_generates(self) -> ServerInfo:
        """A server that hangs passes its health check, so only a token counts."""
        seconds = max(
            self._control.server_ready_timeout, self._cell.config.target.ready_check_timeout_sec
        )
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            patience = min(left, self._cell.config.load.stall_timeout)
            if self._probe.is_up() and (told := self._probe.describe(patience)):
                return told
            if self._process and self.death():
                self._process.wait(1)
                raise ServerUnavailableError(
                    f"The server {self.death()} before it was ready. "
                    f"Its last line: {self._process.last_line or '(none)'}"
                )
            time.sleep(_POLL)
        raise ServerUnavailableError(
            f"The server at {self.url} gave no token within --server-ready-timeout ({seconds:g} s)."
        )

    def _stop(self, grace: float) -> None:
        process, self._process = self._process, None
        if process:
            try:
                process.descendants()
                self._run_hook(self._control.stop_cmd, "--stop-cmd")
            finally:
                process.stop(grace)
            deadline = time.monotonic() + _GRACE  # a container's port closes a little later
            while self._probe.answers() and time.monotonic() < deadline:
                time.sleep(_POLL)

    def _run_hook(self, command: str | None, flag: str) -> None:
        if not command:
            return
        port = str(urlsplit(self.url).port or "")
        words = [word.replace(commands.PORT, port) for word in commands.split(command, flag)]
        hook = Process(words, self._logs / f"{flag[2:]}.log", self._redactor)
        try:
            hook.wait(self._control.server_ready_timeout)
        finally:
            ending = hook.ending()
            if ending is None:  # what a finished one leaves running may be the new server
                hook.stop(_HUNG_GRACE)
        if not hook.succeeded:
            self._say(f"{flag} {ending or 'took too long'}: {hook.last_line}")

    def _new_log(self) -> Path:
        paths = (self._logs / f"server-{number}.log" for number in itertools.count(1))
        return next(path for path in paths if not path.exists())

    def _complete(self, told: ServerInfo) -> ServerInfo:
        """Adds what the user and the sweep know to what the server tells."""
        control, is_own = self._control, self._command[: len(OWN_SERVER)] == OWN_SERVER
        flags = self._cell.record.serve_command
        if control.engine_flags:
            flags = self._redactor.command(commands.split(control.engine_flags, "--engine-flags"))
        devices = parse_devices(control.devices) if control.devices else []
        if not devices and self._process and urlsplit(self.url).hostname in _LOOPBACK:
            devices = local_devices(self._process.pids())
        return ServerInfo(
            url=self.url,
            engine=control.engine_name or ("llmkit" if is_own else told.engine),
            version=control.engine_version or (llmkit.__version__ if is_own else told.version),
            flags=flags,
            devices=devices,
            max_model_len=told.max_model_len,
        )


def _free_port() -> int:
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return int(sock.getsockname()[1])
