"""Feeds a stream by hand, to fix what `--stream-interval` holds back at each moment."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from llmkit import EngineError, SamplingParams
from llmkit.config.frontend import FrontendConfig
from llmkit.engine.request import EngineOutput
from llmkit.frontend.generation import Choice, Generation
from llmkit.frontend.inputs.prompts import Prompt
from llmkit.frontend.tokenization.tokenizer import load_tokenizer
from llmkit.protocol.common.writer import PendingReply, ReplyContext
from llmkit.protocol.openai.completions import CompletionWriter
from llmkit.protocol.openai.requests import CompletionRequest
from llmkit.server import reply
from llmkit.server.output_budget import OutputBudget


@pytest.fixture
def events_of(tiny_model, monkeypatch):
    """Streams a token for each letter, `gap` seconds apart, and then fails."""
    tokenizer = load_tokenizer(tiny_model, trust_remote_code=False)
    service = SimpleNamespace(tokenizer=tokenizer, config=FrontendConfig(stream_interval=100))
    clock, sent = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(reply, "time", SimpleNamespace(monotonic=lambda: clock.now))

    async def send(message):
        sent.append(message.get("body", b""))

    async def run(letters, gap):
        request = CompletionRequest(prompt="", stream=True)
        writer = CompletionWriter(service, request, ReplyContext(request_id="a", model="m"), 1)
        choice = Choice(0, Prompt([5]), SamplingParams(), tokenizer, frozenset())
        generation = Generation({"a": choice}, lambda *_: None)
        answer = reply.ReplyResponse(
            PendingReply(generation, writer), SimpleNamespace(state="ready"), OutputBudget(2**30)
        )
        sending = asyncio.create_task(answer({"type": "http"}, asyncio.Event().wait, send))
        for letter in letters:
            clock.now += gap
            [token_id] = tokenizer.encode(letter, add_special_tokens=False)
            generation.receive(EngineOutput(request_id="a", token_id=token_id))
            while choice.has_unread:
                await asyncio.sleep(0)
        generation.receive(EngineOutput(request_id="a", error=EngineError("It broke.")))
        await sending
        return b"".join(sent).decode().split("\n\n")[:-1]

    return lambda letters, gap=0: asyncio.run(run(letters, gap))


def test_an_error_follows_the_tokens_that_were_held(events_of):
    *chunks, error, done = (event.removeprefix("data: ") for event in events_of("abcd"))
    assert [json.loads(chunk)["choices"][0]["text"] for chunk in chunks] == ["a", "bcd"]
    assert (json.loads(error)["error"]["message"], done) == ("It broke.", "[DONE]")


def test_a_stream_is_kept_alive_while_its_tokens_are_held(events_of):
    assert events_of("abcdefg", gap=0.5).count(": keep-alive") == 3
