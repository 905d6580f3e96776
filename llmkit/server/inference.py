"""The routes that use the model or its tokenizer."""

import functools
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from llmkit.config.server import ServerConfig
from llmkit.errors import RequestError
from llmkit.frontend.service import Service
from llmkit.protocol.anthropic import wire as anthropic
from llmkit.protocol.anthropic.messages import count_tokens, start_message
from llmkit.protocol.common.models import ServedModels
from llmkit.protocol.common.requests import EngineRequest, SamplingRequest
from llmkit.protocol.common.writer import PendingReply, ReplyContext
from llmkit.protocol.openai import replies, tokenize
from llmkit.protocol.openai.chat import start_chat
from llmkit.protocol.openai.completions import start_completion
from llmkit.protocol.openai.pooling.routes import POOLING_ROUTES
from llmkit.protocol.openai.pooling.start import start_pooling
from llmkit.protocol.openai.pooling.wire import PoolingBase
from llmkit.protocol.openai.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from llmkit.protocol.openai.responses.create import start_response
from llmkit.protocol.openai.responses.store import ResponseStore
from llmkit.protocol.openai.responses.wire import DeletedResponse, ResponseObject, ResponsesRequest
from llmkit.server.load_report import FORMAT_HEADER, check_format
from llmkit.server.output_budget import OutputBudget
from llmkit.server.reply import ReplyResponse, VectorsResponse
from llmkit.server.routes import Route
from llmkit.server.stats import StatsLog
from llmkit.server.traffic import TrafficMonitor

R = TypeVar("R", bound=SamplingRequest)
# Submits a request. It returns bytes for a stream that has already ended.
Starter = Callable[[Service, R, ReplyContext], Awaitable[PendingReply | bytes]]


class InferenceRoutes:
    """The handlers of the APIs' routes. Each passes its request to a part of `protocol`."""

    def __init__(
        self,
        service: Service,
        config: ServerConfig,
        model: str,
        traffic: TrafficMonitor,
        stats: StatsLog | None,
    ) -> None:
        self.names = config.served_model_name or [model]
        self._models = ServedModels(self.names, service.adapters)
        self.budget = OutputBudget(config.max_unsent_output_bytes)
        self.store = ResponseStore(config.max_stored_response_bytes)
        self._service, self._config, self._model = service, config, model
        self._traffic, self._stats = traffic, stats
        self._created = int(time.time())

    def routes(self) -> list[Route]:
        stored = "/v1/responses/{response_id}"
        routes = [
            Route(
                "POST",
                "/v1/completions",
                self.completions,
                "Continue a prompt",
                CompletionRequest,
                _reply_of("CompletionResponse", list[replies.CompletionChoice]),
                streams=True,
            ),
            Route(
                "POST",
                "/v1/chat/completions",
                self.chat_completions,
                "Answer a conversation",
                ChatRequest,
                _reply_of("ChatResponse", list[replies.ChatChoice]),
                streams=True,
            ),
            Route(
                "POST",
                "/v1/responses",
                self.responses,
                "Answer a list of items",
                ResponsesRequest,
                ResponseObject,
                streams=True,
            ),
            Route("GET", stored, self.retrieve, "A stored response", reply=ResponseObject),
            Route("DELETE", stored, self.delete, "Delete a stored response", reply=DeletedResponse),
            Route(
                "POST",
                "/v1/messages",
                self.messages,
                "Answer a conversation, in Anthropic's format",
                anthropic.MessagesRequest,
                anthropic.Message,
                streams=True,
                error=anthropic.MessagesError,
            ),
            Route(
                "POST",
                "/v1/messages/count_tokens",
                self.count_tokens,
                "Count the tokens of such a conversation",
                anthropic.CountTokensRequest,
                anthropic.TokenCount,
                error=anthropic.MessagesError,
            ),
            *(
                Route("POST", path, self.pool, route.summary, route.request, route.reply)
                for path, route in POOLING_ROUTES.items()
            ),
            Route("GET", "/v1/models", self.models, "The served names", reply=replies.ModelList),
            Route(
                "GET",
                "/v1/models/{model:path}",
                self.model,
                "One served name",
                reply=replies.ModelCard,
            ),
            Route(
                "POST",
                "/tokenize",
                self.tokenize,
                "Turn a prompt or messages into token ids",
                TokenizeRequest,
                replies.TokenizeResponse,
            ),
            Route(
                "POST",
                "/detokenize",
                self.detokenize,
                "Turn token ids into text",
                DetokenizeRequest,
                replies.DetokenizeResponse,
            ),
        ]
        if self._config.enable_tokenizer_info_endpoint:
            summary, reply = "Special tokens and the chat template", replies.TokenizerInfo
            routes.append(Route("GET", "/tokenizer_info", self.describe, summary, reply=reply))
        return routes

    async def models(self, http: Request) -> replies.ModelList:
        return replies.ModelList(
            [self._card(name) for name in (*self.names, *self._service.adapters.named)]
        )

    async def model(self, http: Request) -> replies.ModelCard:
        self._models.check(name := http.path_params["model"])
        return self._card(name or self.names[0])

    async def completions(self, http: Request, request: CompletionRequest) -> Response:
        return await self._answer(http, request, start_completion)

    async def chat_completions(self, http: Request, request: ChatRequest) -> Response:
        return await self._answer(http, request, start_chat)

    async def responses(self, http: Request, request: ResponsesRequest) -> Response:
        return await self._answer(
            http, request, functools.partial(start_response, store=self.store)
        )

    async def retrieve(self, http: Request) -> Response:
        if http.query_params.get("stream", "false").lower() != "false":
            raise RequestError("A stored response cannot be streamed. Drop stream.", "stream")
        body = self.store.body(http.path_params["response_id"])
        return Response(body, media_type="application/json")

    async def delete(self, http: Request) -> object:
        self.store.delete(response_id := http.path_params["response_id"])
        return DeletedResponse(response_id)

    async def messages(self, http: Request, request: anthropic.MessagesRequest) -> Response:
        return await self._answer(http, request, start_message)

    async def count_tokens(self, http: Request, request: anthropic.CountTokensRequest) -> object:
        self._models.check(request.model)
        return await count_tokens(self._service, request)

    async def pool(self, http: Request, request: PoolingBase) -> Response:
        context, load_format = await self._admit(http, request)
        reply = await start_pooling(self._service, request, context)
        return VectorsResponse(reply, self._service.engine, self.budget, load_format)

    async def tokenize(self, http: Request, request: TokenizeRequest) -> object:
        self._models.check(request.model)
        return await tokenize.tokenize(self._service, request)

    async def detokenize(self, http: Request, request: DetokenizeRequest) -> object:
        self._models.check(request.model)
        return await tokenize.detokenize(self._service, request)

    async def describe(self, http: Request) -> object:
        return await tokenize.tokenizer_info(self._service)

    def _card(self, name: str) -> replies.ModelCard:
        root, parent = self._model, None
        if adapter := self._service.adapters.named.get(name):
            root, base = adapter.source.path, adapter.source.base_model_name
            parent = base if base in self.names else self.names[0]
        return replies.ModelCard(
            id=name,
            created=self._created,
            owned_by="llmkit",
            root=root,
            parent=parent,
            max_model_len=self._service.engine.max_model_len,
            permission=[],
        )

    async def _admit(
        self, http: Request, request: EngineRequest
    ) -> tuple[ReplyContext, str | None]:
        """Returns what the reply needs beside the body, and the format of its load report."""
        model, adapter = await self._models.choose(request.model)
        load_format = check_format(http.headers.get(FORMAT_HEADER))
        if self._stats:
            self._stats.wake()
        context = ReplyContext(
            request_id=self._traffic.identify(http.scope, request),
            model=model,
            adapter=adapter,
            priority_header=http.headers.get("x-vllm-priority"),
        )
        return context, load_format

    async def _answer(self, http: Request, request: R, start: Starter[R]) -> Response:
        context, load_format = await self._admit(http, request)
        reply = await start(self._service, request, context)
        if isinstance(reply, bytes):
            return Response(reply, media_type="text/event-stream")
        return ReplyResponse(reply, self._service.engine, self.budget, load_format)


def _reply_of(name: str, choices: object) -> type:
    """Makes a route's response type for OpenAPI, since one schema cannot hold both choice types."""
    bases = (replies.Completion,)
    return msgspec.defstruct(name, [("choices", choices)], bases=bases, kw_only=True)
