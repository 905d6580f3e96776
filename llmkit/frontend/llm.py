"""`LLM`: vLLM's offline API."""

import asyncio
import itertools
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from numbers import Integral
from typing import Any, Self

from llmkit.config.engine import EngineConfig
from llmkit.config.frontend import API_ONLY, FrontendConfig
from llmkit.config.options import build_section
from llmkit.config.unsupported_flags import check_keyword_options
from llmkit.errors import ConfigError, EngineError, RequestError
from llmkit.frontend.background import BackgroundService, run_batch
from llmkit.frontend.chat.conversation import Conversation
from llmkit.frontend.chat.prepare import Chat, prepare_chat
from llmkit.frontend.checks import check_list, check_text, check_token_ids, invalid_value
from llmkit.frontend.outputs import GenerationError, RequestOutput, build_output
from llmkit.frontend.sampling import SamplingParams
from llmkit.frontend.service import Job, Service, prepare
from llmkit.util.progress import show_count

PromptType = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
ParamsType = SamplingParams | Sequence[SamplingParams] | None

# The server's defaults protect it from its clients. `LLM` has only one caller, which it trusts.
_LOCAL_DEFAULTS = {
    "max_num_queued_reqs": None,
    "max_num_queued_tokens": None,
    "trust_request_chat_template": True,
}


class LLM:
    """A model, loaded in a worker process, to generate from in batches.

    `options` are the flags of `llmkit run`, written with underscores: `max_model_len=4096`.
    The worker ends on `close`, at the end of a `with` block, or when the object is dropped.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        check_keyword_options(options, [*EngineConfig.sections().values(), FrontendConfig])
        if unused := [name for name in API_ONLY if name in options]:
            raise ConfigError(f"{unused[0]} shapes the API's replies, and LLM makes none.")
        values = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in {"model": model, **_LOCAL_DEFAULTS, **options}.items()
        }
        setup = prepare(EngineConfig.from_options(values), build_section(FrontendConfig, values))
        self._background = BackgroundService(setup)
        self._finalizer = weakref.finalize(self, self._background.close)
        self._request_ids = map(str, itertools.count())

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: ParamsType = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt: a text, `{"prompt": ...}` or `{"prompt_token_ids": [...]}`.

        `sampling_params` is one object for all, or one for each. Without it, the model's defaults
        apply. If any prompt is refused, none runs. If the engine fails one, the others finish, and
        then a `GenerationError` brings their outputs. `use_tqdm` shows progress.
        `priority` has a number for each prompt, and needs `scheduling_policy="priority"`.
        """
        inputs = [_read_prompt(prompt) for prompt in _as_many(prompts)]
        encoded = self._background.call(lambda service: service.encoder.encode(inputs))
        params = self._params_for_each(sampling_params, len(encoded))
        priorities = _read_priorities(priority, len(encoded))
        jobs = [
            Job(next(self._request_ids), [prompt], each, priority=rank)
            for prompt, each, rank in zip(encoded, params, priorities, strict=True)
        ]
        return self._run(jobs, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: ParamsType = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of them."""
        items = check_list("messages", messages, "messages")
        chats: list[Any] = items if items and isinstance(items[0], list | tuple) else [items]
        params = self._params_for_each(sampling_params, len(chats))
        if not isinstance(template_kwargs := chat_template_kwargs or {}, Mapping):
            raise invalid_value("chat_template_kwargs", "a mapping", template_kwargs)
        template_tools: list[Any] = check_list("tools", tools or (), "tools")
        conversations = [
            Conversation(
                messages=chat,
                template=chat_template,
                template_tools=template_tools,
                template_kwargs=template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            for chat in chats
        ]
        prepared = self._background.call(
            lambda service: _prepare_chats(service, conversations, params)
        )
        return self._run([chat.job(next(self._request_ids)) for chat in prepared], use_tqdm)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._background.service.tokenizer.pretrained

    def get_default_sampling_params(self) -> SamplingParams:
        """What `generate` and `chat` use when they are given none."""
        defaults = self._background.service.defaults
        return defaults.fill(max_tokens=defaults.max_tokens or SamplingParams().max_tokens)

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Clears the prefix cache, and returns whether it could.

        It fails if another thread's requests are running, unless `reset_running_requests` allows
        them to be recomputed.
        """
        return self._background.call(
            lambda service: service.engine.reset_prefix_cache(reset_running_requests)
        )

    def close(self) -> None:
        """End the worker and free its memory."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, jobs: list[Job], show: bool) -> list[RequestOutput]:
        with show_count("Generating", len(jobs)) if show else nullcontext() as on_progress:
            outcomes = self._background.call(lambda service: run_batch(service, jobs, on_progress))
        tokenizer = self._background.service.tokenizer
        outputs = [
            None if isinstance(outcome, EngineError) else build_output(job.name, outcome, tokenizer)
            for job, outcome in zip(jobs, outcomes, strict=True)
        ]
        if errors := {i: each for i, each in enumerate(outcomes) if isinstance(each, EngineError)}:
            raise GenerationError(outputs, errors)
        return [output for output in outputs if output]

    def _params_for_each(self, given: ParamsType, count: int) -> list[SamplingParams]:
        if given is None:
            given = self.get_default_sampling_params()
        if isinstance(given, SamplingParams):
            return [given.clone()] * count
        items = check_list("sampling_params", given, "SamplingParams, or one for all prompts")
        if len(items) != count:
            raise invalid_value(
                "sampling_params", f"one object, or {count} for as many prompts", len(items)
            )
        return [_read_params(item) for item in items]


async def _prepare_chats(
    service: Service, conversations: list[Conversation], params: list[SamplingParams]
) -> list[Chat]:
    """Prepares chats concurrently, and raises the error of the first bad one in the list."""
    pairs = zip(conversations, params, strict=True)
    preparing = (prepare_chat(service, conversation, each) for conversation, each in pairs)
    chats = []
    for result in await asyncio.gather(*preparing, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        chats.append(result)
    return chats


def _read_params(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise invalid_value("sampling_params", "made of SamplingParams", params)
    return params.clone()


def _read_priorities(priority: object, count: int) -> list[Any]:
    items = [0] * count if priority is None else check_list("priority", priority, "numbers")
    if len(items) != count:
        raise invalid_value("priority", f"{count} numbers, one for each prompt", len(items))
    return items


def _as_many(prompts: object) -> list[object]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    items = check_list("prompts", prompts, "prompts")
    return [items] if items and isinstance(items[0], Integral) else items


def _read_prompt(prompt: object) -> str | list[int]:
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, Mapping):
        return check_token_ids("prompt", prompt)
    if prompt.keys() == {"prompt"}:
        return check_text("prompt", prompt["prompt"])
    if prompt.keys() == {"prompt_token_ids"}:
        return check_token_ids("prompt", prompt["prompt_token_ids"])
    raise RequestError(
        f"A prompt has one key, 'prompt' or 'prompt_token_ids', but this has {list(prompt)}.",
        "prompt",
    )
