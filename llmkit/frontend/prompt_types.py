"""The forms of a prompt that `LLM` and `AsyncLLM` take."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from llmkit.errors import RequestError
from llmkit.frontend.checks import check_text, check_token_ids


class TextPrompt(TypedDict):
    """A prompt that llmkit tokenizes."""

    prompt: str


class TokensPrompt(TypedDict):
    """A prompt that is already tokenized. No special token is added to it."""

    prompt_token_ids: list[int]


PromptType = str | Sequence[int] | TextPrompt | TokensPrompt | Mapping[str, Any]


def read_prompt(prompt: object) -> str | list[int]:
    """Returns the text or the token ids of a prompt in any form."""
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
