"""`/v1/messages` on the wire. `make test-clients` tries it with Anthropic's SDK."""

import json
import re

import pytest

from llmkit.protocol.anthropic.inputs import translate
from llmkit.protocol.anthropic.wire import MessagesRequest
from llmkit.protocol.common.parsing import parse_body
from tests.support.agent import assemble, named_events

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER, CLOCK = {"name": "weather", "input_schema": CITY}, {"name": "clock", "input_schema": {}}
QUESTION = {"role": "user", "content": "hello"}
HELLO = {"messages": [QUESTION], "temperature": 0, "max_tokens": 200}


def text(words):
    return {"type": "text", "text": words}


def create(server, fields, route=""):
    return server.http.post(f"/v1/messages{route}?beta=true", json=HELLO | fields)


def answer(server, **fields):
    """Returns a whole message, once its stream has been checked against it."""
    whole = create(server, fields).json()
    streamed = assemble(named_events(create(server, fields | {"stream": True})))
    for message in (whole, streamed):
        for each in (message, *message["content"]):
            each.pop("id", None)
    assert whole | {"usage": None} == streamed | {"usage": None}
    assert whole["usage"]["output_tokens"] == streamed["usage"]["output_tokens"]
    return whole


def conversation_of(**fields):
    return translate(parse_body(json.dumps(HELLO | fields).encode(), MessagesRequest), 1000)


def test_thinking_text_and_calls_are_blocks(agent):
    message = answer(agent, tools=[WEATHER, CLOCK])
    thinking, *rest = message["content"]
    assert thinking["thinking"] == "Two cities." and thinking["signature"]
    assert rest == [
        text("Let me look."),
        {"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}},
        {"type": "tool_use", "name": "clock", "input": {}},
    ]
    assert message["stop_reason"] == "tool_use"


def test_tool_choice(agent):
    def called(**choice):
        content = answer(agent, tools=[WEATHER, CLOCK], tool_choice=choice)["content"]
        return [block["name"] for block in content if block["type"] == "tool_use"]

    assert called(type="none") == []
    assert called(type="auto", disable_parallel_tool_use=True) == ["weather"]
    assert called(type="tool", name="clock") == ["clock"]


def test_omitted_thinking_comes_back_in_its_signature(agent):
    thinking = answer(agent, thinking={"type": "adaptive", "display": "omitted"})["content"][0]
    assert thinking == {
        "type": "thinking",
        "thinking": "",
        "signature": "llmkit-1:VHdvIGNpdGllcy4=",
    }
    foreign = thinking | {"signature": "EqQBCgIYAhIM"}
    turn = {"role": "assistant", "content": [thinking, foreign, {"type": "redacted_thinking"}]}
    assert (
        conversation_of(messages=[QUESTION, turn, QUESTION]).messages[1]["reasoning"]
        == "Two cities."
    )


def test_thinking_can_be_limited_or_turned_off(agent):
    limited = answer(agent, thinking={"type": "enabled", "budget_tokens": 1})
    assert limited["content"][0]["thinking"] == "Two "
    assert [block["type"] for block in answer(agent, thinking={"type": "disabled"})["content"]] == [
        "text"
    ]


def test_stop_reasons(agent, server):
    stopped = answer(agent, stop_sequences=["look"])
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "look")
    assert answer(agent)["stop_reason"] == "end_turn"
    cut = answer(agent, tools=[WEATHER], max_tokens=11)
    assert (cut["stop_reason"], cut["content"][-1]["input"]) == (
        "max_tokens",
        {"INVALID_JSON": '{"ci'},
    )
    long = {"messages": [{"role": "user", "content": "\n" * 980}], "ignore_eos": True}
    full = answer(server, **long, max_tokens=32_000)
    assert full["stop_reason"] == "model_context_window_exceeded"


def test_usage_counts_the_cache_and_a_billing_header_does_not_defeat_it(agent):
    def fields(version):
        system = [
            text(f"x-anthropic-billing-header: cc_version={version};"),
            text("Be brief. " * 9),
        ]
        return {"system": system, "tools": [WEATHER], "cache_salt": "usage"}

    cold = create(agent, fields(1)).json()["usage"]
    warm = named_events(create(agent, fields(22) | {"stream": True}))[0]["message"]["usage"]
    count = create(agent, fields(333), "/count_tokens").json()["input_tokens"]
    assert (cold["input_tokens"], cold["cache_read_input_tokens"]) == (count, 0)
    assert warm["input_tokens"] + warm["cache_read_input_tokens"] == count
    assert warm["input_tokens"] <= 16
    assert create(agent, {}, "/count_tokens").json()["input_tokens"] < count / 4


def test_results_become_tool_messages_and_a_final_assistant_message_is_continued():
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("no")], "is_error": True}
    turns = [
        ("assistant", [text("a"), call, text("b")]),
        ("user", [result, text("c")]),
        ("system", "d"),
        ("assistant", "e"),
    ]
    conversation = conversation_of(
        messages=[{"role": role, "content": content} for role, content in turns]
    )
    assert [(each["role"], each["content"]) for each in conversation.messages] == [
        *(
            ("assistant", "ab"),
            ("tool", "Error: no"),
            ("user", "c"),
            ("system", "d"),
            ("assistant", "e"),
        )
    ]
    assert conversation.continue_final_message and not conversation.add_generation_prompt


def test_a_system_message_can_be_cleared_and_can_change_the_effort():
    reminder = {"role": "system", "content": "r", "clear_at": "next_user_message"}
    harder = {"role": "system", "output_config": {"effort": "max"}}
    document = {"type": "document", "title": "t", "source": {"type": "text", "data": "d"}}
    messages = [QUESTION, reminder, harder, {"role": "user", "content": [document]}, reminder]
    conversation = conversation_of(messages=messages, output_config={"effort": "low"})
    assert [each["content"] for each in conversation.messages] == ["hello", "t\nd", "r"]
    assert conversation.template_kwargs == {"reasoning_effort": "max"}


def test_only_an_eager_tools_input_is_streamed_as_the_model_writes_it(agent):
    def sent(tool):
        events = named_events(create(agent, {"tools": [tool], "max_tokens": 11, "stream": True}))
        return "".join(event.get("delta", {}).get("partial_json", "") for event in events)

    assert sent(WEATHER | {"eager_input_streaming": True}) == '{"ci'
    assert json.loads(sent(WEATHER)) == {"INVALID_JSON": '{"ci'}


def test_a_deferred_tool_is_shown_once_a_message_refers_to_it():
    def shown(*blocks):
        messages = [QUESTION, {"role": "user", "content": [text("a"), *blocks]}]
        tools = [WEATHER | {"defer_loading": True}, CLOCK]
        return [tool.name for tool in conversation_of(messages=messages, tools=tools).tools]

    found = [{"type": "tool_reference", "tool_name": "weather"}]
    added = {"type": "tool_definition", "definition": CLOCK | {"name": "new"}}
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "clock"}}
    assert shown() == ["clock"]
    assert shown({"type": "tool_result", "tool_use_id": "1", "content": found}) == [
        "clock",
        "weather",
    ]
    assert shown({"type": "tool_addition", "tool": added}, removal) == ["new"]


def test_output_format_is_enforced(agent):
    schema = {
        "type": "object",
        "properties": {"a": {"const": 1}},
        "required": ["a"],
        "additionalProperties": False,
    }
    message = answer(agent, output_config={"format": {"type": "json_schema", "schema": schema}})
    assert json.loads(message["content"][-1]["text"]) == {"a": 1}


@pytest.mark.parametrize("length", [1000, 10**6])
@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_has_anthropics_words(server, length, stream):
    reply = create(
        server, {"messages": [{"role": "user", "content": "\n" * length}], "stream": stream}
    )
    found = re.fullmatch(
        r"prompt is too long: (\d+) tokens > 999 maximum", reply.json()["error"]["message"]
    )
    assert reply.status_code == 400 and 999 < int(found[1]) < length + 50


def test_every_error_has_anthropics_shape(server):
    replies = [
        create(server, {"model": "other"}),
        create(server, {}, "/batches"),
        server.http.get("/v1/messages"),
    ]
    assert [
        (each.status_code, each.json()["type"], each.json()["error"]["type"]) for each in replies
    ] == [
        *[(404, "error", "not_found_error")] * 2,
        (405, "error", "invalid_request_error"),
    ]


def test_a_thread_is_refused_with_the_code_on_which_the_sdk_goes_on_without(server):
    error = create(server, {"thread": {"type": "create"}}).json()["error"]
    assert error["details"] == {"error_code": "thread_unsupported_request"}


IMAGE = {"type": "image", "source": {}}
BAD_CONTENT = [
    [],
    [{"type": "document", "source": {"type": "base64", "data": ""}}],
    5,
    [IMAGE],
    [{"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}],
    [{"type": "text"}],
    [{"type": "thinking", "thinking": ""}],
]


@pytest.mark.parametrize(
    "fields",
    [
        *({"messages": value} for value in (None, [], [{"role": "robot", "content": ""}])),
        *({"messages": [{"role": "user", "content": value}]} for value in BAD_CONTENT),
        *({"max_tokens": value} for value in (None, 0, -1)),
        {"system": [IMAGE]},
        {"stop_sequences": [""]},
        {"stop_sequences": ["a"], "stop": "b"},
        {"top_p": 2, "stream": True},
        *(
            {"tools": value}
            for value in (
                [{"name": "f"}],
                [CLOCK, CLOCK],
                [{"name": "bash", "type": "bash_20250124"}],
            )
        ),
        *(
            {"tool_choice": {"type": "tool", "name": name}, "tools": [CLOCK]}
            for name in (None, "f")
        ),
        {"thinking": {"type": "enabled", "budget_tokens": 1024}},  # this server has no parser
        {"output_config": {"task_budget": {}}},
        {"output_config": {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}},
        {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
        {"mcp_servers": [{}]},
        {"n": 2},
        {"instructions": "a"},
    ],
    ids=lambda value: ascii(value)[:70],
)
def test_a_bad_value_is_a_400_that_names_its_field(server, fields):
    reply = create(server, fields)
    assert reply.status_code == 400, reply.text
    error = reply.json()["error"]
    assert error["type"] == "invalid_request_error"
    assert next(iter(fields)) in error["message"]
