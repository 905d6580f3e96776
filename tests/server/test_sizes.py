"""Requests of extreme sizes are refused, or served off the event loop."""

import asyncio
import json
import threading
from types import SimpleNamespace

import pytest

from llmkit import SamplingParams
from llmkit.config.frontend import FrontendConfig
from llmkit.engine.request import EngineOutput, TokenLogprobs
from llmkit.frontend.chat.template import ChatOptions
from llmkit.frontend.generation import Choice, Generation
from llmkit.frontend.inputs.prompts import Prompt, PromptEncoder, Truncation
from llmkit.frontend.tokenization.tokenizer import load_tokenizer
from llmkit.protocol.common.json_shape import MAX_CONTAINERS
from llmkit.protocol.common.parsing import parse_body
from llmkit.protocol.common.writer import PendingReply, ReplyContext
from llmkit.protocol.openai.completions import CompletionWriter
from llmkit.protocol.openai.requests import CompletionRequest
from llmkit.server.limits import MAX_BODY_BYTES
from llmkit.server.output_budget import OutputBudget
from llmkit.server.reply import ReplyResponse


@pytest.mark.parametrize(
    ("fields", "param", "complaint"),
    [
        ({"prompt": "word " * 10**6}, "prompt", "characters, which cannot fit"),
        ({"prompt": [5] * 10**6}, "prompt", "maximum context length"),
        ({"logit_bias": dict.fromkeys(range(10**5), 1)}, "logit_bias", "at most 1024"),
        # The bad last items show that the count is checked before any item is.
        ({"logit_bias": dict.fromkeys([*range(10**4), "x"], 1)}, "logit_bias", "not 10001"),
        ({"stop_token_ids": [5] * 10**5 + [None]}, "stop_token_ids", "not 100001"),
        ({"prompt": ["a,", [5, 5]] * 10**4 + [None]}, "prompt", "holds 20001 prompts"),
        ({"prompt": [[5] * 1024, []]}, "prompt", "maximum context length"),
        (
            {"prompt": [[5] * 900] * 2 + [[]], "n": 64, "prompt_logprobs": 20},
            "prompt",
            "logprobs over",
        ),
        ({"stop_token_ids": [5] * 1025}, "stop_token_ids", "at most 1024"),
        ({"prompt": [5] * 900, "n": 1024, "prompt_logprobs": 20}, "prompt", "logprobs over"),
        ({"prompt": [5] * 900, "n": 1024, "echo": True, "logprobs": 5}, "prompt", "logprobs over"),
        ({"prompt": [5] * 20_000, "n": 1024}, "prompt", "tokens over all"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_too_much_is_a_400(post, fields, param, complaint):
    error = post("completions", {"prompt": "a"} | fields).json()["error"]
    assert (error["code"], error["param"]) == (400, param)
    assert complaint in error["message"]


def test_a_large_body_within_the_counts_is_parsed():
    prompts = [[5] * 8, "a," * 8] * 2048
    body = b'{"prompt": %b, "logit_bias": {%b"6": 2}, "stop_token_ids": %b}' % (
        json.dumps(prompts).encode(),
        b'"5": 1, ' * 10**4,
        json.dumps([5] * 1024).encode(),
    )
    request = parse_body(body, CompletionRequest)
    assert (request.prompt, request.logit_bias) == (prompts, {5: 1, 6: 2})


def test_too_many_messages_are_refused_before_most_are_read(post):
    messages = [{"role": "user", "content": "a"}] * 130_000
    messages[1000] = {"role": 7}
    error = post("chat/completions", {"messages": messages}).json()["error"]
    assert (error["code"], error["param"]) == (400, "messages")
    assert "maximum context length" in error["message"]


@pytest.mark.parametrize(
    ("template", "truncation"),
    [
        ("{{ messages[-1].content }}", None),
        ("{{ raise_exception('few') if messages | length < 5000 }}a", None),
        ("{% for message in messages %}a{% endfor %}", Truncation(1, "left")),
    ],
)
def test_many_messages_are_served_if_their_prompt_fits(tiny_model, template, truncation):
    tokenizer = load_tokenizer(tiny_model, trust_remote_code=False)
    encoder = PromptEncoder(tokenizer, FrontendConfig(), 512, max_model_len=16)
    messages = [{"role": "user", "content": "a"}] * 5000
    prompt = asyncio.run(encoder.encode_chat(messages, ChatOptions(template=template), truncation))
    assert len(prompt.token_ids) == 1


def test_a_huge_body_is_a_413(post):
    reply = post("completions", b" " * (MAX_BODY_BYTES + 1))
    assert (reply.status_code, reply.json()["error"]["code"]) == (413, 413)


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/tokenize"])
def test_the_json_inside_earlier_calls_is_bounded_too(server, route):
    arguments = '{"a": [%s0]}' % ("[]," * (MAX_CONTAINERS // 2))
    call = {"function": {"name": "f", "arguments": arguments}}

    def status(calls):
        messages = [{"role": "assistant", "tool_calls": calls}]
        return server.http.post(route, json={"messages": messages, "max_tokens": 1}).status_code

    assert (status([call]), status([call, call]), status([call, 7])) == (200, 413, 400)


def test_a_long_request_id_header_is_a_400(server):
    headers = {"x-request-id": "x" * 1025}
    reply = server.http.post("/v1/completions", json={"prompt": "a"}, headers=headers)
    assert reply.status_code == 400
    assert "X-Request-Id" in reply.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("length", "on_the_loop"), [(10, True), (5000, False)])
def test_only_small_replies_are_formatted_on_the_loop(tiny_model, stream, length, on_the_loop):
    tokenizer, threads, sent = load_tokenizer(tiny_model, trust_remote_code=False), set(), []
    service = SimpleNamespace(tokenizer=tokenizer, config=FrontendConfig())
    request = CompletionRequest(prompt="", prompt_logprobs=0, stream=stream)
    writer = CompletionWriter(service, request, ReplyContext(request_id="a", model="m"), length)
    writer._names = lambda token_id: threads.add(threading.current_thread()) or "name"
    params = SamplingParams(prompt_logprobs=0)
    choice = Choice(0, Prompt([5] * length), params, tokenizer, frozenset())
    scores = [TokenLogprobs(5, -1.0, 1, [], [])] * (length - 1)
    generation = Generation({"a": choice}, print)
    generation.receive(EngineOutput(request_id="a", prompt_logprobs=scores, finish_reason="length"))

    async def send(message):
        sent.append(message.get("body", b""))

    reply = ReplyResponse(
        PendingReply(generation, writer), SimpleNamespace(state="ready"), OutputBudget(2**30)
    )
    asyncio.run(reply({"type": "http"}, asyncio.Event().wait, send))
    assert b"".join(sent).count(b'"name"') == length - 1
    assert (threads == {threading.main_thread()}) == on_the_loop
