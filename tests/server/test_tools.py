"""Tools and reasoning through OpenAI's SDK, on a model that has learned one reply."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from llmkit.config.frontend import FrontendConfig
from llmkit.errors import RequestError
from llmkit.frontend.chat.conversation import Conversation, OutputConstraint, ToolDefinition
from llmkit.frontend.chat.tools import plan_tools
from llmkit.frontend.constraints.params import StructuredOutputsParams
from llmkit.protocol.common.parsing import parse_body
from llmkit.protocol.openai.chat import to_conversation
from llmkit.protocol.openai.requests import ChatRequest
from tests.support.agent import SCRIPT, TEMPLATE
from tests.support.scripted import build_scripted
from tests.support.servers import serve

QUESTION = [{"role": "user", "content": "hello"}]


class Place(pydantic.BaseModel, extra="forbid"):
    name: Literal["Lima", "Rome"]


class Trip(pydantic.BaseModel, extra="forbid"):
    to: Place


def tool(name, **function):
    return {"type": "function", "function": {"name": name, **function}}


WEATHER = tool("weather", parameters={"properties": {"city": {"type": "string"}}})
TRAVEL = tool("travel", parameters=Trip.model_json_schema())
TOOLS = [WEATHER, tool("clock")]


def summary(reply):
    [choice] = reply.choices
    return {
        "reasoning": getattr(choice.message, "reasoning", None),
        "content": choice.message.content or None,
        "calls": [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()],
        "finish": choice.finish_reason,
        "reasoning_tokens": reply.usage.completion_tokens_details.reasoning_tokens,
    }


@pytest.fixture
def ask(agent):
    """Asks for a whole reply and for a stream, which the SDK must add up to the same."""

    def call(**fields):
        body = {"temperature": 0, "max_tokens": 200} | fields
        request = {"model": "tiny", "messages": QUESTION, "extra_body": body}
        whole = summary(agent.client.chat.completions.create(**request))
        with agent.client.chat.completions.stream(**request) as stream:
            stream.until_done()
            assert summary(stream.current_completion_snapshot) == whole
        return whole

    return call


def test_the_model_reasons_speaks_and_calls_two_tools(ask):
    assert ask(tools=TOOLS) == {
        "reasoning": "Two cities.",
        "content": "Let me look.",
        "calls": [("weather", '{"city": "Oslo"}'), ("clock", "{}")],
        "finish": "tool_calls",
        "reasoning_tokens": 3,
    }


def test_parallel_calls_can_be_turned_off(ask):
    assert [name for name, _ in ask(tools=TOOLS, parallel_tool_calls=False)["calls"]] == ["weather"]


def test_with_none_nothing_is_a_call(ask):
    reply = ask(tools=TOOLS, tool_choice="none")
    assert (reply["calls"], reply["finish"]) == ([], "stop")
    assert "Oslo" in reply["content"]


@pytest.mark.parametrize(
    ("limit", "finish"), [({"max_tokens": 11}, "length"), ({"stop": 'ty":'}, "stop")]
)
def test_a_call_that_breaks_off_is_not_reported_as_done(ask, limit, finish):
    reply = ask(tools=TOOLS, **limit)
    assert (reply["calls"], reply["finish"]) == ([("weather", '{"ci')], finish)


def test_a_reply_can_be_sent_back_as_history(agent):
    reply = agent.client.chat.completions.create(model="tiny", messages=QUESTION, tools=TOOLS)
    message = reply.choices[0].message
    ids = [call.id for call in message.tool_calls]
    assert len(set(ids)) == 2 and ids[0].startswith("chatcmpl-tool-")
    results = [{"role": "tool", "tool_call_id": id_, "content": "fine"} for id_ in ids]
    body = {"messages": [*QUESTION, message.model_dump(), *results], "tools": TOOLS}
    tokens = agent.http.post("/tokenize", json=body).json()["tokens"]
    prompt = agent.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert prompt.startswith(json.dumps(TOOLS) + "called Oslo")
    again = agent.client.chat.completions.create(model="tiny", max_tokens=1, **body)
    assert again.usage.prompt_tokens == len(tokens)


@pytest.mark.parametrize(
    ("fields", "reasoning", "count"),
    [
        ({"reasoning_effort": "high"}, "Two cities.", 3),  # the prompt opens the block
        ({"reasoning_effort": "none"}, None, 0),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, None, 0),
        ({"include_reasoning": False}, None, 3),
        ({"thinking_token_budget": 2}, "Two cities", 2),
        ({"chat_template": "{{ '<think>' }}"}, "Two cities.", 3),
    ],
)
def test_reasoning_can_be_steered(ask, fields, reasoning, count):
    reply = ask(tools=TOOLS, **fields)
    assert (reply["reasoning"], reply["reasoning_tokens"]) == (reasoning, count)
    assert reply["content"].strip() == "Let me look."


@pytest.mark.parametrize(
    ("choice", "finish"),
    [
        ("required", "tool_calls"),
        (tool("travel"), "stop"),
        (
            {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "required", "tools": [tool("travel")]},
            },
            "tool_calls",
        ),
    ],
    ids=["required", "named", "allowed"],
)
def test_a_demanded_call_is_made_whatever_the_model_prefers(ask, choice, finish):
    tools = [TRAVEL] if choice == "required" else [WEATHER, TRAVEL]
    reply = ask(tools=tools, tool_choice=choice, parallel_tool_calls=False)
    [(name, arguments)] = reply["calls"]
    assert (reply["reasoning"], reply["content"], reply["finish"]) == ("Two cities.", None, finish)
    assert name == "travel" and Trip.model_validate_json(arguments)


def test_a_strict_tool_is_held_to_its_schema_under_auto(agent):
    tools = [openai.pydantic_function_tool(Trip)]
    reply = agent.client.chat.completions.parse(
        model="tiny",
        messages=QUESTION,
        tools=tools,
        temperature=0,
        parallel_tool_calls=False,
        logit_bias={
            str(agent.http.post("/tokenize", json={"prompt": "<tool_call>"}).json()["tokens"][0]): 1
        },
    )
    [call] = reply.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Trip)


@pytest.mark.parametrize("tools", [openai.omit, [openai.pydantic_function_tool(Place)]])
def test_a_schema_applies_after_the_reasoning(agent, tools):
    parse = agent.client.chat.completions.parse
    reply = parse(model="tiny", messages=QUESTION, response_format=Trip, tools=tools, temperature=0)
    assert reply.choices[0].message.reasoning == "Two cities."
    assert isinstance(reply.choices[0].message.parsed, Trip)


def test_with_thinking_off_a_demanded_call_comes_at_once(ask):
    reply = ask(tools=[TRAVEL], tool_choice=tool("travel"), reasoning_effort="none")
    assert (reply["reasoning"], [name for name, _ in reply["calls"]]) == (None, ["travel"])


def test_chunks_follow_the_interval_and_all_carry_usage(agent):
    chunks = list(
        agent.client.chat.completions.create(
            model="tiny", messages=QUESTION, stream=True, extra_body={"return_token_ids": True}
        )
    )
    assert all(chunk.usage for chunk in chunks) and chunks[-1].choices == []
    sizes = [len(chunk.choices[0].token_ids) for chunk in chunks[1:-1]]
    assert sum(sizes) == len(SCRIPT) + 1 and 1 not in sizes[1:-1]


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": tool("other"), "tools": TOOLS},
        {"tool_choice": {"type": "function"}, "tools": TOOLS},
        {"tools": [WEATHER, WEATHER]},
        {"tools": [tool("a b")]},
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"tools": [tool("f", parameters={"type": "string"})], "tool_choice": "required"},
        {"tools": [tool("f", parameters={"$ref": "#/nowhere"})], "tool_choice": "required"},
        {
            "tools": [
                tool(
                    "f",
                    parameters={
                        "x-guidance": {"lenient": True},
                        "not": {"required": ["a"]},
                        "unevaluatedProperties": False,
                    },
                )
            ],
            "tool_choice": "required",
        },
        {"guided_regex": "a", "tools": TOOLS},
        {"thinking_token_budget": -2},
    ],
    ids=lambda fields: ascii(fields)[:50],
)
def test_the_sdk_raises_for_what_cannot_be_done(ask, fields):
    with pytest.raises(openai.BadRequestError) as refused:
        ask(**fields)
    assert refused.value.param == next(iter(fields))


def test_an_answer_that_could_pass_for_a_strict_call_is_refused():
    body = {"messages": QUESTION, "tools": [tool("f", strict=True)]}
    body["response_format"] = {"type": "json_object"}
    request = parse_body(json.dumps(body).encode(), ChatRequest)
    config = FrontendConfig(enable_auto_tool_choice=True, tool_call_parser="llama3_json")
    with pytest.raises(RequestError, match="could not be told from"):
        plan_tools(to_conversation(request), config, {})


@pytest.mark.parametrize("field", ["response_format", "text.format", "output_config.format"])
def test_each_apis_answer_format_goes_with_tools(field):
    conversation = Conversation(
        messages=QUESTION,
        tools=[ToolDefinition("f", strict=True)],
        constraint=OutputConstraint(field, StructuredOutputsParams(json_object=True)),
    )
    hermes, llama = (
        FrontendConfig(enable_auto_tool_choice=True, tool_call_parser=parser)
        for parser in ("hermes", "llama3_json")
    )
    assert "answer: %json" in plan_tools(conversation, hermes, {}).constraint.params.grammar
    with pytest.raises(RequestError, match=f"^{field} allows") as refused:
        plan_tools(conversation, llama, {})
    assert refused.value.param == field


KIMI_SCRIPT = [
    *("<think>", "Oslo, ", "then.", "<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
    *("functions.weather:0", "<|tool_call_argument_begin|>", '{"city": "Oslo"}'),
    *("<|tool_call_end|>", "<|tool_calls_section_end|>", "</think>"),
]
SEED_SCRIPT = [
    *("<seed:think>", "Oslo, ", "then.", "</seed:think>", "<seed:tool_call>"),
    *("\n<function=weather>\n", "<parameter=city>Oslo</parameter>\n</function>\n"),
    "</seed:tool_call>",
]


@pytest.mark.full
@pytest.mark.parametrize(
    ("parser", "script", "call_id"),
    [("kimi_k2", KIMI_SCRIPT, "functions.weather:1"), ("seed_oss", SEED_SCRIPT, "chatcmpl-tool-")],
    ids=["kimi_k2", "seed_oss"],
)
def test_a_model_with_markers_of_its_own(tiny_model, tmp_path, parser, script, call_id):
    """Kimi's script calls the tool inside its reasoning."""
    special = [piece for piece in script if piece.startswith("<") and piece.endswith(">")]
    folder = build_scripted(tmp_path, tiny_model, script, special)
    flags = [
        *("--served-model-name", "tiny", "--max-model-len", "2k", "--kv-cache-memory-bytes", "16M"),
        *("--enable-auto-tool-choice", "--tool-call-parser", parser, "--reasoning-parser", parser),
        *("--chat-template", TEMPLATE, "--no-spare-workers"),
    ]
    earlier = {"id": "functions.clock:0", **tool("clock", arguments="{}")}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [earlier]}, *QUESTION]
    city = {"properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
    tools = [tool("weather", parameters=city | {"additionalProperties": False})]
    with serve(folder, *flags) as running:
        for choice in ("auto", "required"):
            reply = running.client.chat.completions.create(
                model="tiny",
                messages=messages,
                tools=tools,
                tool_choice=choice,
                parallel_tool_calls=False,
                temperature=0,
                max_tokens=400,
            )
            found = summary(reply)
            [(name, arguments)] = found.pop("calls")
            assert (name, json.loads(arguments)) == ("weather", {"city": "Oslo"})
            assert reply.choices[0].message.tool_calls[0].id.startswith(call_id)
            assert found == {
                "reasoning": "Oslo, then.",
                "content": None,
                "finish": "tool_calls",
                "reasoning_tokens": 2,
            }
