"""The server probe, against servers that fail or misbehave."""

import asyncio
import shutil
import ssl
import subprocess
from contextlib import closing, suppress

import pytest
import uvloop

from llmkit.bench.load.http import describe_network_error
from llmkit.bench.options.serve import BenchConfig
from llmkit.bench.serve.target import probe_for
from llmkit.errors import ConfigError
from llmkit.util import server_probe
from llmkit.util.server_probe import ProbeReply, ReportedIncident

OK = b"HTTP/1.1 200 OK\r\n\r\n"


def ask(question, answer, *, then=b"", tls=None, timeout=30, **options):
    """Run `question(probe)` against a server that sends `answer`, and then repeats `then`."""

    async def handle(reader, writer):
        with closing(writer), suppress(ConnectionError):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(answer)
            while then and not writer.is_closing():
                writer.write(then)
                await asyncio.sleep(0.01)

    async def main():
        async with await asyncio.start_server(handle, "127.0.0.1", ssl=tls) as server:
            url = f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            config = BenchConfig.from_options({"base_url": url, **options})
            return await question(probe_for(config, timeout))

    return uvloop.run(main())


def get(probe):
    return probe.get("/v1/models")


def test_a_redirect_is_not_followed():
    assert ask(get, b"HTTP/1.1 302 Found\r\nLocation: /other\r\n\r\n").status == 302


def test_an_endless_body_is_cut_off(monkeypatch):
    monkeypatch.setattr(server_probe, "_MAX_BODY_BYTES", 100)
    assert len(ask(get, OK, then=b"x" * 60).body) > 100


def test_the_timeout_covers_the_whole_request_and_does_not_mean_death():
    with pytest.raises(TimeoutError):
        ask(get, OK, then=b" ", timeout=0.1)
    assert ask(lambda probe: probe.is_alive(), OK, then=b" ", timeout=0.1)


@pytest.mark.parametrize("answer", [b"", b"SSH-2.0\r\n\r\n"])
def test_a_server_that_does_not_speak_http_is_present_but_not_alive(answer):
    with pytest.raises(ConnectionError):
        ask(get, answer)
    assert ask(lambda probe: probe.accepts_connections(), answer)
    assert not ask(lambda probe: probe.is_alive(), answer)
    assert not ask(lambda probe: probe.is_ready(), answer)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_is_verified_unless_told_otherwise(tmp_path):
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=mock -out own.pem -keyout own.pem"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "own.pem")
    with pytest.raises(ssl.SSLError) as raised:
        ask(get, OK, tls=tls)
    assert "--insecure" in describe_network_error(raised.value)
    sized = b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc"
    assert ask(get, sized, tls=tls, insecure=True) == (200, b"abc")


def test_an_address_that_cannot_exist_is_refused():
    with pytest.raises(ConfigError, match="is not a server's URL"):
        probe_for(BenchConfig.from_options({"host": "127.0.0.999"}), 1)


@pytest.mark.parametrize("body", [b"", b"\xff", b"[1]", b'{"data": 5, "workers": [1]}'])
def test_a_body_of_another_shape_lists_nothing(body):
    reply = ProbeReply(200, body)
    assert reply.model_cards() == reply.incidents() == reply.worker_pids() == []


def test_a_status_is_read_without_its_malformed_entries():
    reply = ProbeReply(200, b'{"workers": [{"pid": 7}, {}], "incidents": [{"id": 1}, {}, 2]}')
    assert reply.worker_pids() == [7]
    assert reply.incidents() == [ReportedIncident(id="1", kind="", cause="", dump=None)]
