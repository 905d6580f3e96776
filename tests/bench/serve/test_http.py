"""The HTTP client, against servers that frame their answers in each allowed way."""

import asyncio
import shutil
import ssl
import subprocess
from contextlib import closing

import pytest
import uvloop

from llmkit.bench.load.http import HttpResponse, StreamingClient, describe_network_error
from llmkit.bench.load.messages import Endpoint

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n"
SIZED = OK + b"Content-Length: 3\r\n\r\nabc"


def exchange(answer, *, times=1, tls=None, proxy=False, **route):
    """The bodies, the requests' heads, and how many connections were made."""
    heads, connections = [], []

    async def handle(reader, writer):
        connections.append(writer)
        with closing(writer):
            if tls and proxy:
                heads.append(await reader.readuntil(b"\r\n\r\n"))
                writer.write(OK + b"\r\n")
                await writer.start_tls(tls)
            for _ in range(times):
                heads.append(await reader.readuntil(b"\r\n\r\n"))
                for byte in answer:
                    writer.write(bytes([byte]))
                    await asyncio.sleep(0)

    async def main():
        async with await asyncio.start_server(handle, "127.0.0.1", ssl=None if proxy else tls) as s:
            address = f"127.0.0.1:{s.sockets[0].getsockname()[1]}"
            url = f"{'https' if tls else 'http'}://{address}/a b"
            via = f"http://me:pw@{address}" if proxy else None
            responses = [HttpResponse() for _ in range(times)]
            with closing(
                StreamingClient(Endpoint(url=url, headers={}, proxy=via, **route))
            ) as client:
                for response in responses:
                    await client.post(b"", "id", response)
        return [bytes(response.body) for response in responses]

    return uvloop.run(main()), heads, len(connections)


@pytest.mark.parametrize(
    "answer", [SIZED, CHUNKED + b"0\r\n\r\n", b"HTTP/1.1 100 Continue\r\n\r\n" + SIZED]
)
def test_a_framed_body_leaves_its_connection_for_the_next_request(answer):
    bodies, heads, connections = exchange(answer, times=2)
    assert (bodies, connections) == ([b"abc", b"abc"], 1)
    assert heads[0].startswith(b"POST /a%20b HTTP/1.1\r\n")


def test_a_body_with_no_framing_ends_with_its_connection():
    assert exchange(b"HTTP/1.0 200 OK\r\n\r\nabc")[0] == [b"abc"]


@pytest.mark.parametrize("answer", [b"", CHUNKED, SIZED[:-1], b"SSH-2.0\r\n"])
def test_an_answer_that_is_cut_or_is_not_http_is_an_error(answer):
    with pytest.raises(ConnectionError):
        exchange(answer)


def test_a_proxy_gets_the_whole_url_and_its_login():
    [head] = exchange(SIZED, proxy=True)[1]
    assert head.startswith(b"POST http://127.0.0.1:")
    assert b"Proxy-Authorization: Basic bWU6cHc=" in head


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_is_verified_unless_told_otherwise_and_goes_through_a_proxy(tmp_path):
    pem = tmp_path / "own.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=mock -out own.pem -keyout own.pem"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with pytest.raises(ssl.SSLError) as raised:
        exchange(SIZED, tls=tls)
    assert "--insecure" in describe_network_error(raised.value)
    assert exchange(SIZED, tls=tls, verify_tls=False, times=2)[::2] == ([b"abc"] * 2, 1)
    bodies, (tunnel, inner), _ = exchange(SIZED, tls=tls, verify_tls=False, proxy=True)
    assert (bodies, tunnel[:8], b"Proxy" in inner) == ([b"abc"], b"CONNECT ", False)
