"""What completions and chat completions share: the envelope, usage, and the stream's framing."""

import time
from abc import abstractmethod
from collections.abc import Iterable

import msgspec

from llmkit.errors import RequestError
from llmkit.frontend.generation import Delta
from llmkit.frontend.service import Service
from llmkit.protocol.common.errors import Failure
from llmkit.protocol.common.writer import ReplyContext, Writer, token_namer
from llmkit.protocol.openai.errors import error_body
from llmkit.protocol.openai.replies import (
    Choices,
    Completion,
    ObjectName,
    PromptTokensDetails,
    Usage,
)
from llmkit.protocol.openai.requests import GenerationRequest, StreamOptions

_DONE = b"data: [DONE]\n\n"

_encode = msgspec.json.encode


def encode_each(choices: Iterable[object]) -> list[msgspec.Raw]:
    """Encodes choices one at a time, because the JSON encoder holds the GIL during each call."""
    return [msgspec.Raw(_encode(choice)) for choice in choices]


def _event(payload: object) -> bytes:
    return b"data: %b\n\n" % _encode(payload)


class ChunkWriter(Writer):
    """Writes a reply whose stream is a series of chunks, each shaped like the whole reply."""

    id_prefix: str
    chunk_name: ObjectName

    def __init__(
        self,
        service: Service,
        request: GenerationRequest,
        context: ReplyContext,
        prompt_tokens: int,
    ) -> None:
        if request.stream_options and not request.stream:
            raise RequestError("stream_options needs stream to be true.", "stream_options")
        super().__init__(service, request, self.id_prefix + context.request_id)
        self._config = service.config
        self._tokenizer = service.tokenizer
        self.request = request
        self._repeats_prompt = request.return_token_ids
        self._model = context.model
        self._created = int(time.time())
        options = request.stream_options or StreamOptions()
        forced = service.config.enable_force_include_usage
        self._usage_at_end = forced or bool(options.include_usage)
        continuous = bool(options.include_usage and options.continuous_usage_stats)
        self._usage_always = forced or continuous or not request.stream  # in every envelope
        self._prompt_tokens = prompt_tokens
        self._cached_tokens = self._completion_tokens = 0
        self._names = token_namer(service, request.return_tokens_as_token_ids)

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"  # a comment, which readers of server-sent events skip

    def closing(self) -> bytes:
        if not self._usage_at_end:
            return _DONE
        last = self._envelope(self.chunk_name, [])
        last.usage = self._usage()
        return _event(last) + _DONE

    def failing(self, failure: Failure) -> bytes:
        return _event(error_body(failure)) + _DONE

    @abstractmethod
    def _chunks(self, delta: Delta) -> list[Completion]: ...

    def _events_of(self, delta: Delta) -> bytes:
        return b"".join(map(_event, self._chunks(delta)))

    def _envelope(self, name: ObjectName, choices: Choices) -> Completion:
        envelope = Completion(
            id=self.id,
            object=name,
            created=self._created,
            model=self._model,
            choices=choices,
            usage=self._usage() if self._usage_always else None,
        )
        if not self.streams:
            envelope.service_tier = envelope.system_fingerprint = None
            envelope.kv_transfer_params = None
        return envelope

    def _usage(self) -> Usage:
        usage = Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self._completion_tokens,
            total_tokens=self._prompt_tokens + self._completion_tokens,
            prompt_tokens_details=None,
        )
        if self._config.enable_prompt_tokens_details:
            usage.prompt_tokens_details = PromptTokensDetails(cached_tokens=self._cached_tokens)
        return usage
