"""Feeds replies by hand, to clients that read only when a test lets them."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from llmkit import SamplingParams
from llmkit.config.frontend import FrontendConfig
from llmkit.engine.request import EngineOutput, TokenLogprobs
from llmkit.frontend.generation import Choice, Generation
from llmkit.frontend.inputs.prompts import Prompt
from llmkit.frontend.tokenization.tokenizer import load_tokenizer
from llmkit.protocol.common.writer import PendingReply, ReplyContext
from llmkit.protocol.openai.completions import CompletionWriter
from llmkit.protocol.openai.requests import CompletionRequest
from llmkit.server.output_budget import OutputBudget
from llmkit.server.reply import ReplyResponse
from tests.support.rig import until
from tests.support.servers import serve

TOKEN = 40
LOGPROBS = TokenLogprobs(TOKEN, -1.0, 1, list(range(40, 60)), [-1.0] * 20)
TOKEN_BYTES = 1744  # with 20 logprobs, as the manual says
ROOM = 1000  # tokens


class Client:
    """A reply, and a client that takes `credit` more ASGI messages."""

    def __init__(self, tokenizer, budget, *, stream, credit):
        service = SimpleNamespace(tokenizer=tokenizer, config=FrontendConfig())
        request = CompletionRequest(prompt="", stream=stream, logprobs=20)
        context = ReplyContext(request_id="a", model="m")
        self.writer = CompletionWriter(service, request, context, 1)
        self.choice = Choice(0, Prompt([5]), SamplingParams(logprobs=20), tokenizer, frozenset())
        self.generation = Generation({"a": self.choice}, lambda *_: None)
        self.credit, self.messages, self.blocked = credit, [], False
        reply = PendingReply(self.generation, self.writer)
        response = ReplyResponse(reply, SimpleNamespace(state="ready"), budget)
        self.task = asyncio.create_task(
            response({"type": "http"}, asyncio.Event().wait, self._send)
        )

    async def _send(self, message):
        self.blocked = not self.credit
        await until(lambda: self.credit)
        self.credit -= 1
        self.messages.append(message)

    def feed(self, tokens, finish_reason=None):
        for left in reversed(range(tokens)):
            output = EngineOutput(request_id="a", token_id=TOKEN, logprobs=LOGPROBS)
            output.finish_reason = None if left else finish_reason
            if not self.generation.aborted:
                self.generation.receive(output)

    async def read(self):
        """Reads to the end, and returns the number of tokens and the error, if any."""
        self.credit = -1
        await self.task
        body = b"".join(message.get("body", b"") for message in self.messages).decode()
        events = body.removesuffix("data: [DONE]\n\n").replace("data: ", "").split("\n\n")
        replies = [json.loads(event) for event in events if event.startswith("{")]
        choices = [choice for reply in replies for choice in reply.get("choices", ())]
        return sum(len(c["logprobs"]["tokens"]) for c in choices), replies[-1].get("error")


@pytest.fixture
def run(tiny_model):
    tokenizer = load_tokenizer(tiny_model, trust_remote_code=False)
    budget = OutputBudget(ROOM * TOKEN_BYTES)

    async def connect(*, stream=True, credit=1):
        client = Client(tokenizer, budget, stream=stream, credit=credit)
        await asyncio.sleep(0)
        return client

    yield lambda test: asyncio.run(test(connect, budget))
    assert (budget.held, budget.accounts) == (0, set())


@pytest.mark.parametrize("stream", [True, False])
def test_a_slow_client_within_the_limit_loses_nothing(run, stream):
    async def test(connect, budget):
        client = await connect(stream=stream)
        client.feed(ROOM, "length")
        await until(lambda: client.blocked)
        assert budget.held == budget.limit
        assert await client.read() == (ROOM, None)

    run(test)


def test_a_client_that_reads_may_get_more_than_the_limit(run):
    async def test(connect, budget):
        client = await connect(credit=-1)
        for finish_reason in (None, None, "length"):
            client.feed(ROOM, finish_reason)
            await until(lambda: not budget.held)
        assert await client.read() == (3 * ROOM, None)

    run(test)


@pytest.mark.parametrize("stream", [True, False])
def test_only_the_reply_that_holds_the_most_fails(run, stream):
    async def test(connect, budget):
        large, small = await connect(stream=stream), await connect()
        large.feed(1)
        await asyncio.sleep(0)
        large.feed(ROOM - 11)
        small.feed(20, "length")
        assert large.generation.aborted and budget.held == 20 * TOKEN_BYTES
        await until(lambda: not large.choice.has_unread)
        _, error = await large.read()
        assert error["code"] == 503 and "--max-unsent-output-bytes" in error["message"]
        assert await small.read() == (20, None)

    run(test)


@pytest.mark.parametrize("stream", [True, False])
def test_a_reply_that_fails_half_sent_is_not_completed(run, stream):
    async def test(connect, budget):
        large, small = await connect(stream=stream, credit=2), await connect()
        large.feed(ROOM, "length")
        await until(lambda: large.blocked)
        small.feed(1, "length")
        await large.task
        assert [message["more_body"] for message in large.messages[1:]] == [True]
        assert await small.read() == (1, None)

    run(test)


@pytest.mark.parametrize("stream", [True, False])
def test_a_writer_that_raises_gives_its_client_an_error(run, stream):
    async def test(connect, budget):
        client = await connect(stream=stream)
        client.writer._names = lambda token_id: 1 / 0
        client.feed(1, "length")
        tokens, error = await client.read()
        assert (tokens, error["code"]) == (0, 500) and "zero" not in error["message"]

    run(test)


def test_the_flag_sets_the_limit_of_a_real_server(tiny_model):
    flags = ("--max-unsent-output-bytes", 500 * TOKEN_BYTES, "--kv-cache-memory-bytes", "16M")
    body = {"prompt": "a", "logprobs": 20, "ignore_eos": True, "n": 2}
    with serve(tiny_model, *flags, "--no-spare-workers") as server:
        over, within = (
            server.http.post("/v1/completions", json=body | {"max_tokens": tokens})
            for tokens in (251, 250)
        )
        assert (over.status_code, within.json()["usage"]["completion_tokens"]) == (503, 500)
        assert server.metrics()["llmkit:unsent_output_bytes"] == 0
        assert "Traceback" not in server.log
