"""`llmkit chat` and `llmkit complete`, against a mock server."""

import io
import re
import signal
import socket
import subprocess

import pytest

from llmkit.cli import main
from tests.support.mock_server import mock_server
from tests.support.servers import LLMKIT, serve


@pytest.fixture
def ask(capsys, monkeypatch):
    """Run a command with these lines as its input, and return its status, stdout and stderr."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(command, url, *flags, lines=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        return main([command, "--url", url, *flags]), *capsys.readouterr()

    return run


@pytest.fixture
def server():
    with mock_server(ttft=0, itl=0) as running:
        running.base = f"{running.url}/v1"
        yield running


def test_a_chat_keeps_its_conversation_but_not_the_reasoning(ask, server, monkeypatch):
    monkeypatch.setattr("tests.support.mock_server.WORDS", ("é",))
    server.behaviour.reasoning_tokens = 14
    server.behaviour.split = server.behaviour.comments = True
    status, out, err = ask("chat", server.base, "--system-prompt", "Hush", lines="a\n\nb\n")
    assert (status, err) == (0, "")
    assert out.startswith("Using model: mock\n")
    assert out.count(f"<think>\n{'é' * 14}\n</think>\néé\n") == 2
    turns = [(each["role"], each["content"]) for each in server.served[-1].body["messages"]]
    assert turns == [("system", "Hush"), ("user", "a"), ("assistant", "éé"), ("user", "b")]


def test_a_quick_completion_with_its_statistics(ask, server):
    flags = ("-q", "a", "--max-tokens", "3", "--stats", "--model-name", "other")
    status, out, _ = ask("complete", server.base + "/", *flags)
    [served] = server.served
    assert (status, served.body["model"], served.body["prompt"]) == (0, "other", "a")
    stats = r"TTFT: [\d.]+ ms\nTPS:  [\d.]+ tokens/s \(3 tokens in [\d.]+s\)\n"
    assert re.fullmatch(f"Using model: other\n{served.text}\n{stats}", out)


def test_the_servers_text_cannot_control_the_terminal(ask, server, monkeypatch):
    monkeypatch.setattr("tests.support.mock_server.WORDS", ("\x1b[2J\r\tb\n",))
    server.behaviour.model = "m\x1b]0;title\x07"
    _, out, _ = ask("complete", server.base, "-q", "a", "--max-tokens", "1")
    assert out == "Using model: m\\x1b]0;title\\x07\n\\x1b[2J\\r\tb\n\n"


def test_the_key_comes_from_the_flag_or_the_variable(ask, server, monkeypatch):
    server.behaviour.api_key = "the-right-key"
    monkeypatch.setenv("OPENAI_API_KEY", "the-right-key")
    assert ask("chat", server.base, "-q", "a")[0] == 0
    status, _, err = ask("chat", server.base, "-q", "a", "--api-key", "the-wrong-key")
    assert status == 2
    assert "wants a key (HTTP 401" in err
    assert "the-wrong-key" not in err


@pytest.mark.parametrize(
    ("failure", "complaint"),
    [
        ("http", "answered HTTP 500: <b>Out of order</b>."),
        ("error_event", "incomplete. Error event: The engine fell over."),
        ("cut", "incomplete. The connection failed"),
        ("no_finish", "ended without a finish reason"),
        ("garbage", "An event cannot be read"),
        ("abort", "The finish reason is abort"),
    ],
)
def test_a_failed_turn_is_reported_and_left_out(ask, server, failure, complaint):
    server.behaviour.fail_every, server.behaviour.failure = 2, failure
    status, _, err = ask("chat", server.base, lines="a\nb\nc\n")
    [line] = err.splitlines()
    assert status == 1
    assert complaint in line
    assert [each["content"] for each in server.served[-1].body["messages"][::2]] == ["a", "c"]


def test_a_server_that_is_not_there(ask):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}/v1"
        status, out, err = ask("chat", f"http://me:hunter2@{address}", "-q", "a")
    assert (status, out) == (1, "")
    assert f"http://{address} does not answer (Connection refused)" in err


def test_a_url_that_cannot_work(ask, server):
    assert "--url ends in /v1" in ask("chat", server.url, "-q", "a")[2]
    for url in (server.base.removeprefix("http://"), "http://", f"{server.base}?key=hunter2"):
        status, _, err = ask("chat", url, "-q", "a")
        assert status == 2
        assert "--url must be a server's base URL" in err


@pytest.mark.full
def test_ctrl_c_ends_a_stream_quietly(server):
    server.behaviour.itl = 0.05
    command = [*LLMKIT, "complete", "--url", server.base, "-q", "a", "--max-tokens", "2000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        assert process.stdout.read(1) == b" "
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=30)
    assert (process.returncode, out[-1:], err) == (130, b"\n", b"")


@pytest.mark.full
@pytest.mark.parametrize("command", ["chat", "complete"])
def test_against_llmkit(ask, tiny_model, command):
    flags = ("--no-spare-workers", "--num-gpu-blocks-override", 64, "--kv-cache-dtype", "bfloat16")
    limit = ("--override-generation-config.max_new_tokens", 4, "--load-format", "fastsafetensors")
    with serve(tiny_model, *flags, *limit, "--dtype", "bfloat16") as real:
        status, out, err = ask(
            command, str(real.http.base_url.join("/v1")), "--stats", lines="a\nb\n"
        )
    assert (status, err, out.count("tokens/s")) == (0, "", 2)
