import asyncio
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from llmkit.engine.recovery.dumps.reader import read_dump
from tests.replay.logs import samples
from tests.support.crashes import FAULTY_TOKEN, SAMPLE
from tests.support.servers import LLMKIT, serve
from tests.support.virtual_time import virtual_time


class Mock(ThreadingHTTPServer):
    """Gives `faulty_reply` to the prompt with the faulty token: a status, "drop" or "hang"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faulty_reply, self.models = 200, [{"id": "first"}, {"id": "second"}]
        self.bodies, self.keys, self.closing = [], set(), threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200 if self.path == "/v1/models" else 404, {"data": self.server.models})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.keys.add(self.headers["Authorization"])
        status = self.server.faulty_reply if FAULTY_TOKEN in body["prompt"] else 200
        if status == "hang":
            self.server.closing.wait()
        elif status != "drop":
            self.answer(status if self.path == "/v1/completions" else 404, {"said": "this"})

    def answer(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock():
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_the_steps_requests_are_sent(replay_here, mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")
    result = replay_here(SAMPLE, "--against", f"{mock.url}/v1/", "--model", "second")
    assert result.returncode == 0 and "clean: the server answered 4 requests" in result.stdout
    assert mock.keys == {"Bearer sk-private"} and {b["model"] for b in mock.bodies} == {"second"}
    sent = {tuple(body["prompt"]): body for body in mock.bodies}
    arrays = read_dump(SAMPLE).arrays
    bodies = [sent[tuple(tokens.tolist())] for tokens in arrays.tokens]
    assert [body["temperature"] for body in bodies] == [0, 1, 0, 0]
    assert bodies[0]["logit_bias"] == {"7": -100, "8": -100}
    assert set(bodies[3]) == {"model", "prompt", "max_tokens", "temperature", "seed"}


def test_a_logs_shape_is_sent(replay_here, mock, tmp_path):
    (log := tmp_path / "server.log").write_text(samples.illegal_access())
    result = replay_here(log, "--against", mock.url)
    assert result.returncode == 0 and "shape only" in result.stdout
    assert sorted(len(body["prompt"]) for body in mock.bodies) == [32, 40, 51]


def test_a_dash_reads_a_log_from_stdin():
    command = [*LLMKIT, "replay", "-", "--inspect"]
    done = subprocess.run(command, input=samples.illegal_access(), capture_output=True, text=True)
    assert done.returncode == 0 and samples.ILLEGAL in done.stdout


@pytest.mark.parametrize(
    ("faulty_reply", "said"),
    [(500, 'answered 500: {"said": "this"}'), ("drop", "the connection broke")],
)
def test_a_failing_server_is_a_reproduction(replay_here, mock, faulty_reply, said):
    mock.faulty_reply = faulty_reply
    result = replay_here(SAMPLE, "--against", mock.url, "--repeat", 3, "--json")
    assert (result.returncode, result.data["verdict"]) == (1, "reproduced")
    assert said in result.data["cause"] and result.data["summary"].startswith("3 of 3 runs")


def test_a_timeout_is_a_reproduction(replay_here, mock):
    mock.faulty_reply = "hang"
    result = replay_here(SAMPLE, "--against", mock.url, "--step-timeout", 0.2)
    assert result.returncode == 1 and "no answer in 0.2 s" in result.stdout


@pytest.mark.parametrize(
    ("seconds_each", "status", "said"), [(9.9, 0, "answered 4 requests"), (10.1, 1, "no answer in")]
)
def test_a_slow_queue_that_advances_is_not_a_hang(
    replay_here, mock, monkeypatch, seconds_each, status, said
):
    turn = asyncio.Lock()

    async def answer(transport, request):
        if request.method == "POST":
            async with turn:
                await asyncio.sleep(seconds_each)
        return httpx.Response(200, json={"data": mock.models})

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", answer)
    with virtual_time() as loop:
        monkeypatch.setattr(asyncio, "run", loop.run_until_complete)
        result = replay_here(SAMPLE, "--against", mock.url, "--step-timeout", 10)
    assert result.returncode == status and said in result.stdout


def test_a_rejected_request_gives_no_verdict(refusal, mock):
    mock.faulty_reply = 400
    assert "could not be sent: the server answered 400" in refusal(SAMPLE, "--against", mock.url)


@pytest.mark.parametrize("models", [[], 5, ["name"]])
def test_a_server_without_a_model_gives_no_verdict(refusal, mock, models):
    mock.models = models
    assert "lists no model" in refusal(SAMPLE, "--against", mock.url)


def test_a_failed_connection_names_its_cause(refusal, mock):
    mock.RequestHandlerClass = lambda connection, *_: connection.sendall(b"not TLS at all")
    assert "cannot be reached (" in refusal(SAMPLE, "--against", mock.url.replace("http", "https"))


@pytest.mark.parametrize("url", ["nothing", "http://", "http://127.0.0.1:99999"])
def test_an_invalid_url_is_refused(refusal, url):
    assert "takes a URL" in refusal(SAMPLE, "--against", url)


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "verdict"), [((), "clean"), (("--inject-fault", "segfault:step=1"), "reproduced")]
)
def test_a_crash_that_llmkit_hides_from_clients_is_seen(replay_here, tiny_model, flags, verdict):
    with serve(tiny_model, *flags) as server:
        report = replay_here(SAMPLE, "--against", server.url, "--json").data
    assert report["verdict"] == verdict
    assert not flags or report["cause"].startswith("rank 0 died of SIGSEGV")
