import json
import warnings

import pytest

from tests.support.agent import SCRIPT, SPECIAL, TEMPLATE
from tests.support.scripted import build_scripted
from tests.support.servers import serve


@pytest.fixture(autouse=True)
def _allow_the_completions_api():
    """The SDK warns that OpenAI has deprecated the route."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="session")
def server(tiny_model):
    flags = [
        *("--served-model-name", "tiny", "alias"),
        *("--max_model_len", "1k"),
        *("--kv-cache-memory-bytes", "16M"),
        *("--log-stats-interval", "0.05"),
        "--enable-prompt-tokens-details",
        "--enable-tokenizer-info-endpoint",
        "--no-spare-workers",
    ]
    with serve(tiny_model, *flags) as running:
        workers = running.workers()
        yield running
        assert running.workers() == workers, "A request harmed a worker."
        assert "Traceback" not in running.log


@pytest.fixture(scope="session")
def agent(tiny_model, tmp_path_factory):
    folder = build_scripted(tmp_path_factory.mktemp("scripted"), tiny_model, SCRIPT, SPECIAL)
    flags = [
        *("--served-model-name", "tiny", "--max-model-len", "2k", "--kv-cache-memory-bytes", "16M"),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--reasoning-parser", "qwen3", "--chat-template", TEMPLATE),
        *("--stream-interval", "2", "--enable-force-include-usage"),
        *("--trust-request-chat-template", "--no-spare-workers"),
    ]
    with serve(folder, *flags) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def complete(server):
    """Calls the SDK, greedy and past EOS unless told otherwise. Any field may be a keyword."""

    def call(prompt="the rain in spain", *, stream=False, **fields):
        body = {"temperature": 0, "ignore_eos": True} | fields
        create = server.client.completions.create
        reply = create(model="tiny", prompt=prompt, stream=stream, extra_body=body)
        return list(reply) if stream else reply

    return call


@pytest.fixture
def chat(server):
    def call(content="hello", *, stream=False, **fields):
        body = {"temperature": 0, "ignore_eos": True, "max_tokens": 12} | fields
        create = server.client.chat.completions.create
        messages = [{"role": "user", "content": content}]
        reply = create(model="tiny", messages=messages, stream=stream, extra_body=body)
        return list(reply) if stream else reply

    return call


@pytest.fixture
def post(server):
    """Sends what the SDK would refuse to: NaN, lone surrogates, wrong types."""

    def call(route, body):
        content = body if isinstance(body, bytes) else json.dumps(body)
        headers = {"content-type": "application/json"}
        return server.http.post(f"/v1/{route}", content=content, headers=headers)

    return call
