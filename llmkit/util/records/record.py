"""One row of a user's file, with lenient conversion of its values to text and numbers."""

import functools
import json
import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from llmkit.errors import ConfigError

PADDING = " \t\r\n\x0c\xa0\ufeff\x1a"  # joined files have a BOM inside; DOS ends with Ctrl-Z
NOT_TEXT = re.compile("[\x00\ud800-\udfff]")
BAD_BYTES = "there is a NUL, or the text is not UTF-8 or UTF-16; save the file as UTF-8"

Warn = Callable[[str], None]

_SURROGATE = re.compile("[\ud800-\udfff]")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' _\xa0\u202f])\d{3}(\1\d{3})*")
_WHOLE = re.compile(r"-?[0-9]{1,20}")


class RecordError(ConfigError):
    """A file, or one line of it, cannot be read."""

    def __init__(self, path: Path, line: int | None, cause: str) -> None:
        super().__init__(f"{path}, line {line}: {cause}." if line else f"{path}: {cause}.")
        self.line, self.cause = line, cause


class Record(NamedTuple):
    """One row. Names match in any case and spacing: `Output Tokens` is `output_tokens`."""

    path: Path
    line: int  # the line on which the row begins
    fields: dict[str, Any]  # as the file names them; a table's values are text

    def error(self, cause: str) -> RecordError:
        return RecordError(self.path, self.line, cause)

    def get(self, name: str) -> Any:
        """Return a field's value, or None if it is missing or blank."""
        value = self.fields.get(name)
        if value is None:
            found = (
                each
                for key, each in self.fields.items()
                if normalize_name(key) == normalize_name(name)
            )
            value = next(found, None)
        return None if isinstance(value, str) and not value.strip(PADDING) else value

    def among(self, names: Collection[str]) -> dict[str, Any]:
        """Return the fields among `names` that have a value.

        White space counts as a value, because it can be a stop string.
        """
        own = {
            normalize_name(key): value
            for key, value in self.fields.items()
            if value not in (None, "")
        }
        return {name: own[plain] for name in names if (plain := normalize_name(name)) in own}

    def require(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise self.error(f"{name!r} is missing or empty")
        return value

    def text(self, name: str) -> str:
        if not isinstance(value := self.require(name), str):
            raise self.error(f"{name!r} must be text, not {show_json(value)}")
        if _SURROGATE.search(value):
            raise self.error(f"{name!r} holds half of a character (a lone surrogate)")
        return value

    def number(self, name: str) -> float:
        value = self.require(name)
        if isinstance(value, str) and "," in value and _GROUPED.fullmatch(value.strip()):
            raise self.error(f"{name!r} is {show_json(value)}, which is ambiguous; write 1234.5")
        if (number := _to_number(value)) is None:
            raise self.error(f"{name!r} must be a number, not {show_json(value)}")
        return number

    def integer(self, name: str, least: int, most: int) -> int:
        value = self.require(name)
        if _WHOLE.fullmatch(digits := str(value).strip()) and least <= int(digits) <= most:
            return int(digits)  # a float would round a seed
        number = _to_number(value)
        if isinstance(value, str) and (grouped := _GROUPED.fullmatch(value.strip())):
            if number is not None and number.is_integer() and grouped[1] != "_":
                raise self.error(
                    f"{name!r} is {show_json(value)}, which is ambiguous; write 1000 or 1"
                )
            number = _to_number(grouped[0].replace(grouped[1], ""))
        if number is None or not number.is_integer() or not least <= number <= most:
            raise self.error(
                f"{name!r} must be a whole number from {least} to {most}, not {show_json(value)}"
            )
        return int(number)


@functools.lru_cache(maxsize=256)
def normalize_name(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]", "", name).casefold()


def _to_number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def show_json(value: object) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:40]}..."
