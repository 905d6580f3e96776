"""One conversation through chat completions, Responses and Messages."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmkit.config.frontend import FrontendConfig
from llmkit.frontend.chat.parsers.formats import CALL_FORMATS
from llmkit.frontend.chat.parsers.message import ReplyFormat
from llmkit.frontend.chat.prepare import Chat
from llmkit.frontend.generation import Delta
from llmkit.frontend.inputs.prompts import Prompt
from llmkit.protocol.anthropic.wire import MessagesRequest
from llmkit.protocol.anthropic.writer import MessageWriter
from llmkit.protocol.common.writer import ReplyContext
from tests.support.agent import assemble, named_events
from tests.support.servers import LLMKIT, serve, wait_until

# It shows every part of a message, so that a difference in any of them changes the tokens.
TEMPLATE = (
    "{% for t in tools or () %}{{ t.function | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.reasoning }} {{ m.content }} "
    "{{ m.tool_call_id }}{{ m.tool_calls | default([]) | tojson }}<|im_end|>{% endfor %}"
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Now."}
USER = {"role": "user", "content": "Oslo?"}
FUNCTION = {"name": "weather", "arguments": '{"city": "Oslo"}'}
BODIES = {
    "chat/completions": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            USER,
            {
                "role": "assistant",
                "reasoning": "Hm.",
                "content": "I look.",
                "tool_calls": [{"id": "c1", "type": "function", "function": FUNCTION}],
            },
            {"role": "tool", "tool_call_id": "c1", "content": "sunny"},
        ],
        "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            USER,
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "I look."}]},
            {"type": "function_call", "call_id": "c1", **FUNCTION},
            {"type": "function_call_output", "call_id": "c1", "output": "sunny"},
        ],
        "tools": [{"type": "function", **TOOL, "parameters": SCHEMA}],
    },
    "messages": {
        "system": "Be brief.",
        "messages": [
            USER,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                    {"type": "text", "text": "I look."},
                    {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "sunny"}],
            },
        ],
        "tools": [TOOL | {"input_schema": SCHEMA}],
    },
}
FLAGS = [
    *("--chat-template", TEMPLATE, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
    *("--kv-cache-memory-bytes", "16M", "--no-spare-workers"),
]
LETTERS = list(range(300, 480))  # tokens of whole characters, so that equal text is equal tokens
POISON = 499


def body_of(route, length=30, **fields):
    limit = {"max_output_tokens" if route == "responses" else "max_tokens": length}
    return BODIES[route] | limit | {"seed": 7, "allowed_token_ids": LETTERS} | fields


def text_in(route, reply):
    assert reply.is_success, reply.text
    if reply.headers["content-type"] == "application/json":
        body = reply.json()
        if route == "chat/completions":
            return body["choices"][0]["message"]["content"]
        return (body["output"][0] if route == "responses" else body)["content"][0]["text"]
    events = [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: {")]
    if route == "chat/completions":
        return "".join(event["choices"][0]["delta"].get("content", "") for event in events)
    deltas = [event["delta"] for event in events if "delta" in event]
    return "".join(each if route == "responses" else each.get("text", "") for each in deltas)


def all_at_once(server, **fields):
    def ask(route, stream):
        reply = server.http.post(f"/v1/{route}", json=body_of(route, stream=stream, **fields))
        return text_in(route, reply)

    with ThreadPoolExecutor(6) as pool:
        return list(pool.map(ask, [*BODIES] * 2, [False] * 3 + [True] * 3))


@pytest.fixture(scope="module")
def failing(tiny_model):
    faults = f"segfault:step=40;nan:token={POISON}"
    with serve(tiny_model, *FLAGS, "--inject-fault", faults, "--api-key", "secret") as server:
        server.http.headers["x-api-key"] = "secret"
        yield server


def test_the_tokens_are_the_same_alone_together_and_through_a_crash(failing):
    through_crash = all_at_once(failing, length=120)
    [incident] = failing.http.get("/status").json()["incidents"]
    route = "chat/completions"
    alone = text_in(
        route, failing.http.post(f"/v1/{route}", json=body_of(route, 120, cache_salt="s"))
    )
    assert len(alone) == 240 and through_crash == [alone] * 6
    assert incident["kind"] == "crash"


@pytest.mark.full
def test_the_dump_of_that_crash_replays(tiny_model):
    with serve(tiny_model, *FLAGS, "--inject-fault", "segfault:step=40") as server:
        all_at_once(server, length=120)
        dump = wait_until(
            lambda: server.http.get("/status").json()["incidents"][0]["dump"], "a dump"
        )
    replay = subprocess.run([*LLMKIT, "replay", dump], capture_output=True, text=True)
    assert replay.stdout.startswith("reproduced: rank 0 died of SIGSEGV")


def test_either_header_may_carry_the_key(failing):
    def status(**headers):
        reply = failing.http.post(
            "/v1/messages/count_tokens",
            json=BODIES["messages"],
            headers={"x-api-key": ""} | {k.replace("_", "-"): v for k, v in headers.items()},
        )
        return reply.json().get("error", {}).get("type", reply.status_code)

    assert status(x_api_key="secret", authorization="Bearer other") == 200
    assert status(x_api_key="other", authorization="Bearer secret") == 200
    assert status() == status(x_api_key="other") == "authentication_error"


@pytest.mark.full
@pytest.mark.parametrize(
    ("route", "name"), [("responses", "response.in_progress"), ("messages", "ping")]
)
def test_a_silent_stream_gets_events_that_clients_count(failing, route, name):
    [worker] = failing.workers()
    worker.send_signal(signal.SIGSTOP)
    try:
        with failing.http.stream("POST", f"/v1/{route}", json=body_of(route, stream=True)) as reply:
            names = (line for line in reply.iter_lines() if line.startswith(("event: ", ":")))
            assert [next(names) for _ in range(3)][1:] == [f"event: {name}"] * 2
    finally:
        worker.send_signal(signal.SIGCONT)


def test_a_failed_stream_ends_in_each_apis_error_event(failing):
    def events(route):
        body = body_of(route, stream=True, allowed_token_ids=[POISON])
        return named_events(failing.http.post(f"/v1/{route}", json=body))

    *_, failed, error = events("responses")
    assert (failed["response"]["status"], failed["response"]["error"]["code"]) == (
        "failed",
        "invalid_prompt",
    )
    assert error["error"]["incident_id"]
    assert failing.http.get(f"/v1/responses/{failed['response']['id']}").status_code == 404
    error = events("messages")[-1]["error"]
    assert error["type"] == "api_error" and error["incident_id"]


CALL = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'


@given(st.lists(st.sampled_from(["t", CALL]), min_size=1, max_size=6), st.integers(1, 70))
def test_blocks_do_not_depend_on_how_the_text_arrives(pieces, size):
    def blocks(texts):
        service = SimpleNamespace(config=FrontendConfig(), engine=SimpleNamespace(max_model_len=9))
        service.tokenizer = SimpleNamespace(token_text=str)
        request = MessagesRequest(messages=[], max_tokens=1, stream=True)
        writer = MessageWriter(service, request, ReplyContext(request_id="a", model="m"))
        layout = ReplyFormat(calls=CALL_FORMATS["hermes"])
        writer.attach(Chat(service, Prompt([1]), None, None, None, layout))
        choice = SimpleNamespace(index=0, cached_tokens=0)
        deltas = [Delta(choice, not index, text, [1]) for index, text in enumerate(texts)]
        deltas[-1].finish_reason = "stop"
        lines = writer.events(deltas).decode().split("\n")
        message = assemble([json.loads(line[6:]) for line in lines if line.startswith("data: ")])
        return [block.get("text") or block["input"] for block in message["content"]]

    text = "".join(pieces)
    early, _, rest = text.partition(CALL)
    wanted = [early, *[{"a": 1}] * pieces.count(CALL), rest.replace(CALL, "")]
    assert blocks([text]) == list(filter(None, wanted))
    assert blocks([text[at : at + size] for at in range(0, len(text), size)]) == blocks([text])
