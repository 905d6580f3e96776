"""The forms of a prompt that `LLM` and `AsyncLLM` take."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from llmkit.errors import RequestError
from llmkit.frontend.checks import check_text, check_token_ids, invalid_value, short_repr
from llmkit.frontend.images.inputs import ImageInput, refuse_other_media

_MEDIA, _OVERRIDES = "multi_modal_data", "mm_processor_kwargs"


class TextPrompt(TypedDict):
    """A prompt that llmkit tokenizes."""

    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any] | None]  # {"image": a PIL image, or a list}
    mm_processor_kwargs: NotRequired[Mapping[str, Any] | None]


class TokensPrompt(TypedDict):
    """A prompt that is already tokenized. No special token is added to it."""

    prompt_token_ids: list[int]
    multi_modal_data: NotRequired[Mapping[str, Any] | None]
    mm_processor_kwargs: NotRequired[Mapping[str, Any] | None]


PromptType = str | Sequence[int] | TextPrompt | TokensPrompt | Mapping[str, Any]


class ImagePrompt(NamedTuple):
    """A text or token ids with a placeholder for each image, and those images."""

    prompt: str | list[int]
    images: Sequence[ImageInput]
    overrides: Mapping[str, Any] | None  # mm_processor_kwargs


def read_prompt(
    prompt: object, mm_processor_kwargs: Mapping[str, Any] | None = None
) -> str | list[int] | ImagePrompt:
    """Reads a prompt in any form. Its own `mm_processor_kwargs` win over the argument."""
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, Mapping):
        return check_token_ids("prompt", prompt)
    keys = prompt.keys() - {_MEDIA, _OVERRIDES}
    content: str | list[int]
    if keys == {"prompt"}:
        content = check_text("prompt", prompt["prompt"])
    elif keys == {"prompt_token_ids"}:
        content = check_token_ids("prompt", prompt["prompt_token_ids"])
    else:
        raise RequestError(
            f"A prompt has one key, 'prompt' or 'prompt_token_ids', besides {_MEDIA!r} and "
            f"{_OVERRIDES!r}, but this has {list(prompt)}.",
            "prompt",
        )
    if not (images := _read_images(prompt.get(_MEDIA))):
        return content
    return ImagePrompt(content, images, prompt.get(_OVERRIDES) or mm_processor_kwargs)


def read_text_prompt(prompt: object) -> str | list[int]:
    """Reads a prompt for a pooling model."""
    if isinstance(read := read_prompt(prompt), ImagePrompt):
        raise read.images[0].refusal("is an image, but llmkit embeds and scores only text.")
    return read


def _read_images(media: object) -> list[ImageInput]:
    if media is None:
        return []
    if not isinstance(media, Mapping):
        raise invalid_value(_MEDIA, "a mapping such as {'image': image}", media)
    for kind in media.keys() - {"image"}:
        refuse_other_media(kind, f"An entry of {_MEDIA}", _MEDIA)
        raise RequestError(f"{_MEDIA} may have the key 'image', not {short_repr(kind)}.", _MEDIA)
    given, place = media.get("image", ()), f"{_MEDIA}['image']"
    if not isinstance(given, list | tuple):
        return [ImageInput(given, place, _MEDIA)]
    return [ImageInput(each, f"{place}[{index}]", _MEDIA) for index, each in enumerate(given)]
