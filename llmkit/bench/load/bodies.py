"""Builds the JSON body of each benchmark request."""

from collections.abc import Sequence
from typing import Any

import msgspec

from llmkit.bench.options.serve import RequestConfig

Message = dict[str, str]

_SAMPLING_OPTIONS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)


class BodyBuilder:
    """Builds request bodies from the sampling options that all requests of a run share."""

    def __init__(self, config: RequestConfig, *, is_chat: bool, is_synthetic: bool) -> None:
        self._is_chat, self._extra = is_chat, config.extra_body
        options = {"include_usage": True}
        if config.continuous_usage_stats:
            options["continuous_usage_stats"] = True
        common: dict[str, Any] = {"stream": True, "stream_options": options}
        if is_chat and config.logprobs is not None:
            common |= {"logprobs": True, "top_logprobs": config.logprobs}
        elif not is_chat:  # as vLLM's client does, so that a model's own penalty does not apply
            common |= {"repetition_penalty": 1.0, "logprobs": config.logprobs}
        if is_synthetic if config.ignore_eos is None else config.ignore_eos:
            common["ignore_eos"] = True
        given = {name: getattr(config, name) for name in _SAMPLING_OPTIONS}
        self._common = common | {name: value for name, value in given.items() if value is not None}

    @property
    def ignores_eos(self) -> bool:
        return bool((self._common | self._extra).get("ignore_eos"))

    def write(
        self,
        model: str,
        messages: list[Message],
        output_len: int,
        more: Sequence[str] = (),
        image_parts: Sequence[msgspec.Raw] = (),
    ) -> msgspec.Raw:
        """Encode one request's body. The completions API gets the last message as its prompt."""
        own: dict[str, Any] = {"prompt": messages[-1]["content"], "max_tokens": output_len}
        if self._is_chat:
            own = {
                "messages": _with_images(messages, image_parts),
                "max_completion_tokens": output_len,
            }
        body = {"model": model, **own, **self._common, **self._extra}
        return msgspec.Raw(msgspec.json.encode(body))


def _with_images(messages: list[Message], image_parts: Sequence[msgspec.Raw]) -> Sequence[object]:
    """Put the images after the text of the last message, as vLLM's client does."""
    if not image_parts:
        return messages
    *earlier, last = messages
    parts = [{"type": "text", "text": last["content"]}, *image_parts]
    return [*earlier, {**last, "content": parts}]


class PoolingBodyBuilder(BodyBuilder):
    """Builds the bodies of requests for embeddings, or for a ranking."""

    def __init__(self, config: RequestConfig, *, is_rerank: bool) -> None:
        super().__init__(config, is_chat=False, is_synthetic=False)
        self._is_rerank = is_rerank

    def write(
        self,
        model: str,
        messages: list[Message],
        output_len: int,
        more: Sequence[str] = (),
        image_parts: Sequence[msgspec.Raw] = (),
    ) -> msgspec.Raw:
        text = messages[-1]["content"]
        own = {"query": text, "documents": more} if self._is_rerank else {"input": [text, *more]}
        # As vLLM's client does, because many of these models take only short texts.
        body = {"model": model, **own, "truncate_prompt_tokens": -1, **self._extra}
        return msgspec.Raw(msgspec.json.encode(body))
