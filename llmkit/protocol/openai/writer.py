"""What completions and chat completions share: the envelope, usage and `--stream-interval`."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import msgspec

from llmkit.frontend.generation import Delta, Generation
from llmkit.frontend.logprobs import TokenNamer
from llmkit.frontend.service import Service
from llmkit.frontend.thread_pools import pool_for
from llmkit.protocol.openai.requests import GenerationRequest, StreamOptions
from llmkit.protocol.openai.responses import (
    Choices,
    Completion,
    ObjectName,
    PromptTokensDetails,
    Usage,
)

_MAX_ITEMS_ON_THE_LOOP = 2000  # a few milliseconds of formatting
_CHARACTERS_PER_ITEM = 2  # formatting one item costs as much as tokenizing two characters


class ReplyContext(msgspec.Struct, frozen=True, kw_only=True):
    """What a reply needs that is not in the request's body."""

    request_id: str
    model: str
    priority_header: str | None = None


def encode_each(choices: Iterable[object]) -> list[msgspec.Raw]:
    """Encodes choices one at a time, because the JSON encoder holds the GIL during each call."""
    return [msgspec.Raw(msgspec.json.encode(choice)) for choice in choices]


def _join(earlier: Delta, later: Delta) -> Delta:
    return msgspec.structs.replace(
        later,
        text=earlier.text + later.text,
        token_ids=earlier.token_ids + later.token_ids,
        logprobs=earlier.logprobs + later.logprobs,
        text_offsets=earlier.text_offsets + later.text_offsets,
    )


class Writer(ABC):
    """Turns one request's deltas into its whole reply, or into the chunks of its stream."""

    id_prefix: str
    chunk_name: ObjectName

    def __init__(
        self,
        service: Service,
        request: GenerationRequest,
        context: ReplyContext,
        prompt_tokens: int,
    ) -> None:
        self._config = service.config
        self._tokenizer = service.tokenizer
        self.request = request
        self._repeats_prompt = request.return_token_ids
        self._parses_tokens = False
        self._context = context
        self.id = self.id_prefix + context.request_id
        self._created = int(time.time())
        options = request.stream_options or StreamOptions()
        forced = service.config.enable_force_include_usage
        self._usage_at_end = forced or bool(options.include_usage)
        continuous = bool(options.include_usage and options.continuous_usage_stats)
        self._usage_always = forced or continuous or not request.stream  # in every envelope
        self._held: dict[int, Delta] = {}  # by choice, until `--stream-interval` tokens have come
        self._prompt_tokens = prompt_tokens
        self._cached_tokens = self._completion_tokens = 0
        self._names: TokenNamer = service.tokenizer.token_text
        as_ids = request.return_tokens_as_token_ids
        if service.config.return_tokens_as_token_ids if as_ids is None else as_ids:
            self._names = "token_id:{}".format

    @abstractmethod
    def whole(self, results: Sequence[Delta]) -> Completion: ...

    @abstractmethod
    def _chunks(self, delta: Delta) -> list[Completion]: ...

    def chunks(self, delta: Delta) -> list[Completion]:
        """Returns the chunks for a delta, or none while `--stream-interval` holds it back."""
        if held := self._held.pop(delta.choice.index, None):
            delta = _join(held, delta)
        if (
            delta.first
            or delta.finish_reason
            or len(delta.token_ids) >= self._config.stream_interval
        ):
            return self._chunks(delta)
        self._held[delta.choice.index] = delta
        return []

    def held_chunks(self) -> list[Completion]:
        """Returns what `--stream-interval` still holds back when an error ends the stream."""
        held, self._held = self._held, {}
        return [chunk for delta in held.values() for chunk in self._chunks(delta)]

    def count_items(self, deltas: Sequence[Delta]) -> int:
        """Estimates the cost of formatting deltas, as a number of values."""
        count = len(deltas)
        for delta in deltas:
            params = delta.choice.params
            if self._parses_tokens:
                count += len(delta.token_ids)
            if delta.logprobs:
                count += len(delta.logprobs) * (1 + (params.logprobs or 0))
            if delta.first and (self._repeats_prompt or params.prompt_logprobs is not None):
                count += len(delta.choice.prompt.token_ids) * (1 + (params.prompt_logprobs or 0))
        return count

    def usage_chunk(self) -> Completion | None:
        """Returns the stream's last chunk, with the usage, if the request or server asks for it."""
        if not self._usage_at_end:
            return None
        return msgspec.structs.replace(self._envelope(self.chunk_name, []), usage=self._usage())

    def _envelope(self, name: ObjectName, choices: Choices) -> Completion:
        return Completion(
            id=self.id,
            object=name,
            created=self._created,
            model=self._context.model,
            choices=choices,
            usage=self._usage() if self._usage_always else None,
        )

    def _usage(self) -> Usage:
        usage = Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self._completion_tokens,
            total_tokens=self._prompt_tokens + self._completion_tokens,
        )
        if self._config.enable_prompt_tokens_details:
            usage.prompt_tokens_details = PromptTokensDetails(cached_tokens=self._cached_tokens)
        return usage


class PendingReply(msgspec.Struct, frozen=True):
    """A request that is running, and the writer that formats its output."""

    generation: Generation
    writer: Writer

    async def whole_body(self) -> bytes:
        """Waits for the whole reply, and returns its JSON. A failure raises an `EngineError`."""
        with self.generation:
            return await self.encode_whole(await self.generation.result())

    async def encode_whole(self, results: Sequence[Delta]) -> bytes:
        return await self.format(lambda all_: msgspec.json.encode(self.writer.whole(all_)), results)

    async def format(
        self, write: Callable[[Sequence[Delta]], bytes], deltas: Sequence[Delta]
    ) -> bytes:
        """Calls `write(deltas)`, in a thread if it would block the event loop for too long."""
        if (items := self.writer.count_items(deltas)) <= _MAX_ITEMS_ON_THE_LOOP:
            return write(deltas)
        return await pool_for(items * _CHARACTERS_PER_ITEM).run(lambda: write(deltas))
