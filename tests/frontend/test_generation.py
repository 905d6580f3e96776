"""Feeds a generation by hand, to fix the timing that a real engine leaves to chance."""

import asyncio

import pytest

from llmkit import EngineError, SamplingParams
from llmkit.engine.request import EngineOutput
from llmkit.frontend.generation import Choice, Generation
from llmkit.frontend.inputs.prompts import Prompt


@pytest.fixture
def aborted():
    return []


@pytest.fixture
def start(byte_level, aborted):
    def make(names="a", **params):
        shared = Prompt([5]), SamplingParams(**params), byte_level, frozenset()
        choices = {name: Choice(index, *shared) for index, name in enumerate(names)}
        return Generation(choices, lambda request_id, reason: aborted.append(request_id))

    return make


@pytest.fixture
def feed(byte_level):
    def send(generation, letters, **last):
        for index, letter in enumerate(letters, 1):
            [token_id] = byte_level.encode(letter, add_special_tokens=False)
            extra = last if index == len(letters) else {}
            generation.receive(EngineOutput(request_id="a", token_id=token_id, **extra))

    return send


def test_tokens_merge_while_the_reader_is_away(start, feed):
    async def read():
        generation = start()
        stream = generation.stream()
        feed(generation, "one")
        first = await anext(stream)
        feed(generation, "two", finish_reason="length")
        return [first, *[deltas async for deltas in stream]]

    seen = [(delta.first, delta.text, delta.finish_reason) for [delta] in asyncio.run(read())]
    assert seen == [(True, "one", None), (False, "two", "length")]


def test_a_stop_string_aborts_its_request_at_once(start, feed, aborted):
    generation = start(stop="bc", include_stop_str_in_output=True)
    feed(generation, "abc")
    assert aborted == ["a"]
    [result] = asyncio.run(generation.result())
    assert (result.text, result.stop_reason, len(result.token_ids)) == ("abc", "bc", 3)


@pytest.mark.parametrize(
    ("letters", "expected"), [("ab", ("ab", "length")), ("abc", ("a", "stop"))]
)
def test_the_last_token_releases_held_text_or_completes_a_stop(start, feed, letters, expected):
    generation = start(stop="bc")
    feed(generation, letters, finish_reason="length")
    [result] = asyncio.run(generation.result())
    assert (result.text, result.finish_reason) == expected


def test_an_error_follows_the_tokens_before_it_and_aborts_the_others(start, feed, aborted):
    generation, texts = start("ab"), []
    feed(generation, "hi")
    generation.receive(EngineOutput(request_id="a", error=EngineError("lost")))

    async def read():
        async for [delta] in generation.stream():
            texts.append(delta.text)

    with pytest.raises(EngineError, match="lost"):
        asyncio.run(read())
    assert texts == ["hi"]
    assert "b" in aborted
