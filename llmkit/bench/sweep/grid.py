"""Turns lists of values into the entries of a grid, and reads lists of ready-made entries."""

import difflib
import itertools
import math
import re
import typing
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from llmkit.bench.sweep.command_line import as_text
from llmkit.config.files import SourcedDict, error_at, location_of, read_document
from llmkit.config.options import Field, Section, fields_of
from llmkit.errors import ConfigError
from llmkit.util.redaction import Redactor

_MAX_CELLS = 10_000
_NAME_KEY = "_benchmark_name"
_NUMBER = r"(?:-?\d+(?:\.\d+)?(?:e-?\d+)?[kmgKMG]?|inf|auto|true|false)"


class GridEntry(NamedTuple):
    """Options that replace the base's, under the keys that the user wrote."""

    values: SourcedDict
    name: str | None = None


class GridPoint(NamedTuple):
    """One server, or one benchmark, of a grid."""

    base: SourcedDict  # what all points share
    entry: GridEntry
    axes: SourcedDict

    @property
    def overrides(self) -> SourcedDict:
        return self.entry.values | self.axes

    def label(self, redactor: Redactor) -> str:
        shown = redactor.options(self.axes if self.entry.name else self.overrides)
        pairs = [f"{key}={as_text(value)}" for key, value in shown.items()]
        return "-".join([self.entry.name, *pairs] if self.entry.name else pairs)


class OptionIndex:
    """Looks up the options of some config sections by any of their spellings."""

    def __init__(self, sections: Iterable[type[Section]]) -> None:
        self._fields = {
            normalize_key(spelling): field
            for section in sections
            for field in fields_of(section)
            for spelling in (field.name, *field.option.aliases)
        }

    def __contains__(self, key: str) -> bool:
        return normalize_key(key).partition(".")[0] in self._fields

    def field(self, key: str, location: str | None = None) -> Field:
        name = normalize_key(key).partition(".")[0]
        if name not in self._fields:
            close = difflib.get_close_matches(name, self._fields, n=1, cutoff=0.75)
            hint = f" Did you mean {close[0].replace('_', '-')}?" if close else ""
            raise error_at(location, f"there is no option {key!r}.{hint}")
        return self._fields[name]

    def canonicalize(self, values: Mapping[str, Any]) -> SourcedDict:
        """Rename each key to its field's name. A dotted key keeps what follows the dot."""
        result = SourcedDict()
        for key, value in values.items():
            location = location_of(values, key)
            if key not in self and (positive := normalize_key(key).removeprefix("no_")) in self:
                if not isinstance(value, bool):
                    raise error_at(location, f"{key} takes true or false.")
                key, value = positive, not value
            field = self.field(key, location)
            name = field.name + "".join(key.partition(".")[1:])
            if name != field.name and dict not in kinds_of(field):
                raise error_at(
                    location, f"{field.flag} does not take JSON, so it has no dotted keys."
                )
            if name in result:
                raise error_at(location, f"{field.flag} is given twice.")
            result.put(name, value, location)
        return result


def normalize_key(key: str) -> str:
    """Normalize a key: `--Max-Concurrency` and `max concurrency` become `max_concurrency`."""
    head, dot, inner = key.strip().lstrip("-").partition(".")
    return re.sub(r"[-\s]+", "_", head).lower() + dot + inner


def kinds_of(field: Field) -> set[Any]:
    """The outermost types that a field takes, such as int, list or Literal."""

    def kinds(annotation: Any) -> set[Any]:
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is typing.Annotated:
            return kinds(arguments[0])
        if origin in (None, list, dict, Literal):
            return {origin or annotation}
        return set().union(*map(kinds, arguments))

    return kinds(field.type)


def bench_axis(field: Field, value: object) -> list[Any] | None:
    """The values to sweep over, or None if `value` is a single one."""
    kinds = kinds_of(field)
    if isinstance(value, list):
        is_one_list = list in kinds or field.name in ("metric_percentiles", "percentile_metrics")
        return None if is_one_list and not any(isinstance(v, list) for v in value) else value
    if isinstance(value, str) and kinds & {int, float, Literal} and re.search("[,;]", value):
        return _split(value)
    return None


def serve_axis(value: object) -> list[Any] | None:
    """Return the values to sweep a server flag over, or None if `value` is a single one.

    The types of a server's flags are unknown, so only numbers and booleans are split at commas.
    """
    if isinstance(value, str) and re.fullmatch(rf"{_NUMBER}(\s*[,;]\s*{_NUMBER})+", value):
        return _split(value)
    return value if isinstance(value, list) else None


def _split(text: str) -> list[Any]:
    words = [word.strip() for word in re.split("[,;]", text.strip().rstrip(",;"))]
    if any(re.fullmatch(r"0\d\d", word) for word in words[1:]):
        raise ConfigError(f"{text!r} is a list, so write its numbers with no thousands separator.")
    return [_typed(word) for word in words]


def _typed(word: str) -> object:
    if re.fullmatch(r"-?\d{1,30}(\.\d+)?", word):
        return float(word) if "." in word else int(word)
    return {"true": True, "false": False}.get(word, word)


def check_cell_count(count: int) -> None:
    if count > _MAX_CELLS:
        raise ConfigError(f"The grid has {count:,} cells, and the most is {_MAX_CELLS:,}.")


def expand(base: SourcedDict, axes: SourcedDict, entries: list[GridEntry]) -> list[GridPoint]:
    """Every entry, with every combination of the axes. The last axis varies fastest."""
    for key, values in axes.items():
        if not values:
            raise error_at(location_of(axes, key), f"{key} has an empty list of values.")
        if len(set(map(repr, values))) < len(values):
            raise error_at(location_of(axes, key), f"{key} lists a value twice.")
    check_cell_count(len(entries) * math.prod(map(len, axes.values())))
    points = []
    for values in itertools.product(*axes.values()):
        points.append(point := SourcedDict())
        for key, value in zip(axes, values, strict=True):
            point.put(key, value, location_of(axes, key))
    return [GridPoint(base, entry, point) for entry in entries for point in points]


def read_entries(source: object, location: str | None) -> list[GridEntry]:
    """Read grid entries from a parameter file's path, or from the same data in a sweep file."""
    if source is None:
        return [GridEntry(SourcedDict())]
    if isinstance(source, str):
        location, source = source, read_document(Path(source))
    if isinstance(source, SourcedDict):
        entries = [_entry(item, location_of(source, name), name) for name, item in source.items()]
    elif isinstance(source, list):
        entries = [_entry(item, location, None) for item in source]
    else:
        raise error_at(location, "expected a list of objects, or an object of names and objects.")
    if not entries:
        raise error_at(location, "it has no entry.")
    return entries


def _entry(item: object, location: str | None, name: str | None) -> GridEntry:
    if not isinstance(item, SourcedDict):
        raise error_at(location, 'each entry must be an object, such as {"max_concurrency": 8}.')
    values = item | {}
    name = values.pop(_NAME_KEY, name)
    return GridEntry(
        values, None if name is None else unicodedata.normalize("NFC", str(name).strip())
    )
