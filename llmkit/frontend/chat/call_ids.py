"""The ids of tool calls.

Mistral's templates insist on nine letters or digits, and Kimi reads a function's name from its id.
"""

import hashlib
import re
import secrets
import string
from collections.abc import Mapping, Sequence
from typing import Any

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_ID_LETTERS = string.ascii_letters + string.digits
_NUMBERED_ID = re.compile(r"functions\..+:([0-9]{1,9})")


def new_call_id(style: str, name: str, number: int) -> str:
    """Returns an id in a `CallFormat`'s style. `number` counts the calls of the conversation."""
    if style == "numbered":
        return f"functions.{name}:{number}"
    if style == "short":
        return "".join(secrets.choice(_ID_LETTERS) for _ in range(9))
    return f"chatcmpl-tool-{secrets.token_hex(8)}"


def next_call_number(messages: Sequence[Mapping[str, Any]]) -> int:
    """Returns a number that no call in `messages` has, even if the client dropped early turns."""
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    numbered = (_NUMBERED_ID.fullmatch(call.get("id") or "") for call in calls)
    return max([len(calls), *(int(found[1]) + 1 for found in numbered if found)])


def restyled_id(style: str, call_id: str, name: str, number: int) -> str:
    """Returns an id from the history in a style. It is the same on every turn."""
    if style == "short" and not _SHORT_ID.fullmatch(call_id):
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
    if style == "numbered" and name and not _NUMBERED_ID.fullmatch(call_id):
        return new_call_id(style, name, number)
    return call_id
