import asyncio
import contextlib
import json
import logging
import os
import re
import signal
import socket
import subprocess
import threading
from unittest.mock import Mock

import openai
import psutil
import pytest

from llmkit.engine.stats import Counters, EngineStats
from llmkit.errors import ConfigError
from llmkit.server.stats import StatsLog, format_line
from llmkit.server.transport import port
from tests.checkpoint.fake_hub import MODEL, FakeHub
from tests.support.servers import LLMKIT, has_ended, launch, serve, wait_until
from tests.support.virtual_time import virtual_time

IDLE = r"generation throughput: 0\.0 tokens/s, Running: 0 reqs, Waiting: 0 reqs, .*usage: 0\.0%"
SMALL = ("--kv-cache-memory-bytes", "16M", "--no-spare-workers")
# Minutes of work, of which a test waits for only the first moments.
ENDLESS = {"prompt": [[5]] * 4, "n": 1024, "max_tokens": 990, "ignore_eos": True}


def open_endless_stream(server):
    stream = server.client.completions.create(model="", prompt="", stream=True, extra_body=ENDLESS)
    next(stream)
    return stream


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_the_engine(server, stream):
    body = json.dumps(ENDLESS | {"stream": stream})
    head = "POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as client:
        start = len(server.log)
        client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        start += server.wait_for_log(r"Waiting: \d{4} reqs", start).end()
    server.wait_for_log(IDLE, start)
    waiting = {int(count) for count in re.findall(r"Waiting: (\d+)", server.log[start:])}
    assert not waiting & set(range(1, 2000)), "The requests were served, not aborted."


def test_an_idle_server_stops_logging_until_the_next_request(caplog):
    caplog.set_level(logging.INFO, "llmkit")
    replica = Mock()
    engine = Mock(replicas=[replica], device_type="cpu")

    def set_load(running, tokens):
        counters = Counters(generated_tokens=tokens)
        replica.stats.return_value = EngineStats(
            running=running, waiting=0, cache_usage=0, prefix_hit_rate=None, counters=counters
        )

    async def serve_twice():
        log = StatsLog(engine, interval=10)
        for tokens in (0, 50):
            set_load(1, tokens)
            log.wake()
            await asyncio.sleep(25)
            set_load(0, tokens + 50)
            await asyncio.sleep(1000)

    with virtual_time() as loop:
        loop.run_until_complete(serve_twice())
    lines = re.findall(r"generation throughput: (\S+) tokens/s, Running: (\d)", caplog.text)
    assert lines == [("0.0", "1"), ("0.0", "1"), ("5.0", "0"), ("0.0", "0")] * 2


def test_the_statistics_line_has_vllms_shape():
    now = Counters(computed_prompt_tokens=8224, generated_tokens=960, preemptions=3)
    stats = EngineStats(
        running=4, waiting=0, cache_usage=0.031, prefix_hit_rate=0.402, counters=now
    )
    assert format_line(stats, Counters(computed_prompt_tokens=100, preemptions=1), 10, "cuda") == (
        "Engine 000: Avg prompt throughput: 812.4 tokens/s, Avg generation throughput: 96.0 "
        "tokens/s, Running: 4 reqs, Waiting: 0 reqs, Preemptions: 2, GPU KV cache usage: 3.1%, "
        "Prefix cache hit rate: 40.2%"
    )


def test_the_host_never_loads_torch(server, chat, complete):
    chat(logprobs=True)
    complete(echo=True, logprobs=1)

    def has_torch(process):
        return any("libtorch" in region.path for region in process.memory_maps())

    assert not has_torch(psutil.Process(server.process.pid))
    assert any(has_torch(worker) for worker in server.workers())


def test_sigterm_tells_open_streams_and_leaves_nothing(tiny_model):
    with serve(tiny_model, *SMALL, "--spare-workers", "--hf-token", "hf_very_secret") as server:
        stream, workers = open_endless_stream(server), server.processes()
        server.process.terminate()
        with pytest.raises(openai.APIError) as told:
            list(stream)
        assert told.value.body["code"] == 503
        assert server.process.wait() == 0
        assert all(has_ended(worker) for worker in workers)
        assert "Traceback" not in server.log
        assert "hf_very_secret" not in server.log


def begin_drain(server):
    server.process.terminate()
    wait_until(lambda: server.http.get("/status").json()["state"] == "draining", "the drain")


def test_a_drain_refuses_new_requests_and_finishes_open_ones(tiny_model):
    with serve(tiny_model, *SMALL, "--shutdown-timeout", 3600, "--step-timeout", 600) as server:
        [worker] = server.workers()
        worker.suspend()
        body = {"max_tokens": 20, "ignore_eos": True, "stream_options": {"include_usage": True}}
        stream = server.client.completions.create(
            model="", prompt="a", stream=True, extra_body=body
        )
        begin_drain(server)
        assert server.http.get("/health").status_code == 200
        late = server.http.post("/v1/completions", json={"prompt": "a", "stream": True})
        for refused in (late, server.http.get("/ready")):
            assert (refused.status_code, "retry-after" in refused.headers) == (503, True)
        worker.resume()
        assert list(stream)[-1].usage.completion_tokens == 20
        assert server.process.wait(60) == 0
        assert has_ended(worker)
        assert "Traceback" not in server.log


@pytest.mark.full
@pytest.mark.parametrize(("timeout", "signal_again"), [(1, False), (3600, True)])
def test_a_drain_ends_at_its_timeout_or_a_second_signal(tiny_model, timeout, signal_again):
    with serve(tiny_model, *SMALL, "--shutdown-timeout", timeout) as server:
        stream, workers = open_endless_stream(server), server.processes()
        server.process.terminate()
        server.wait_for_log("Draining")
        if signal_again:
            server.process.terminate()
        with pytest.raises(openai.APIError) as told:
            list(stream)
        assert told.value.body["code"] == 503
        assert server.process.wait(60) == 0
        assert all(has_ended(worker) for worker in workers)


@contextlib.contextmanager
def stalled_hub(tiny_model, tmp_path):
    """Yields a child's environment, and an event that is set when it asks for the weights."""
    asked, released = threading.Event(), threading.Event()

    class Stall(list):
        def append(self, name):
            if name.endswith(".safetensors"):
                asked.set()
                released.wait()

    with FakeHub() as hub:
        hub.publish(tiny_model)
        hub.downloads, hub.handle_error = Stall(), lambda *_: None
        places = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
        env = os.environ | places | {"HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        try:
            yield env, asked
        finally:
            released.set()
            hub.shutdown()


def test_sigterm_during_a_download_ends_cleanly(tiny_model, tmp_path):
    with (
        stalled_hub(tiny_model, tmp_path) as (env, asked),
        launch(MODEL, *SMALL, env=env) as server,
    ):
        assert asked.wait(60), server.log
        assert list(tmp_path.rglob("*.incomplete"))
        assert server.stop() == 0
        assert "Traceback" not in server.log
    assert not list(tmp_path.rglob("*.incomplete"))


@pytest.mark.full
def test_ctrl_c_ends_the_download_of_any_command(tiny_model, tmp_path):
    with stalled_hub(tiny_model, tmp_path) as (env, asked):
        process = subprocess.Popen([*LLMKIT, "run", MODEL, "-p", "Hello"], env=env)
        try:
            assert asked.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert not list(tmp_path.rglob("*.incomplete"))


def test_sigint_during_the_start_ends_cleanly(tiny_model):
    with launch(tiny_model, *SMALL) as server:
        workers = wait_until(server.workers, "a worker")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait() == 0
        assert all(has_ended(worker) for worker in workers)
        assert "Traceback" not in server.log


def test_an_engine_that_fails_ends_the_server_with_one_line(tiny_model):
    with serve(tiny_model, *SMALL, "--max-restarts", 0) as server:
        stream = open_endless_stream(server)
        server.workers()[0].kill()
        with pytest.raises(openai.APIError) as told:
            list(stream)
        assert told.value.body["code"] >= 500
        assert server.process.wait() == 1
        assert server.log.splitlines()[-1].startswith("llmkit: error: ")
        assert "Traceback" not in server.log


def test_a_claimed_port_refuses_clients_and_other_servers():
    with port.claim("127.0.0.1", 0) as first:
        address = first.getsockname()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with pytest.raises(ConfigError, match=r"already in use.*--port"):
            port.claim(*address)


def test_a_port_can_be_claimed_right_after_its_server_ends():
    with port.claim("127.0.0.1", 0) as first:
        port.listen(first)
        address = first.getsockname()
        with socket.create_connection(address):
            first.accept()[0].close()
    with port.claim(*address) as second:
        port.listen(second)
        assert second.getsockname() == address
