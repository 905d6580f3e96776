"""Structured output through the OpenAI SDK. The model is random, so only masks can make JSON."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.servers import wait_until

MESSAGES = [{"role": "user", "content": "hello"}]
FREE_TO_END = {"ignore_eos": False, "max_tokens": 900}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    name: str = pydantic.Field(max_length=5)


class Person(pydantic.BaseModel):
    age: int = pydantic.Field(ge=0, le=120)
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)
    retired: bool | None


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def test_parse_gives_a_pydantic_model_for_each_choice(server):
    reply = server.client.chat.completions.parse(
        model="tiny", messages=MESSAGES, response_format=Person, n=3, seed=1
    )
    assert [type(choice.message.parsed) for choice in reply.choices] == [Person] * 3
    assert len({choice.message.content for choice in reply.choices}) == 3


def test_a_stream_equals_the_whole(chat):
    schema = Pet.model_json_schema() | {"additionalProperties": False}
    fields = {"response_format": json_schema(schema), **FREE_TO_END}
    whole = chat(**fields).choices[0]
    assert Pet.model_validate_json(whole.message.content) and whole.finish_reason == "stop"
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(stream=True, **fields)]
    assert "".join(pieces) == whole.message.content


def test_json_that_is_cut_short_says_so(server):
    with pytest.raises(openai.LengthFinishReasonError):
        server.client.chat.completions.parse(
            model="tiny", messages=MESSAGES, response_format=Person, max_tokens=3
        )


def test_json_object(complete, server):
    closers = server.http.post("/tokenize", json={"prompt": "}"}).json()["tokens"]
    bias = dict.fromkeys(closers, 100)
    reply = complete(response_format={"type": "json_object"}, logit_bias=bias, **FREE_TO_END)
    assert json.loads(reply.choices[0].text) == {}


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"regex": "[0-9]{3}"}},
        {"structured_outputs": {"choice": ["123", "456"]}},
        {"structured_outputs": {"grammar": "root ::= [0-9] [0-9] [0-9]"}},
        {"structured_outputs": {"json": {"type": "integer", "minimum": 100, "maximum": 999}}},
        {"guided_regex": "[0-9]{3}"},
    ],
)
def test_each_spelling_is_enforced(complete, fields):
    choice = complete(**fields, **FREE_TO_END).choices[0]
    assert re.fullmatch("[0-9]{3}", choice.text) and choice.finish_reason == "stop"


def test_bad_words_change_only_what_they_name(complete):
    usual = complete(allowed_token_ids=[20, 21], max_tokens=8).choices[0].text
    reply = complete(allowed_token_ids=[20, 21], max_tokens=8, bad_words=[usual])
    assert reply.choices[0].text[:-1] == usual[:-1] and reply.choices[0].text != usual


def test_a_schema_that_cannot_be_enforced_is_a_bad_request(chat):
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as caught:
        chat(response_format=json_schema({"type": "array", "uniqueItems": True}))
    assert caught.value.param == "response_format"


def test_an_ambiguous_grammar_gives_the_same_tokens_with_other_requests(complete):
    fields = {"structured_outputs": {"grammar": "start: e\ne: e e | /[a-z ]/"}, "max_tokens": 120}
    alone, usual = complete(**fields).choices[0].text, complete().choices[0].text
    others = []
    with ThreadPoolExecutor(1) as thread:
        shared = thread.submit(complete, **fields)
        while not (others and shared.done()):
            others.append(complete().choices[0].text)
    assert shared.result().choices[0].text == alone and re.fullmatch("[a-z ]{120,}", alone)
    assert set(others) == {usual}


def test_a_client_that_leaves_ends_the_compilation_of_its_grammar(server):
    """The regex would take all of the compiler's time limit, and then be refused with a 400."""
    body = json.dumps({"prompt": "a", "guided_regex": "a?" * 60_000})
    head = "POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    others, refusals = server.processes(), server.metrics().get("llmkit:http_replies_total 400")
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as client:
        client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: server.processes() != others, "the compiler's process")
    server.wait_until_idle()
    wait_until(lambda: server.processes() == others, "the end of the compiler's process")
    assert server.metrics().get("llmkit:http_replies_total 400") == refusals


def test_a_dead_end_is_an_error_and_the_server_goes_on(complete, server):
    ones = server.http.post("/tokenize", json={"prompt": "1"}).json()["tokens"]
    with pytest.raises(openai.APIError, match="allow no token"):
        complete(structured_outputs={"regex": "[12][34]"}, allowed_token_ids=ones, stream=True)
    assert complete().choices[0].finish_reason == "length"
