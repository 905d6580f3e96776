"""Writes a schema, regex, list of choices or grammar in llguidance's Lark, or refuses it."""

import json
import re
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from llmkit.frontend.constraints.schemas import rewrite_schema

MAX_NESTING = 100  # of a schema's objects and arrays

# Without this, llguidance tokenizes fixed text itself, and fails if it spells a special token.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_OPTIONS_KEY = "x-guidance"
# White space is bounded, because a model whose preferred tokens are masked may write it forever.
_FLEXIBLE = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# Matches schemas and forbidden attributes, and also literals and comments in order to skip them.
_LARK_PART = re.compile(
    r"""(?P<json>%json\s*)
    | (?P<attribute>[\[,]\s*(?P<name>stop|temperature)\s*=)
    | "(?:\\.|[^"\\\n])*" | (?://|\#)[^\n]* | /(?:\\.|[^/\\])+/ | <[^<>\s]+>""",
    re.VERBOSE,
)


def translate(kind: str, text: str) -> str:
    """Returns Lark, or raises ValueError. `text` is JSON, unless `kind` is regex or grammar."""
    return f"{_write(kind, text)}\n{_NO_FORCING}"  # last, so that errors keep their line numbers


def _write(kind: str, text: str) -> str:
    if kind == "regex":
        return _write_regex(text)
    if kind == "choice":
        return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, json.loads(text)))}"
    if kind == "grammar":
        return _check_lark(_to_lark(text))
    style = _ONE_LINE if kind == "one-line json" else _FLEXIBLE
    return f"start: %json {_write_schema(json.loads(text), style)}"


def _write_regex(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # the converter would drop it
        raise ValueError("the regex ends in a lone backslash")
    # As in a schema's patterns, \d and \w are ASCII.
    return f"start: /{regex_to_lark(regex, use_ascii='dw')}/" if regex else 'start: ""'


def _to_lark(grammar: str) -> str:
    try:
        return any_to_lark(grammar)
    except Exception as error:  # the converter raises plain Exceptions
        raise ValueError(f"it has no Lark rule 'start', and is not valid GBNF: {error}") from None


def _check_lark(lark: str) -> str:
    """Refuses forbidden attributes, and treats each embedded schema like a standalone one."""
    pieces, copied, position = [], 0, 0
    while found := _LARK_PART.search(lark, position):
        position = found.end()
        if found["attribute"]:
            raise ValueError(f"a rule cannot have the attribute {found['name']}")
        if found["json"]:
            schema, position = json.JSONDecoder().raw_decode(lark, position)
            # So that later lines keep their numbers.
            breaks = "\n" * lark.count("\n", found.end(), position)
            pieces += [
                lark[copied : found.end()],
                _write_schema(schema, _FLEXIBLE)[:-1],
                breaks,
                "}",
            ]
            copied = position
    return "".join(pieces) + lark[copied:]


def _write_schema(schema: object, style: dict[str, Any]) -> str:
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    if _OPTIONS_KEY in schema:
        raise ValueError(f"{_OPTIONS_KEY} could loosen the schema, and is not accepted")
    level: list[Any] = [schema]
    for _ in range(MAX_NESTING):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in members for value in values if isinstance(value, dict | list)]
    if level:
        raise ValueError(f"the schema is nested more than {MAX_NESTING} levels deep")
    rewrite_schema(schema)
    return json.dumps(schema | {_OPTIONS_KEY: style}, allow_nan=False)
