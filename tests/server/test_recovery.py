"""What clients and orchestrators see while workers fail."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from tests.support.servers import serve, wait_until

SMALL = ("--kv-cache-memory-bytes", "16M", "--no-spare-workers")
POISON = 499
PLAIN = {"prompt": [5, 6], "temperature": 0, "ignore_eos": True, "logit_bias": {POISON: -100}}


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("--recovery-queue-timeout", 1.5, "--inject-fault", f"nan:token={POISON}")
    with serve(tiny_model, *SMALL, *flags) as running:
        yield running
        assert "Traceback" not in running.log


def status(server):
    return server.http.get("/status").json()


def post(server, **fields):
    return server.http.post("/v1/completions", json=PLAIN | fields)


def events(lines):
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def text_of(lines):
    return "".join(event["choices"][0]["text"] for event in events(lines))


@contextmanager
def stalled_recovery(server):
    """Kills the worker, and holds its successor still before it has loaded."""
    [old] = status(server)["workers"]
    os.kill(old["pid"], signal.SIGKILL)
    [new] = wait_until(
        lambda: [each for each in status(server)["workers"] if each["pid"] != old["pid"]],
        "a new worker",
    )
    os.kill(new["pid"], signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(new["pid"], signal.SIGCONT)


def test_the_probes_of_a_ready_server(server):
    assert [server.http.get(route).status_code for route in ("/health", "/ready")] == [200, 200]
    seen = status(server)
    assert (list(seen), seen["state"]) == (["state", "workers", "standby", "incidents"], "ready")
    [worker] = seen["workers"]
    assert list(worker) == ["rank", "pid", "phase", "replica"]
    assert [worker["pid"]] == [each.pid for each in server.workers()]


def test_a_recovery_as_clients_see_it(server):
    body = PLAIN | {"max_tokens": 2000, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as stream:
        lines = stream.iter_lines()
        seen = [next(lines)]
        with stalled_recovery(server), ThreadPoolExecutor() as pool:
            assert status(server)["state"] == "recovering"
            assert server.http.get("/health").status_code == 200
            late = pool.map(lambda stream: post(server, stream=stream), [False, True])
            for refused in (server.http.get("/ready"), *late):
                assert (refused.status_code, refused.json()["error"]["code"]) == (503, 503)
                assert int(refused.headers["retry-after"]) > 0
            while seen.count(": keep-alive") < 2:
                seen.append(next(lines))
        seen += lines
    assert text_of(seen) == post(server, max_tokens=2000).json()["choices"][0]["text"]
    assert server.http.get("/ready").status_code == 200
    fields = ["id", "kind", "rank", "cause", "dump", "replica", "time", "conclusion"]
    assert list(status(server)["incidents"][-1]) == fields


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_names_its_incident_and_the_incident_its_request(server, stream):
    reply = post(server, prompt=[[5], [POISON]], stream=stream, request_id=f"a\x1b\n{stream}")
    error = (events(reply.text.splitlines())[-1] if stream else reply.json())["error"]
    incident = status(server)["incidents"][-1]
    assert (error["code"], error["incident_id"]) == (500, incident["id"])
    assert incident["id"] in error["message"]
    assert f"cmpl-a%1B%0A{stream}-1" in incident["cause"]


def test_the_sdk_does_not_retry_a_request_that_caused_a_failure(server):
    before = len(status(server)["incidents"])
    with pytest.raises(openai.InternalServerError):
        server.client.with_options(max_retries=2).completions.create(model="", prompt=[POISON])
    assert len(status(server)["incidents"]) == before + 1


@pytest.mark.full
def test_a_stream_that_arrives_in_a_recovery_is_served_after_it(tiny_model):
    with serve(tiny_model, *SMALL, "--log-stats-interval", 0.05) as server:
        with ThreadPoolExecutor() as pool, stalled_recovery(server):
            late = pool.submit(post, server, stream=True)
            server.wait_for_log("Waiting: 1 reqs")
        lines = late.result().text.splitlines()
        assert text_of(lines) == post(server).json()["choices"][0]["text"]


@pytest.mark.full
def test_an_isolated_faulty_request_is_not_to_be_retried(tiny_model):
    with serve(tiny_model, *SMALL, "--inject-fault", f"raise:token={POISON}") as server:
        reply = post(server, prompt=[POISON], request_id="faulty")
        assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
        assert reply.json()["error"]["incident_id"] in reply.json()["error"]["message"]
        server.wait_for_log("'cmpl-faulty' fails alone")

        incidents = server.http.get("/status").json()["incidents"]
        refused = post(server, prompt=[POISON], seed=123)
        assert (refused.status_code, refused.headers["x-should-retry"]) == (500, "false")
        assert refused.json()["error"]["incident_id"] == incidents[-1]["id"]
        assert len(server.http.get("/status").json()["incidents"]) == len(incidents) == 2
        (entry,) = server.http.get("/blocklist").json()["blocked"]
        assert 0 < entry.pop("expires_in") <= 3600
        known = {"incident_id": incidents[-1]["id"], "request_id": "cmpl-faulty"}
        assert entry == known | {"prompt_tokens": 1, "refusals": 1}

        assert server.http.post("/reset_blocklist").json() == {"success": True}
        assert server.http.get("/blocklist").json() == {"blocked": []}
        assert "makes the worker fail" in post(server, prompt=[POISON]).json()["error"]["message"]
