"""Checks of single values. Each raises a RequestError that names the field."""

import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral, Real

from llmkit.errors import RequestError


def invalid_value(name: str, rule: str, value: object) -> RequestError:
    """Returns the error "`name` must be `rule`, not `value`"."""
    return RequestError(f"{name} must be {rule}, not {short_repr(value)}.", name)


def short_repr(value: object) -> str:
    """Formats a client's value for an error message, shortened and on one line."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python will not print an integer of thousands of digits
        return "a number that large"


def check_integer(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise invalid_value(name, f"a whole number from {low} to {high}", value)
    return int(value)


def check_number(name: str, value: object, low: float, high: float) -> float:
    # Written so that NaN, for which every comparison is false, fails.
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= value <= high:  # type: ignore[operator]
        raise invalid_value(name, f"a number from {low:g} to {high:g}", value)
    return float(value)


def check_boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise invalid_value(name, "true or false", value)
    return value


def check_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise invalid_value(name, "text", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{name} is not valid Unicode: character {error.start} is a lone surrogate.", name
        ) from None
    return value


def check_list(name: str, value: object, of: str) -> list[object]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise invalid_value(name, f"a list of {of}", value)
    return list(value)


def check_token_ids(name: str, value: object, vocab_size: int = 2**31) -> list[int]:
    items = check_list(name, value, "token ids")
    ids = [item if type(item) is int else _as_token_id(name, item) for item in items]
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise invalid_value(name, f"made of token ids from 0 to {vocab_size - 1}", extreme)
    return ids


def _as_token_id(name: str, item: object) -> int:
    if isinstance(item, bool) or not isinstance(item, Integral):
        raise invalid_value(name, "made of token ids", item)
    return int(item)
