"""A real redis-server on a free loopback port, which a test can kill, stop and restart."""

import shutil
import signal
import socket
import subprocess
import time

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.optional import skip_unless_required


class RedisServer:
    """Use it in a `with`. `options` are redis-server's, as in "--maxmemory", "2mb"."""

    def __init__(self, folder, *options, password=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        login = f":{password}@" if password else ""
        self.url = f"redis://{login}127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, retry=Retry(NoBackoff(), 0))
        self._folder = folder
        self._options = [*map(str, options), *(["--requirepass", password] if password else [])]
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.client.close()
        self.kill()

    def start(self):
        """It starts empty, unless `client.save()` was called."""
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        if not program:
            skip_unless_required("This test needs redis-server: apt-get install redis-server")
        self._folder.mkdir(parents=True, exist_ok=True)
        log = self._folder / "redis.log"
        command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*command, *self._options], cwd=self._folder, stdout=output, stderr=output
            )
        deadline = time.monotonic() + 30
        # The log, and not the port, shows that the server is this one.
        while "ready to accept connections" not in log.read_text().lower():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise AssertionError(f"redis-server did not start:\n{log.read_text()}")
            time.sleep(0.01)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def restart(self):
        self.kill()
        self.start()

    def stop(self):
        """Freeze it: connections stay open, and nothing answers."""
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)
