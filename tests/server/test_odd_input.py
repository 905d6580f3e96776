"""Whatever a client sends, there is no 5xx, no restart, and no block left held."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.crowd import http_request

MESSAGES = [{"role": "user", "content": "hello"}]
PLAIN = {
    "/v1/completions": {"prompt": "the rain", "max_tokens": 3},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 3},
    "/v1/responses": {"input": MESSAGES, "max_output_tokens": 3},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 3},
    "/v1/messages/count_tokens": {"messages": MESSAGES},
    "/tokenize": {"messages": MESSAGES},
    "/detokenize": {"tokens": [5]},
}
NUMBERS = [0, 1, -1, 2, 503, 2**31, 2**63, -(2**64), 10**400, 5e-324, 1e-9, 1e308, float("nan")]
TEXTS = ["", " ", "a", "\x00", "\ud83d", "\ufffd\u202e😀", "{{ 1 / 0 }}", "(", "5", "-1", "9" * 30]
JUNK = st.recursive(
    st.sampled_from([None, True, False, *NUMBERS, *TEXTS]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from([*TEXTS, "role", "content", "type"]), inner, max_size=2)
    ),
    max_leaves=4,
)


def shaped_like(schema, components):
    """Odd values of the type that the document gives, so that they get past the parser."""

    def inner(part):
        return st.deferred(lambda: shaped_like(part, components))

    if "$ref" in schema:
        return inner(components[schema["$ref"].rpartition("/")[2]])
    if "anyOf" in schema:
        return st.one_of(map(inner, schema["anyOf"]))
    if "enum" in schema:
        return st.sampled_from(schema["enum"])
    if "properties" in schema:
        fields = {name: inner(part) for name, part in schema["properties"].items()}
        required = {name: fields.pop(name) for name in schema.get("required", ())}
        return st.fixed_dictionaries(required, optional=fields)
    if "items" in schema:
        return st.lists(inner(schema["items"]), max_size=3)
    kinds = {"string": TEXTS, "integer": NUMBERS[:9], "number": NUMBERS, "boolean": [True, False]}
    return st.sampled_from(kinds[schema["type"]]) if schema.get("type") in kinds else JUNK


@pytest.fixture(autouse=True)
def _no_harm(server):
    yield
    server.wait_until_idle()
    assert server.metrics()["llmkit:restarts_total"] == 0
    assert server.http.get("/status").json()["incidents"] == []


@pytest.mark.parametrize("examples", [50, pytest.param(1500, marks=pytest.mark.full)])
@pytest.mark.parametrize("path", PLAIN)
def test_odd_values_in_the_documented_fields(server, path, examples):
    document = server.http.get("/openapi.json").json()
    components = document["components"]["schemas"]
    content = document["paths"][path]["post"]["requestBody"]["content"]
    name = content["application/json"]["schema"]["$ref"].rpartition("/")[2]
    changes = [
        st.tuples(st.just(field), shaped_like(schema, components) | JUNK)
        for field, schema in components[name]["properties"].items()
    ]

    @settings(max_examples=examples)
    @given(st.lists(st.one_of(changes), min_size=1, max_size=3))
    def check(fields):
        body = json.dumps(PLAIN[path] | dict(fields))
        reply = server.http.post(path, content=body, headers={"content-type": "application/json"})
        assert reply.status_code in (200, 400, 404), reply.text
        assert 'data: {"error"' not in reply.text and "event: error" not in reply.text

    check()


def test_repeated_request_ids_and_clients_that_hang_up(server, complete):
    request = http_request({"prompt": "a", "request_id": "same", "max_tokens": 500, "stream": True})
    for sent in (5, len(request) - 5, len(request), len(request)):
        with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as client:
            client.sendall(request[:sent])
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: complete(request_id="same"), range(8)))
    assert len({(reply.id, reply.choices[0].text) for reply in replies}) == 1
