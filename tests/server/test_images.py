"""Images through a real server's three APIs."""

import json

import psutil
import pytest

from tests.support.pictures import (
    data_url,
    image_part,
    noise,
    saved,
    square,
    user,
    web_server,
    with_image_tokens,
)
from tests.support.servers import has_ended, serve, wait_until

PHOTO = noise(70, 40)
URL = data_url(PHOTO)
GREEDY = {"temperature": 0, "ignore_eos": True}
AS_INPUT = {"type": "input_image", "image_url": URL}
AS_BLOCK = {"type": "image", "source": {"type": "base64", "data": URL.partition(",")[2]}}


@pytest.fixture(scope="module")
def web():
    with web_server({"/photo": saved(PHOTO)}) as web:
        yield web


@pytest.fixture(scope="module")
def server(vision_model, tmp_path_factory, web):
    folder = with_image_tokens(vision_model("idefics3"), tmp_path_factory.mktemp("m"), "idefics3")
    flags = ["--num-gpu-blocks-override", 256, "--no-spare-workers", "--trust-request-mm-kwargs"]
    flags += ["--allowed-media-domains", web.host, "--enable-log-requests"]
    with serve(folder, *flags, "--enable-prompt-tokens-details") as server:
        yield server


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def chat(server, *messages, **fields):
    return post(server, "/v1/chat/completions", messages=messages, max_tokens=8, **GREEDY | fields)


def assert_same_in_each_api(server, messages, items, blocks):
    expected = chat(server, *messages)
    text, count = expected["choices"][0]["message"]["content"], expected["usage"]["prompt_tokens"]
    response = post(server, "/v1/responses", input=items, max_output_tokens=8, **GREEDY)
    assert response["output"][0]["content"][0]["text"] == text
    assert response["usage"]["input_tokens"] == count > 100
    message = post(server, "/v1/messages", messages=blocks, max_tokens=8, **GREEDY)
    assert message["content"][0]["text"] == text
    assert post(server, "/v1/messages/count_tokens", messages=blocks)["input_tokens"] == count
    assert post(server, "/tokenize", messages=messages)["count"] == count
    return response


def test_a_users_images(server, web):
    link = f"http://{web.host}/photo?key=secret"
    linked = {"type": "image", "source": {"type": "url", "url": link}}
    response = assert_same_in_each_api(
        server,
        [user("a", PHOTO, "b", image_part(link))],
        [user("a", AS_INPUT, "b", AS_INPUT | {"image_url": link})],
        [user("a", AS_BLOCK, "b", linked)],
    )
    later = {"previous_response_id": response["id"], "input": "And?", "max_output_tokens": 1}
    usage = post(server, "/v1/responses", **later)["usage"]
    assert usage["input_tokens"] > response["usage"]["input_tokens"]
    assert "secret" not in server.log
    assert URL[30:60] not in server.log


def test_settings_for_decoding_are_refused_only_with_an_image(server):
    settings = {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}
    assert chat(server, user("a"), **settings)["choices"] == chat(server, user("a"))["choices"]
    refused = server.http.post("/v1/chat/completions", json={"messages": [user(PHOTO)], **settings})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "media_io_kwargs")


def test_a_tools_image(server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    assert_same_in_each_api(
        server,
        [
            user("a"),
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": [image_part(PHOTO)]},
        ],
        [
            user("a"),
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": [AS_INPUT]},
        ],
        [
            user("a"),
            user({"type": "tool_use", "id": "1", "name": "f", "input": {}}) | {"role": "assistant"},
            user({"type": "tool_result", "tool_use_id": "1", "content": [AS_BLOCK]}),
        ],
    )


def test_two_images_of_one_size_share_no_prefix(server):
    red, blue, again = (
        chat(server, user(square(colour), "Which?"), logprobs=True, cache_salt="colours")
        for colour in ("red", "blue", "red")
    )
    assert red["choices"] == again["choices"]
    assert red["choices"][0]["logprobs"] != blue["choices"][0]["logprobs"]
    cached = [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in (blue, again)]
    assert cached[0] < 32 < 150 < cached[1]


def test_several_choices_with_a_requests_own_settings(server):
    unsplit = {"do_image_splitting": False}
    one = chat(server, user(PHOTO), n=2, temperature=1, top_k=1, mm_processor_kwargs=unsplit)
    assert one["choices"][0]["message"] == one["choices"][1]["message"]
    assert one["usage"]["prompt_tokens"] < chat(server, user(PHOTO))["usage"]["prompt_tokens"]


def test_each_api_names_a_bad_image_in_its_own_terms(server):
    bad = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [bad]}
    for path, body, place in [
        ("chat/completions", {"messages": [user("a", b"?")]}, "messages[0].content[1] is"),
        ("responses", {"input": [user(AS_INPUT | {"image_url": ""})]}, "input[0].content[0] must"),
        ("messages", {"messages": [user(result)], "max_tokens": 1}, "messages[0].content[0].con"),
    ]:
        response = server.http.post(f"/v1/{path}", json=body)
        assert response.status_code == 400
        assert response.json()["error"]["message"].startswith(place)


def test_the_death_of_an_idle_decoder_costs_nothing(server):
    def decoders():
        alive = (each for each in server.processes() if not has_ended(each))
        return [each for each in alive if "llmkit.frontend.images.child" in each.cmdline()]

    expected, [decoder] = chat(server, user(PHOTO))["choices"], decoders()
    decoder.kill()
    wait_until(lambda: has_ended(decoder), "the decoder's end")
    assert chat(server, user(PHOTO))["choices"] == expected
    assert not decoders()  # the image was in the cache
    post(server, "/reset_mm_cache")
    assert chat(server, user(PHOTO))["choices"] == expected
    assert decoders()


def test_the_host_loads_neither_torch_nor_a_decoder(server):
    """transformers imports Pillow's core with any tokenizer. WebP has a library of its own."""
    chat(server, user(saved(PHOTO, "WEBP")))
    files = " ".join(each.path for each in psutil.Process(server.process.pid).memory_maps())
    assert "libtorch" not in files
    assert "/PIL/_webp" not in files


def test_a_worker_is_killed_during_a_reply(server):
    body = GREEDY | {"messages": [user(PHOTO, "Go on")], "max_tokens": 1500, "stream": True}

    def stream(victims):
        tokens = []
        with server.http.stream(
            "POST", "/v1/chat/completions", json=body | {"return_token_ids": True}
        ) as reply:
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    tokens += json.loads(line[6:])["choices"][0].get("token_ids") or []
                    while victims:
                        victims.pop().kill()
        return tokens

    killed = stream(server.workers())
    assert len(killed) == 1500
    assert killed == stream([])
    assert server.http.get("/status").json()["incidents"]
