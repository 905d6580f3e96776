"""Starts real `llmkit serve` processes on free loopback ports."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

LLMKIT = [sys.executable, "-m", "llmkit"]
PATIENCE = 300  # seconds; enough to compile the kernels on a busy machine


def wait_until(condition, what):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.02)
    return value


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def forked_workers(processes):
    """The workers and standbys among `processes`. They have their fork server's command line."""

    def is_worker(process):
        with suppress(psutil.NoSuchProcess):
            lines = [each.cmdline() for each in (process, process.parent()) if each]
            return sum("llmkit.engine.worker" in line for line in lines) == 2

    return [process for process in processes if is_worker(process)]


class Server:
    """`url`, `http` (httpx) and `client` (the OpenAI SDK) are set once it is healthy."""

    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def processes(self):
        """Every process that the server has started."""
        return psutil.Process(self.process.pid).children(recursive=True)

    def workers(self):
        return forked_workers(self.processes())

    def metrics(self):
        """Each sample, under its name and the values of the labels that are its own."""
        samples = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for name, labels, value, *_ in family.samples:
                own = [text for key, text in labels.items() if key not in ("engine", "model_name")]
                samples[" ".join([name, *own])] = value
        return samples

    def wait_until_idle(self):
        """No request is open, and no block is held."""
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        names = ["llmkit:open_requests", "llmkit:step_age_seconds", *map("vllm:{}".format, gauges)]
        wait_until(lambda: not any(map(self.metrics().__getitem__, names)), "an idle server")

    def wait_for_log(self, pattern, start=0):
        """The first match in the log from offset `start` on."""

        def search():
            running = self.process.poll() is None
            found = re.search(pattern, self.log[start:])
            assert found or running, f"The server ended without logging {pattern!r}:\n{self.log}"
            return found

        return wait_until(search, f"{pattern!r} in the log")

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            raise


@contextmanager
def launch(model, *flags, command=LLMKIT, **popen_options):
    """A server that may still be starting. A `--port` among `flags` wins over the free one."""
    with tempfile.NamedTemporaryFile(prefix="llmkit-", suffix=".log") as log:
        args = [*command, "serve", model, "--host", "127.0.0.1", "--port", 0, *flags]
        process = subprocess.Popen(
            list(map(str, args)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, **popen_options
        )
        server = Server(process, Path(log.name))
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def serve(model, *flags, verify=True, **options):
    """A healthy server."""
    import openai  # `make gpu-check` uses this module where the SDK may be missing

    with launch(model, *flags, **options) as server:
        server.url = server.wait_for_log(r'Serving .* at (https?://[^\s"]+)')[1]
        settings = {"trust_env": False, "verify": verify}
        with httpx.Client(base_url=server.url, timeout=PATIENCE, **settings) as server.http:
            server.http.get("/health").raise_for_status()
            with openai.OpenAI(
                base_url=f"{server.url}/v1",
                api_key="unused",
                max_retries=0,
                http_client=openai.DefaultHttpxClient(**settings),
            ) as server.client:
                yield server
