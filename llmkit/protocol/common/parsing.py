"""Parses a request body within the limits on its JSON, and names the field in each error."""

import json
import re
from typing import Any, TypeVar

import msgspec

from llmkit.errors import RequestError
from llmkit.protocol.common.json_shape import check_body
from llmkit.protocol.common.requests import ModelRequest

R = TypeVar("R", bound=ModelRequest)


def parse_body(body: bytes | bytearray, kind: type[R]) -> R:
    """Parses a body. A null counts as omitted, and a field that no API defines is ignored."""
    document = bytes(body)
    check_body(document)
    kind.check_unparsed(document)
    fields = {name: value for name, value in _read_object(document).items() if value is not None}
    _refuse_unsupported(fields, kind)
    request: R = convert(fields, kind)
    request.check_parsed()
    return request


def convert(value: object, kind: Any, path: str = "") -> Any:
    """Checks the type of a body, or of the value at `path` in one. "0.5" passes for 0.5."""
    try:
        return msgspec.convert(value, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        reason, _, at = str(error).partition(" - at ")
    within = re.search(r"`\$([^`]*)`", at)
    place = (path + (within[1] if within else "")).lstrip(".")
    if place:
        raise RequestError(f"{place} is not valid: {reason}.", re.split(r"\W", place)[0])
    if found := re.search(r"missing required field `(\w+)`", reason):
        raise RequestError(f"{found[1]} is required.", found[1])
    raise RequestError(f"The body is not valid: {reason}.")


def _read_object(body: bytes) -> dict[str, Any]:
    try:
        document = msgspec.json.decode(body)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        if field := _find_unreadable_field(body):
            raise RequestError(
                f"{field} holds a value that JSON cannot carry: NaN, infinity or broken Unicode.",
                field,
            ) from None
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise RequestError("The body must be a JSON object.")
    return document


def _find_unreadable_field(body: bytes) -> str | None:
    """Finds the field that holds NaN, infinity or broken Unicode. Python's parser accepts these."""
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return None
    for name, value in document.items() if isinstance(document, dict) else ():
        try:
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            return str(name) if name.isidentifier() else None
    return None


def _refuse_unsupported(fields: dict[str, Any], kind: type[R]) -> None:
    asked = [
        name
        for name, value in fields.items()
        if name in kind.unsupported
        and name not in kind.__struct_fields__
        and value not in kind.unsupported[name]
    ]
    if asked:
        raise RequestError(
            f"llmkit does not support {', '.join(asked)} on this route. Send the request without.",
            asked[0],
        )
