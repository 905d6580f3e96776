"""A server whose stderr is a pipe that nobody reads."""

import json
import re
import subprocess

import httpx

from llmkit.util.stderr import MAX_QUEUED_BYTES
from tests.support.servers import LLMKIT, PATIENCE

FLAGS = ("--port", "0", "--log-format", "json", "--kv-cache-memory-bytes", "16M")
LONG_PATH = "/" + "x" * 30_000  # the access log repeats it


def test_the_server_goes_on_and_reports_the_lines_that_it_dropped(tiny_model):
    command = [*LLMKIT, "serve", str(tiny_model), *FLAGS, "--no-spare-workers"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = (re.search(r'Serving .* at (http[^"]+)', line) for line in server.stderr)
            url = next(filter(None, lines))[1]
            with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http:
                for _ in range(2 * MAX_QUEUED_BYTES // len(LONG_PATH)):
                    assert http.get(LONG_PATH).status_code == 404
                assert http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
                metric = re.search(r"log_lines_dropped_total\S+ (\d+)", http.get("/metrics").text)
        finally:
            server.terminate()
        log = [json.loads(line) for line in server.stderr]
    assert server.returncode == 0
    notices = [re.match(r"Dropped (\d+) log lines", entry["message"]) for entry in log]
    assert sum(int(notice[1]) for notice in notices if notice) >= int(metric[1]) > 0
    assert "/metrics" in [entry.get("path") for entry in log]
