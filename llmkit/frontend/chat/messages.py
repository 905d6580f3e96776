"""Checks a client's messages, and gives them the shape that chat templates expect."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from llmkit.errors import RequestError
from llmkit.frontend.checks import check_list, short_repr

# The parts that hold text, and the key under which each holds it.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


class TemplateFeatures(msgspec.Struct, frozen=True, kw_only=True):
    """The forms of message that a chat template can read."""

    # When content is passed as a list of parts. "user" does so only for a user's messages, because
    # templates that read those often garble the parts of other roles.
    parts: Literal["never", "user", "always"] = "never"
    knows_developer: bool = False
    short_call_ids: bool = False  # Mistral's templates insist on nine letters or digits


def read_messages(messages: object, features: TemplateFeatures) -> list[dict[str, Any]]:
    """Checks messages, and returns copies in the form that the template can read."""
    items = check_list("messages", messages, "messages")
    if not items:
        raise RequestError("messages is empty.", "messages")
    return [_read_message(f"messages[{i}]", item, features) for i, item in enumerate(items)]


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
    content = message.get("content", "" if role == "assistant" else None)
    message["content"] = _read_content(f"{path}.content", content, role, features)

    if (reasoning := message.get("reasoning", message.get("reasoning_content"))) is not None:
        if not isinstance(reasoning, str):
            raise _malformed(f"{path}.reasoning", "text", reasoning)
        message["reasoning"] = message["reasoning_content"] = reasoning
    if "function_call" in message:
        raise RequestError(f"{path} has a function_call. Write it as tool_calls.", "messages")
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise _malformed(f"{path}.tool_calls", "a list of calls", calls)
        message["tool_calls"] = [
            _read_call(f"{path}.tool_calls[{i}]", call, features) for i, call in enumerate(calls)
        ]
    if "tool_call_id" in message:
        message["tool_call_id"] = _read_id(
            f"{path}.tool_call_id", message["tool_call_id"], features
        )
    return message


def _read_content(
    path: str, content: object, role: str, features: TemplateFeatures
) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        texts = [content]
        keep_apart = features.parts == "always"
    elif isinstance(content, list | tuple):
        texts = [_read_part(f"{path}[{i}]", part) for i, part in enumerate(content)]
        keep_apart = features.parts == "always" or features.parts == role == "user"
    else:
        raise _malformed(path, "text or a list of text parts", content)
    return [{"type": "text", "text": text} for text in texts] if keep_apart else "\n".join(texts)


def _read_part(path: str, part: object) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else part
    if not isinstance(part, Mapping) or not isinstance(kind, str) or kind not in _TEXT_KEYS:
        raise _malformed(path, "of type 'text', as this model reads nothing else", kind)
    if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
        raise _malformed(f"{path}.{_TEXT_KEYS[kind]}", "text", text)
    return text


def _read_call(path: str, call: object, features: TemplateFeatures) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        raise _malformed(path, "an object with a function", call)
    if not isinstance(name := function.get("name"), str):
        raise _malformed(f"{path}.function.name", "text", name)
    arguments = _read_arguments(f"{path}.function.arguments", function.get("arguments"))
    read = {**call, "function": {"name": name, "arguments": arguments}}
    if call.get("id") is not None:
        read["id"] = _read_id(f"{path}.id", call["id"], features)
    return read


def _read_arguments(path: str, given: object) -> Mapping[str, Any]:
    """Parses a call's arguments from their JSON string, which a template would quote again."""
    arguments = given or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments) or {}
        except (ValueError, RecursionError, msgspec.DecodeError):
            arguments = None
    if not isinstance(arguments, Mapping):
        raise _malformed(path, "a JSON object", given)
    return arguments


def _read_id(path: str, call_id: object, features: TemplateFeatures) -> str:
    if not isinstance(call_id, str):
        raise _malformed(path, "text", call_id)
    if features.short_call_ids and not _SHORT_ID.fullmatch(call_id):
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
    return call_id


def _malformed(path: str, rule: str, value: object) -> RequestError:
    return RequestError(f"{path} must be {rule}, not {short_repr(value)}.", "messages")
