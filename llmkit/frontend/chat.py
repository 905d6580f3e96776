"""Renders a conversation with the model's chat template."""

import functools
import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from llmkit.config.frontend import FrontendConfig
from llmkit.errors import ConfigError, RequestError
from llmkit.frontend.checks import check_text
from llmkit.frontend.messages import Dialect, read_messages
from llmkit.frontend.tokenization.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_PROBE = "Probe0text"


class ChatOptions(msgspec.Struct, frozen=True, kw_only=True):
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # a template writes its own
    template: str | None = None
    template_kwargs: Mapping[str, Any] = {}
    tools: Sequence[Mapping[str, Any]] = ()


class ChatRenderer:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, config: FrontendConfig) -> None:
        self._pretrained = tokenizer.pretrained
        self._config = config
        self._dialect = functools.lru_cache(maxsize=8)(self._find_dialect)
        # These would steer transformers rather than reach the template.
        parameters = inspect.signature(self._pretrained.apply_chat_template).parameters
        self._reserved = {"self", "messages", *parameters}
        if clashes := self._clashes(config.default_chat_template_kwargs):
            raise ConfigError(f"--default-chat-template-kwargs cannot set {clashes}.")
        if config.enable_auto_tool_choice and "tool" not in str(self._pretrained.chat_template):
            logger.warning(
                "The chat template never mentions tools, so the model will not be shown them. "
                "Give one that does with --chat-template."
            )

    def render(self, messages: object, options: ChatOptions) -> str:
        self._check(options)
        tools = list(options.tools) or None  # some templates announce even an empty list
        try:
            template = self._pretrained.get_chat_template(options.template, tools)
            text = self._apply(
                read_messages(messages, self._dialect(template)),
                template,
                tools=tools,
                add_generation_prompt=options.add_generation_prompt,
                continue_final_message=options.continue_final_message,
                **options.template_kwargs,
            )
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way it likes
            reason = " ".join(str(error).split())[:300]
            raise RequestError(
                f"The chat template rejects messages: {reason}", "messages"
            ) from error
        return check_text("messages", text)

    def _apply(self, conversation: list[dict[str, Any]], template: str, **settings: Any) -> str:
        settings = self._config.default_chat_template_kwargs | settings
        apply = self._pretrained.apply_chat_template
        return str(apply(conversation, chat_template=template, tokenize=False, **settings))

    def _check(self, options: ChatOptions) -> None:
        if options.template is None and not self._pretrained.chat_template:
            raise RequestError(
                "This model has no chat template, so it cannot take messages. Send a plain "
                "prompt, or give it one with --chat-template.",
                "messages",
            )
        if options.add_generation_prompt and options.continue_final_message:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false.",
                "continue_final_message",
            )
        if clashes := self._clashes(options.template_kwargs):
            raise RequestError(
                f"chat_template_kwargs cannot set {clashes}.", "chat_template_kwargs"
            )

    def _clashes(self, variables: Mapping[str, Any]) -> str:
        return ", ".join(sorted(self._reserved.intersection(variables)))

    def _find_dialect(self, template: str) -> Dialect:
        return Dialect(
            parts=self._find_use_of_parts(template),
            knows_developer="developer" in template,
            short_call_ids=self._config.tool_call_parser == "mistral",
        )

    def _find_use_of_parts(self, template: str) -> Literal["never", "user", "always"]:
        if (chosen := self._config.chat_template_content_format) != "auto":
            return "always" if chosen == "openai" else "never"
        if not self._shows(template, [{"type": "text", "text": _PROBE}]):
            return "never"
        return "user" if self._shows(template, _PROBE) else "always"

    def _shows(self, template: str, content: object) -> bool:
        """Whether the template writes the text, rather than failing or printing a Python list."""
        try:
            text = self._apply([{"role": "user", "content": content}], template)
        except Exception:
            return False
        return _PROBE in text and f"{_PROBE}'" not in text and f'{_PROBE}"}}]' not in text
