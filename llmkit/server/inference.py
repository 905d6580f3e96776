"""The routes that use the model or its tokenizer."""

import time

import msgspec
from starlette.requests import Request

from llmkit.config.server import ServerConfig
from llmkit.errors import RequestError
from llmkit.frontend.service import Service
from llmkit.protocol.openai import responses, tokenize
from llmkit.protocol.openai.chat import start_chat
from llmkit.protocol.openai.completions import start_completion
from llmkit.protocol.openai.errors import check_model
from llmkit.protocol.openai.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from llmkit.protocol.openai.writer import ReplyContext
from llmkit.server.output_budget import OutputBudget
from llmkit.server.reply import ReplyResponse
from llmkit.server.routes import Route
from llmkit.server.stats import StatsLog
from llmkit.server.traffic import TrafficMonitor


class InferenceRoutes:
    """The handlers of the OpenAI routes. Each passes its request to `protocol.openai`."""

    def __init__(
        self,
        service: Service,
        config: ServerConfig,
        model: str,
        traffic: TrafficMonitor,
        stats: StatsLog | None,
    ) -> None:
        self.names = config.served_model_name or [model]
        self.budget = OutputBudget(config.max_unsent_output_bytes)
        self._service, self._config, self._model = service, config, model
        self._traffic, self._stats = traffic, stats
        self._created = int(time.time())

    def routes(self) -> list[Route]:
        routes = [
            Route(
                "POST",
                "/v1/completions",
                self.completions,
                "Continue a prompt",
                CompletionRequest,
                _reply_of("CompletionResponse", list[responses.CompletionChoice]),
                streams=True,
            ),
            Route(
                "POST",
                "/v1/chat/completions",
                self.chat_completions,
                "Answer a conversation",
                ChatRequest,
                _reply_of("ChatResponse", list[responses.ChatChoice]),
                streams=True,
            ),
            Route("GET", "/v1/models", self.models, "The served names", reply=responses.ModelList),
            Route(
                "POST",
                "/tokenize",
                self.tokenize,
                "Turn a prompt or messages into token ids",
                TokenizeRequest,
                responses.TokenizeResponse,
            ),
            Route(
                "POST",
                "/detokenize",
                self.detokenize,
                "Turn token ids into text",
                DetokenizeRequest,
                responses.DetokenizeResponse,
            ),
        ]
        if self._config.enable_tokenizer_info_endpoint:
            summary, reply = "Special tokens and the chat template", responses.TokenizerInfo
            routes.append(Route("GET", "/tokenizer_info", self.describe, summary, reply=reply))
        return routes

    async def models(self, http: Request) -> responses.ModelList:
        cards = [
            responses.ModelCard(
                id=name,
                created=self._created,
                owned_by="llmkit",
                root=self._model,
                parent=None,
                max_model_len=self._service.engine.max_model_len,
                permission=[],
            )
            for name in self.names
        ]
        return responses.ModelList(cards)

    async def completions(self, http: Request, request: CompletionRequest) -> ReplyResponse:
        reply = await start_completion(self._service, request, self._admit(http, request))
        return ReplyResponse(reply, self._service.engine, self.budget)

    async def chat_completions(self, http: Request, request: ChatRequest) -> ReplyResponse:
        reply = await start_chat(self._service, request, self._admit(http, request))
        return ReplyResponse(reply, self._service.engine, self.budget)

    async def tokenize(self, http: Request, request: TokenizeRequest) -> object:
        check_model(request.model, self.names)
        return await tokenize.tokenize(self._service, request)

    async def detokenize(self, http: Request, request: DetokenizeRequest) -> object:
        check_model(request.model, self.names)
        return await tokenize.detokenize(self._service, request)

    async def describe(self, http: Request) -> object:
        return await tokenize.tokenizer_info(self._service)

    def _admit(self, http: Request, request: GenerationRequest) -> ReplyContext:
        check_model(request.model, self.names)
        if request.stream_options and not request.stream:
            raise RequestError("stream_options needs stream to be true.", "stream_options")
        if self._stats:
            self._stats.wake()
        return ReplyContext(
            request_id=self._traffic.identify(http.scope, request),
            model=self.names[0],
            priority_header=http.headers.get("x-vllm-priority"),
        )


def _reply_of(name: str, choices: object) -> type:
    """Makes a route's response type for OpenAPI, since one schema cannot hold both choice types."""
    bases = (responses.Completion,)
    return msgspec.defstruct(name, [("choices", choices)], bases=bases, kw_only=True)
