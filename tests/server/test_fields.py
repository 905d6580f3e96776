"""The fields that shape a prompt or an output, and the tokenizing routes."""

import asyncio
import json
import re

import pytest

from llmkit.config.engine import EngineConfig
from llmkit.config.frontend import FrontendConfig
from llmkit.frontend.service import open_service, prepare
from llmkit.protocol.common.writer import ReplyContext
from llmkit.protocol.openai.chat import start_chat
from llmkit.protocol.openai.requests import ChatRequest
from tests.support.checkpoints import TINY_LLAMA

SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
SCHEMA |= {"additionalProperties": False}
ONE_LINE = {"disable_any_whitespace": True}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"json": SCHEMA} | ONE_LINE}, r'\{"a": 1\}'),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            r"\s*\{.*",
        ),
        ({"response_format": {"type": "json_object"}}, r"\s*\{.*"),
        ({"guided_json": json.dumps({"enum": [7]})}, r"\s*7\s*"),
        ({"guided_regex": "[0-9]{3}", "response_format": {"type": "text"}}, "[0-9]{3}"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": 'root ::= "x" | "y"'}, "x|y"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_every_spelling_of_a_constraint_is_enforced_on_both_routes(chat, complete, fields, pattern):
    fields = fields | {"ignore_eos": False, "max_tokens": 16}
    assert re.fullmatch(pattern, chat(**fields).choices[0].message.content, re.DOTALL)
    assert re.fullmatch(pattern, complete(**fields).choices[0].text, re.DOTALL)


def test_token_filters(complete):
    assert set(complete(allowed_token_ids=[7, 9], return_token_ids=True).choices[0].token_ids) <= {
        7,
        9,
    }
    assert (
        complete(guided_choice=["a", "b"], bad_words=["a"], ignore_eos=False).choices[0].text == "b"
    )


def test_a_call_can_be_demanded_of_a_server_with_no_parser(chat):
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    reply = chat(tools=tools, tool_choice=tools[0], ignore_eos=False, max_tokens=300)
    [call] = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"a": 1})


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 3}, slice(-3, None)),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, slice(3)),
        ({"truncate_prompt_tokens": -1, "max_tokens": 990}, slice(-10, None)),
        ({"truncate_prompt_tokens": 5000}, slice(None)),
    ],
)
def test_truncation(chat, complete, fields, kept):
    ids, fields = list(range(10, 30)), fields | {"return_token_ids": True, "stop": list("aeiou")}
    assert complete(ids, **fields).choices[0].prompt_token_ids == ids[kept]
    whole = chat(return_token_ids=True).prompt_token_ids
    assert chat(**fields).prompt_token_ids == whole[kept]


def test_the_priority_header_wins_over_the_body(server):
    def status(header):
        body = {"prompt": "a", "max_tokens": 1, "priority": 2**70}
        headers = {"X-Vllm-Priority": header}
        return server.http.post("/v1/completions", json=body, headers=headers).status_code

    assert [status("0"), status("soon")] == [200, 400]


def test_tokenizing_and_back(server, complete):
    text = "the rain 😀<|im_end|>"
    reply = server.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    tokens = complete(text, return_token_ids=True).choices[0].prompt_token_ids
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (tokens, len(tokens), 1000)
    assert reply["token_strs"][-1] == "<|im_end|>"
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}


@pytest.mark.parametrize("count", [0, 9000])
def test_a_text_is_counted_even_if_it_could_not_be_a_prompt(server, count):
    assert server.http.post("/tokenize", json={"prompt": "\n" * count}).json()["count"] == count


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("tokenize", {"prompt": None}),
        ("tokenize", {"prompt": "a", "messages": []}),
        ("tokenize", {"prompt": "a" * 2**21}),
        ("tokenize", {"messages": []}),
        ("tokenize", {"chat_template": "{{ 1 }}", "messages": [{"role": "user", "content": ""}]}),
        ("detokenize", {"tokens": [TINY_LLAMA["vocab_size"]]}),
        ("detokenize", {"tokens": [-1]}),
    ],
)
def test_a_bad_body_is_a_400(server, route, body):
    error = server.http.post(f"/{route}", json=body).json()["error"]
    assert (error["code"], error["param"]) == (400, next(iter(body)))


def test_a_whole_reply_needs_no_socket(tiny_model, chat):
    async def run():
        options = {"model": str(tiny_model), "kv_cache_memory_bytes": "16M", "spare_workers": False}
        body = {"messages": [{"role": "user", "content": "hello"}], "temperature": 0}
        request = ChatRequest(**body, ignore_eos=True, max_tokens=12)
        async with open_service(
            prepare(EngineConfig.from_options(options), FrontendConfig())
        ) as service:
            reply = await start_chat(service, request, ReplyContext(request_id="row", model="tiny"))
            return json.loads(await reply.whole_body())

    body = asyncio.run(run())
    assert body["choices"][0]["message"]["content"] == chat().choices[0].message.content
