"""Checks a client's messages, and gives them the shape that chat templates expect."""

import itertools
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from llmkit.errors import RequestError
from llmkit.frontend.chat.call_ids import restyled_id
from llmkit.frontend.checks import check_list, short_repr
from llmkit.frontend.images.inputs import ImageInput, read_image_part

# The parts that hold text, and the key under which each holds it.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_KEYS = {"thinking": "thinking", "reasoning": "text", "reasoning_text": "text"}
_IMAGE_PART = {"type": "image"}

Part = str | ImageInput


class TemplateFeatures(msgspec.Struct, frozen=True, kw_only=True):
    """The forms of message that a chat template can read."""

    # When content is passed as a list of parts. "user" does so only for a user's messages, because
    # templates that read those often garble the parts of other roles.
    parts: Literal["never", "user", "always"] = "never"
    knows_developer: bool = False
    takes_several_systems: bool = True  # it shows each of several system messages at the start
    takes_late_system: bool = True  # it shows a later system message, and in its place
    takes_consecutive_users: bool = True  # it does not reject two user messages in a row
    efforts: Mapping[str, str] = {}  # the nearest level to each reasoning effort that it rejects
    call_ids: str = "long"  # the style of a `CallFormat`
    is_harmony: bool = False
    image_roles: frozenset[str] = frozenset()  # those for which it writes a part of type image
    image_marker: str = ""  # the text that stands for an image in a message of any other role


def read_messages(
    messages: object, features: TemplateFeatures
) -> tuple[list[dict[str, Any]], list[ImageInput]]:
    """Checks messages. Returns copies in the form that the template can read, and their images."""
    items = check_list("messages", messages, "messages")
    if not items:
        raise RequestError("messages is empty.", "messages")
    read = [_read_message(f"messages[{i}]", item, features) for i, item in enumerate(items)]
    _restyle_ids(read, features.call_ids)
    images = [part for each in read for part in each["content"] if not isinstance(part, str)]
    return [_with_content(message, features) for message in _arranged(read, features)], images


def parse_arguments(text: str) -> Mapping[str, Any]:
    """Parses a call's arguments, which a template would otherwise quote again.

    A model can write them badly, or be cut off. The conversation must still go on, so they are
    wrapped in an object.
    """
    try:
        arguments = msgspec.json.decode(text if text.strip() not in ("", "null") else "{}")
    except (ValueError, RecursionError, msgspec.DecodeError):
        arguments = None
    return arguments if isinstance(arguments, Mapping) else {"INVALID_JSON": text}


def _arranged(messages: list[dict[str, Any]], features: TemplateFeatures) -> list[dict[str, Any]]:
    """Merges messages that the template would reject or drop.

    A later system message becomes the user's. Moved to the front, it would change the prompt's
    start on every turn, and so defeat the prefix cache.
    """
    arranged: list[dict[str, Any]] = []
    at_start = True
    for message in messages:
        is_system = message["role"] in ("system", "developer")
        at_start &= is_system
        if is_system and not at_start and not features.takes_late_system:
            message["role"] = "user"
        is_repeat = bool(arranged) and arranged[-1]["role"] == message["role"] == "user"
        if (at_start and arranged and not features.takes_several_systems) or (
            is_repeat and not features.takes_consecutive_users
        ):
            first, *rest = message["content"]
            # A line break sets the two apart.
            start = [f"\n{first}"] if isinstance(first, str) else ["\n", first]
            arranged[-1]["content"] += [*start, *rest]
        else:
            arranged.append(message)
    return arranged


def _with_content(message: dict[str, Any], features: TemplateFeatures) -> dict[str, Any]:
    """Turns the message's list of texts and images into the form that the template reads."""
    parts = message["content"]
    if message["role"] in features.image_roles and not all(isinstance(p, str) for p in parts):
        typed = [{"type": "text", "text": p} if isinstance(p, str) else _IMAGE_PART for p in parts]
        return message | {"content": typed}
    texts = [part if isinstance(part, str) else features.image_marker for part in parts]
    if features.parts == "always" or (features.parts == message["role"] and len(texts) > 1):
        return message | {"content": [{"type": "text", "text": text} for text in texts]}
    return message | {"content": "\n".join(texts)}


def _read_message(path: str, given: object, features: TemplateFeatures) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise _malformed(path, "an object with a role and content", given)
    # Templates test whether a key is there, and clients send back replies with all their nulls.
    message = {key: value for key, value in given.items() if value is not None}
    role = message.get("role")
    if not role or not isinstance(role, str):
        raise _malformed(f"{path}.role", "a name such as 'user'", role)
    if role == "developer" and not features.knows_developer:
        message["role"] = "system"
    content = message.get("content", "" if role in ("assistant", "tool") else None)
    texts, thoughts = _read_content(f"{path}.content", content, role)
    if refusal := message.pop("refusal", None):
        texts = [*filter(None, texts), _read_text(f"{path}.refusal", refusal)]
    message["content"] = texts or [""]

    reasoning = message.get("reasoning", message.get("reasoning_content", thoughts or None))
    if reasoning is not None:
        reasoning = _read_text(f"{path}.reasoning", reasoning)
        message["reasoning"] = message["reasoning_content"] = reasoning
    if "function_call" in message:
        raise RequestError(f"{path} has a function_call. Write it as tool_calls.", "messages")
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise _malformed(f"{path}.tool_calls", "a list of calls", calls)
        message["tool_calls"] = [
            _read_call(f"{path}.tool_calls[{i}]", call) for i, call in enumerate(calls)
        ]
    if "tool_call_id" in message:
        _read_text(f"{path}.tool_call_id", message["tool_call_id"])
    return message


def _read_content(path: str, content: object, role: str) -> tuple[list[Part], str]:
    """Returns the texts and images, and the reasoning that some clients send back among them."""
    if isinstance(content, str):
        return [content], ""
    if not isinstance(content, list | tuple):
        raise _malformed(path, "text or a list of parts", content)
    keys = _TEXT_KEYS | _REASONING_KEYS if role == "assistant" else _TEXT_KEYS
    parts, thoughts = list[Part](), list[str]()
    for index, part in enumerate(content):
        if isinstance(part, str | ImageInput):
            parts.append(part)
            continue
        kind = part.get("type") if isinstance(part, Mapping) else None
        key = isinstance(kind, str) and keys.get(kind)
        if not key:
            place = f"{path}[{index}]"
            if not (image := isinstance(part, Mapping) and read_image_part(place, part)):
                raise _malformed(place, "of type 'text' or 'image_url'", kind or part)
            parts.append(image)
            continue
        if part.get(key, "") is not None:
            text = _read_text(f"{path}[{index}].{key}", part.get(key))
            if kind in _TEXT_KEYS:
                parts.append(text)
            else:
                thoughts.append(text)
    return parts, "".join(thoughts)


def _read_text(path: str, text: object) -> str:
    if not isinstance(text, str):
        raise _malformed(path, "text", text)
    return text


def _read_call(path: str, call: object) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        raise _malformed(path, "an object with a function", call)
    name = _read_text(f"{path}.function.name", function.get("name"))
    arguments = _read_arguments(f"{path}.function.arguments", function.get("arguments"))
    read = {**call, "function": {"name": name, "arguments": arguments}}
    if call.get("id") is not None:
        _read_text(f"{path}.id", call["id"])
    return read


def _read_arguments(path: str, given: object) -> Mapping[str, Any]:
    arguments = parse_arguments(given) if isinstance(given, str) else given or {}
    if not isinstance(arguments, Mapping):
        raise _malformed(path, "a JSON object", given)
    return arguments


def _restyle_ids(messages: list[dict[str, Any]], style: str) -> None:
    """Rewrites the ids that another model or server wrote, in the style that this model knows."""
    renamed: dict[str, str] = {}
    numbers = itertools.count()
    for message in messages:
        for call, number in zip(message.get("tool_calls", ()), numbers, strict=False):
            if (given := call.get("id")) is not None:
                call["id"] = renamed[given] = restyled_id(
                    style, given, call["function"]["name"], number
                )
        if (given := message.get("tool_call_id")) is not None:
            message["tool_call_id"] = renamed.get(given) or restyled_id(style, given, "", 0)


def _malformed(path: str, rule: str, value: object) -> RequestError:
    return RequestError(f"{path} must be {rule}, not {short_repr(value)}.", "messages")
