"""`/v1/responses`, through OpenAI's SDK and on the wire."""

import json

import msgspec
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from llmkit.protocol.common.errors import BodyTooLargeError, NotFoundError
from llmkit.protocol.common.parsing import parse_body
from llmkit.protocol.common.reasoning import encode_reasoning
from llmkit.protocol.openai.responses.inputs import StoredParts, find_stored, translate
from llmkit.protocol.openai.responses.items import MessageItem
from llmkit.protocol.openai.responses.store import ResponseStore
from llmkit.protocol.openai.responses.wire import ResponsesRequest
from tests.support.agent import named_events

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
CLOCK = {"type": "function", "name": "clock"}
HELLO = {"input": "hello", "temperature": 0, "max_output_tokens": 200}
FOUR_TOKENS = HELLO | {"max_output_tokens": 4, "ignore_eos": True}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def create(server, body):
    return server.http.post("/v1/responses", json=body)


def without_ids(response):
    return [
        {key: value for key, value in item.items() if key not in ("id", "call_id")}
        for item in response["output"]
    ]


def answer(server, **fields):
    """Returns a whole response, once its stream has been checked against it and the SDK's types."""
    whole = create(server, HELLO | fields).json()
    Response.model_validate(whole)
    events = named_events(create(server, HELLO | fields | {"stream": True}))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [events[0]["type"], events[-1]["type"]] == [
        "response.created",
        f"response.{whole['status']}",
    ]
    done, open_item, text = [], None, ""
    for event in events:
        EVENT.validate_python(event)
        if event["type"] == "response.output_item.added":
            assert open_item is None and event["output_index"] == len(done)
            open_item, text = event["item"]["id"], ""
        elif event["type"] == "response.output_item.done":
            item = event["item"]
            assert item["id"] == open_item
            assert text == (
                item["content"][0]["text"]
                if "content" in item
                else item.get("arguments", item.get("input"))
            )
            done.append(item)
            open_item = None
        elif "item_id" in event:
            assert event["item_id"] == open_item
            text += event.get("delta", "")
    assert events[-1]["response"]["output"] == done
    assert without_ids(events[-1]["response"]) == without_ids(whole)
    return whole


def conversation_of(**fields):
    request = parse_body(json.dumps(fields).encode(), ResponsesRequest)
    return translate(request, StoredParts([], {}), 1000, will_store=False).conversation


def test_reasoning_text_and_calls_are_items(agent):
    response = answer(agent, tools=[WEATHER, CLOCK, {"type": "web_search"}])
    reasoning, message, *calls = response["output"]
    assert reasoning["content"] == [{"type": "reasoning_text", "text": "Two cities."}]
    assert message["content"][0]["text"] == "Let me look."
    assert [(call["name"], call["arguments"]) for call in calls] == [
        ("weather", '{"city": "Oslo"}'),
        ("clock", "{}"),
    ]
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": 3}
    assert response["usage"]["output_tokens"] == 16


def test_the_sdks_stream_helper_builds_the_response(agent):
    with agent.client.responses.stream(model="tiny", tools=[WEATHER, CLOCK], **HELLO) as stream:
        response = stream.get_final_response()
    assert (response.output_text, response.output[2].name) == ("Let me look.", "weather")


def test_a_namespace_is_returned_apart_from_the_name(agent):
    space = {"type": "namespace", "name": "mcp__sky__", "description": "Sky.", "tools": [CLOCK]}
    choice = {"type": "function", "name": "clock", "namespace": "mcp__sky__"}
    call = answer(agent, tools=[space], tool_choice=choice)["output"][-1]
    assert (call["namespace"], call["name"], call["type"]) == (
        "mcp__sky__",
        "clock",
        "function_call",
    )
    replayed = conversation_of(input=[call], tools=[space])
    assert replayed.messages[0]["tool_calls"][0]["function"]["name"] == "mcp__sky__clock"
    assert [(tool.name, tool.description) for tool in replayed.tools] == [
        ("mcp__sky__clock", "Sky.")
    ]


def test_a_custom_tool_gets_raw_text(agent):
    grammar = {"type": "grammar", "syntax": "regex", "definition": 'say "[ab]"'}
    tool = {"type": "custom", "name": "patch", "format": grammar}
    call = answer(agent, tools=[tool], tool_choice={"type": "custom", "name": "patch"})["output"][
        -1
    ]
    assert call["type"] == "custom_tool_call"
    assert call["input"] in ('say "a"', 'say "b"')
    [message] = conversation_of(input=[call]).messages
    assert message["tool_calls"][0]["function"]["arguments"] == {"input": call["input"]}


def test_a_cut_call_is_incomplete_and_the_conversation_goes_on(agent):
    response = answer(agent, tools=[WEATHER], max_output_tokens=11)
    call = response["output"][-1]
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert (call["status"], call["arguments"]) == ("incomplete", '{"ci')
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "bad JSON"}
    assert create(
        agent, HELLO | {"input": [result], "previous_response_id": response["id"]}
    ).is_success


def test_text_format_is_enforced(agent):
    class Verdict(pydantic.BaseModel):
        ok: bool

    response = agent.client.responses.parse(model="tiny", text_format=Verdict, **HELLO)
    assert isinstance(response.output_parsed, Verdict)


def test_one_turns_items_are_one_message_with_or_without_ids():
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "b"}]},
        {"type": "reasoning", "summary": [], "encrypted_content": encode_reasoning("hm")},
        {"role": "assistant", "content": [{"type": "output_text", "text": "c"}], "status": None},
        *({"type": "function_call", "call_id": n, "name": "f", "arguments": "{}"} for n in "12"),
        {"type": "function_call_output", "call_id": "1", "output": "d"},
    ]
    system, developer, assistant, result = conversation_of(instructions="a", input=items).messages
    assert [system, developer] == [
        {"role": "system", "content": "a"},
        {"role": "developer", "content": "b"},
    ]
    assert (assistant["reasoning"], assistant["content"]) == ("hm", "c")
    assert [call["id"] for call in assistant["tool_calls"]] == ["1", "2"]
    assert result == {"role": "tool", "content": "d", "tool_call_id": "1"}


def test_a_stored_response_continues_as_its_items_do(server):
    first = create(server, FOUR_TOKENS | {"instructions": "Not carried over."}).json()
    assert server.http.get(f"/v1/responses/{first['id']}").json() == first
    before, after = ({"role": "user", "content": text} for text in ("hello", "again"))
    reference = {"id": first["output"][0]["id"]}
    replies = [
        create(server, FOUR_TOKENS | fields).json()
        for fields in (
            {"input": "again", "previous_response_id": first["id"]},
            {"input": [before, *first["output"], after]},
            {"input": [before, reference, after]},
        )
    ]
    assert len({(each["usage"]["input_tokens"], str(without_ids(each))) for each in replies}) == 1
    assert replies[1]["usage"]["input_tokens_details"]["cached_tokens"] > 0

    server.client.responses.delete(first["id"])
    unstored = create(server, FOUR_TOKENS | {"store": False}).json()
    for gone in (first, unstored):
        with pytest.raises(openai.NotFoundError):
            server.client.responses.retrieve(gone["id"])
        error = create(server, HELLO | {"previous_response_id": gone["id"]}).json()["error"]
        assert (error["code"], error["param"]) == (404, "previous_response_id")
    assert create(server, HELLO | {"previous_response_id": replies[0]["id"]}).is_success


def test_a_clients_request_id_cannot_name_another_response(server):
    ids = {create(server, FOUR_TOKENS | {"request_id": "a/b"}).json()["id"] for _ in range(2)}
    assert len(ids) == 2
    assert all(server.client.responses.retrieve(each).id == each for each in ids)


class Stored(msgspec.Struct):
    id: str
    output: list


def test_references_cannot_make_a_request_larger_than_a_body():
    store = ResponseStore(2**30)
    store.put(Stored("a", [MessageItem(id="m", role="assistant", content="x" * 2**20)]), b"[]")
    assert find_stored(ResponsesRequest(input=[{"id": "m"}] * 15), store).size > 15 * 2**20
    with pytest.raises(BodyTooLargeError, match="16 MiB"):
        find_stored(ResponsesRequest(input=[{"id": "m"}] * 17), store)


def test_additional_tools_replace_those_of_the_same_name():
    more = {"type": "additional_tools", "tools": [CLOCK | {"description": "New."}]}
    [tool] = conversation_of(input=[more], tools=[CLOCK]).tools
    assert tool.description == "New."


def test_the_store_drops_what_was_used_longest_ago():
    def put(name, size):
        return store.put(Stored(name, []), b" " * size)

    store = ResponseStore(11_000)
    assert put("a", 4000) and put("b", 4000) and store.body("a") and put("c", 4000)
    assert not put("d", 11_000)
    assert store.body("a") and store.body("c") and store.held <= store.limit
    for name in "bd":
        with pytest.raises(NotFoundError, match="max-stored-response-bytes"):
            store.body(name)


def test_logprobs_are_those_of_chat_completions(server, chat):
    response = answer(server, top_logprobs=2, max_output_tokens=12, ignore_eos=True)
    wanted = chat(logprobs=True, top_logprobs=2).choices[0].logprobs.model_dump()["content"]
    assert response["output"][0]["content"][0]["logprobs"] == wanted


@pytest.mark.parametrize("length", [1000, 10**6])
def test_a_prompt_that_is_too_long_has_a_code(server, length):
    body = {"input": "\n" * length}
    reply = create(server, body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
    failed = named_events(create(server, body | {"stream": True}))[-2]
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="maximum context length"):
        list(server.client.responses.create(model="tiny", stream=True, **body))


IMAGE = {"type": "input_image", "image_url": "data:,"}


@pytest.mark.parametrize(
    "fields",
    [
        *({"input": value} for value in ([], 5, [{}], [{"role": "robot", "content": ""}])),
        {"input": [{"role": "user", "content": [IMAGE]}]},
        {"input": [{"type": "function_call_output", "call_id": "1", "output": [IMAGE]}]},
        {"input": [{"type": "web_search_call", "id": "1"}]},
        *({"max_output_tokens": value} for value in (0, -1, "many")),
        {"temperature": 3, "stream": True},
        {"tools": [{"type": "fuction", "name": "f"}]},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"tools": [CLOCK, CLOCK]},
        *({"tools": [{"type": kind}]} for kind in ("shell", "mcp_typo")),
        {"tool_choice": {"type": "web_search"}},
        {"tool_choice": {"type": "function", "name": "other"}, "tools": [CLOCK]},
        {"text": {"format": {"type": "json_schema"}}},
        {"text": {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}},
        {"reasoning": {"effort": "some"}},
        {"top_logprobs": 21},
        {"top_logprobs": 1, "tools": [CLOCK], "tool_choice": "required"},
        *(
            {name: value}
            for name, value in [("background", True), ("truncation", "auto"), ("n", 2)]
        ),
        *(
            {name: "a"}
            for name in ("conversation", "prompt", "guided_regex", "max_tokens", "system")
        ),
    ],
    ids=lambda value: ascii(value)[:60],
)
def test_a_bad_value_is_a_400_that_names_its_field(server, fields):
    reply, culprit = create(server, FOUR_TOKENS | fields), next(iter(fields))
    assert reply.status_code == 400, reply.text
    error = reply.json()["error"]
    assert error["param"].partition(".")[0] == culprit
    assert culprit in error["message"]
