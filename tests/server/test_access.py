"""A server as it would face a network: keys, TLS, CORS, a root path and JSON logs."""

import contextlib
import json
import os
import re
import resource
import socket
import ssl
import subprocess

import httpx
import openai
import pytest

from llmkit import ConfigError
from llmkit.config.server import AccessConfig
from llmkit.server import access
from llmkit.server.transport import port
from tests.server.test_connections import GET, against
from tests.support.crowd import read_to_end
from tests.support.servers import launch, serve, wait_until

KEYS = ("first-hunter2", "second-hunter2")
KEYED = {"authorization": f"Bearer {KEYS[1]}"}
ORIGIN = "https://app.example"
POISON = 499
SMALL = ("--kv-cache-memory-bytes", "16M", "--no-spare-workers")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a self-signed certificate."""
    folder = tmp_path_factory.mktemp("access")
    request = """openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test
    -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"""
    subprocess.run(request.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def server(tiny_model, folder):
    options = {
        "api-key": KEYS,
        "ssl-certfile": f"{folder}/cert.pem",
        "ssl-keyfile": f"{folder}/key.pem",
        "allowed-origins": [ORIGIN],
        "root-path": "llm/",
        "enable-request-id-headers": True,
        "enable-log-requests": True,
        "log-format": "json",
        "uvicorn-log-level": "trace",
        "disable-access-log-for-endpoints": "/health, /metrics",
        "dump-dir": f"{folder}/dumps",
        "inject-fault": f"nan:token={POISON}",
        "swap-space": 4,
    }
    (folder / "serve.yaml").write_text(json.dumps(options))
    with serve(
        tiny_model,
        *SMALL,
        *("--config", folder / "serve.yaml"),
        verify=ssl.create_default_context(cafile=folder / "cert.pem"),
        env=os.environ | {"VLLM_API_KEY": "variable-hunter2"},
    ) as running:
        yield running


def complete(server, headers=None, **fields):
    body = {"prompt": [5], "max_tokens": 2, "logit_bias": {POISON: -100}} | fields
    return server.http.post("/v1/completions", json=body, headers=KEYED | (headers or {}))


def test_only_probes_and_metrics_need_no_key(server):
    paths = server.http.get("/openapi.json", headers=KEYED).json()["paths"]
    calls = [(verb, path) for path, verbs in paths.items() for verb in verbs]
    for root in ("", "/llm"):
        statuses = {
            (verb, path): server.http.request(verb, root + path).status_code
            for verb, path in [*calls, ("get", "/openapi.json")]
        }
        passed = {path for (_, path), status in statuses.items() if status != 401}
        assert passed == {"/health", "/ready", "/ping", "/metrics"}
        assert set(statuses.values()) == {200, 401}
    assert {path for verb, path in calls if not paths[path][verb]["security"]} == passed


def test_any_listed_key_passes_and_no_other(server):
    for key in KEYS:
        assert server.client.with_options(api_key=key).models.list().data
    for key in (KEYS[0][:-1], KEYS[0] + "x", "variable-hunter2"):
        with pytest.raises(openai.AuthenticationError, match="Authorization: Bearer"):
            server.client.with_options(api_key=key).models.list()
    for value in (KEYS[0], f"Basic {KEYS[0]}", "Bearer", b"Bearer \xff"):
        reply = server.http.get("/v1/models", headers={"authorization": value})
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")


def test_keys_reach_no_log_dump_or_worker(server, folder):
    assert complete(server, prompt=[POISON]).status_code == 500
    assert server.metrics()["llmkit:incidents_total non-finite"] >= 1
    server.http.get(f"/version?key={KEYS[0]}")
    dumps = wait_until(lambda: list(folder.glob("dumps/*.llmdump")), "a dump")
    texts = [server.log, server.http.get("/server_info", headers=KEYED).text]
    texts += [dump.read_text(errors="replace") for dump in dumps]
    texts += [str((worker.environ(), worker.cmdline())) for worker in server.processes()]
    assert not [text for text in texts if "hunter2" in text]


def test_cors_is_for_the_listed_origins(server):
    def preflight(origin):
        asked = {"access-control-request-method": "POST", "origin": origin}
        asked["access-control-request-headers"] = "authorization,content-type"
        return server.http.options("/v1/completions", headers=asked)

    assert preflight(ORIGIN).headers["access-control-allow-origin"] == ORIGIN
    assert "access-control-allow-origin" not in preflight("https://other.example").headers
    refused = server.http.get("/v1/models", headers={"origin": ORIGIN})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, ORIGIN)


def test_the_header_has_the_id_of_the_reply(server):
    reply = complete(server)
    assert reply.json()["id"] == f"cmpl-{reply.headers['x-request-id']}"
    given = complete(server, {"x-request-id": "mine"}, request_id="other", stream=True)
    assert (given.headers["x-request-id"], '"cmpl-mine"' in given.text) == ("mine", True)
    assert complete(server, request_id="a\r\nb: é").headers["x-request-id"] == "a%0D%0Ab:%20%C3%A9"
    assert server.http.get("/nowhere").headers["x-request-id"]


def test_every_log_line_is_json_and_holds_no_prompt(server):
    complete(server, prompt="my diary", request_id="logged", top_k=3)
    server.wait_for_log("'logged' ended.*\n")
    entries = [json.loads(line) for line in server.log.split("\n")[:-1]]
    arrival, end = (entry for entry in entries if entry.get("request_id") == "logged")
    assert (arrival["params"], end["status"]) == ({"top_k": 3, "max_tokens": 2}, 200)
    assert entries[0]["message"].startswith("--swap-space has no effect")
    paths = {entry.get("path") for entry in entries}
    assert ("/v1/completions" in paths, "/health" in paths) == (True, False)
    assert "diary" not in server.log


def test_plain_http_on_the_tls_port_is_dropped_quietly(server):
    with pytest.raises(httpx.TransportError):
        server.http.get(server.url.replace("https", "http") + "/health")
    assert server.http.get("/health").status_code == 200
    assert not re.search(r'"level": "ERROR", "logger": "(asyncio|uvicorn)', server.log)


def test_a_client_certificate_can_be_required(folder):
    cert, key = f"{folder}/cert.pem", f"{folder}/key.pem"
    config = AccessConfig(ssl_certfile=cert, ssl_keyfile=key, ssl_ca_certs=cert, ssl_cert_reqs=2)
    context = ssl.create_default_context(cafile=cert)

    def client(connect, routes):
        def get(path):
            with context.wrap_socket(connect(), server_hostname="127.0.0.1") as connection:
                connection.sendall(GET % path)
                return read_to_end(connection)

        with contextlib.suppress(OSError):
            get(b"/without")
        context.load_cert_chain(cert, key)
        assert get(b"/with").endswith(b"done")
        return routes.paths

    assert against(client, tls=access.tls_context(config)) == ["/with"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"ssl_keyfile": "key.pem"}, "need --ssl-certfile"),
        ({"ssl_certfile": "cert.pem"}, "unencrypted key"),
        ({"ssl_certfile": "cert.pem", "ssl_keyfile": "none.pem"}, "--ssl-keyfile must be the path"),
        ({"ssl_certfile": "cert.pem", "ssl_cert_reqs": 2}, "needs --ssl-ca-certs"),
        ({"ssl_certfile": "cert.pem", "ssl_keyfile": "key.pem", "ssl_ciphers": "no"}, "cipher"),
        ({"api_key": ["a", " "]}, "is empty"),
    ],
)
def test_mistakes(folder, monkeypatch, options, complaint):
    monkeypatch.chdir(folder)
    with pytest.raises(ConfigError, match=complaint):
        access.tls_context(AccessConfig(**options))


@pytest.mark.parametrize(
    ("address", "keys", "in_container", "remedy"),
    [
        ("127.0.0.1", None, False, None),
        ("::ffff:127.0.0.1", None, False, None),
        ("::1", ["a"], True, "--host"),
        ("0.0.0.0", None, True, "--api-key"),
        ("192.0.2.1", None, False, "--api-key"),
        ("::", ["a"], True, None),
    ],
)
def test_warnings_about_the_address(address, keys, in_container, remedy):
    text = access.address_warning(address, AccessConfig(api_key=keys), in_container=in_container)
    assert remedy in text if remedy else text is None


def test_only_an_abandoned_unix_socket_is_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind("s")
    (tmp_path / "notes").write_text("keep")
    with port.claim_path("s"):
        for taken in ("s", "notes"):
            with pytest.raises(ConfigError, match="already in use"), port.claim_path(taken):
                pass
    assert [path.read_text() for path in tmp_path.iterdir()] == ["keep"]


def test_a_unix_socket_with_the_key_in_the_environment(tiny_model, tmp_path, monkeypatch):
    def usual_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 2048))

    env = os.environ | {"VLLM_API_KEY": f"{KEYS[1]}\n"}
    monkeypatch.chdir(tmp_path)
    with launch(tiny_model, *SMALL, "--uds", "s", env=env, preexec_fn=usual_limit) as server:
        server.wait_for_log("Serving .* at unix:s")
        with httpx.Client(transport=httpx.HTTPTransport(uds="s"), base_url="http://test") as http:
            assert http.get("/v1/models").status_code == 401
            assert http.get("/v1/models", headers=KEYED).status_code == 200
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (2048, 2048)
    assert not (tmp_path / "s").exists()
