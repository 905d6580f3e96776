"""Lark grammars that make a model write valid tool calls, in the format that it was trained on."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal

from llmkit.frontend.chat.parsers.layout import CallFormat, Schemas, Words

_ANYTHING = "/(?s:.*)/"
_INDEX = "/[0-9]{1,6}/"


def calls_grammar(
    layout: CallFormat,
    schemas: Schemas,
    added_ids: Mapping[str, int],
    *,
    parallel: bool,
    otherwise: Mapping[str, Any] | Literal["text"] | None,
) -> str:
    """Returns a grammar for calls to the tools in `schemas`. `layout` has JSON arguments.

    `otherwise` is what the model may write instead: text, JSON of that schema, or nothing if None.
    """

    def spell(pieces: Words, name: str = "") -> str:
        return " ".join(
            f"<[{added_ids[piece]}]>"
            if piece in layout.markers and piece in added_ids
            else _literal(piece, name)
            for piece in pieces
        )

    lead, separator = layout.split(layout.lead), layout.split(layout.separator)
    before, after = map(layout.split, layout.call.split("ARGUMENTS"))
    if before[0] in layout.markers:  # text ends at the first marker, so `lead` must have it
        lead, separator, before = (*lead, before[0]), (*separator, before[0]), before[1:]
    more = f"({spell(separator)} call)*" if parallel else ""
    hint = f"{spell((layout.hint,))}?" if layout.hint in added_ids else ""
    if not lead and isinstance(otherwise, Mapping):
        either = _call_or_answer(schemas, otherwise)
        return f"start: {hint} either\neither: {_json(either)}\n"
    calls = f"{hint} {spell(lead)} calls"
    rules = [
        f"calls: call {more} {spell(layout.split(layout.trail))}",
        f"call: ({' | '.join(f'call_{i}' for i in range(len(schemas)))}) {spell(after)}",
    ]
    for i, (name, schema) in enumerate(schemas.items()):
        # Each has a rule of its own, so that `#` in a reference is still that schema's root.
        rules += [f"call_{i}: {spell(before, name)} json_{i}", f"json_{i}: {_json(schema)}"]

    if otherwise is None:
        start = [f"start: {calls}"]
    elif otherwise != "text":
        start = [f"start: {calls} | answer", f"answer: {_json(otherwise)}"]
    elif not layout.opening_marker:  # a bracket is all that marks a call
        bracket = re.escape(layout.first_words[0])
        start = [f"start: {calls} | TEXT?", rf"TEXT: /([^{bracket}\s<]|<[^|])(?s:.*)/"]
    else:
        as_token = f" | TEXT? {calls}" if lead[0] in added_ids else ""
        start = [
            f"start: TEXT? | spelled_out {spell(lead[1:])} calls{as_token}",
            f"spelled_out[lazy]: {_ANYTHING} {_literal(lead[0])}",
            "TEXT: /(?s:.+)/",
        ]
    return "\n".join([*start, *rules]) + "\n"


def _literal(text: str, name: str = "") -> str:
    parts = [part.replace("NAME", name) for part in text.split("INDEX")]
    quoted = (json.dumps(part, ensure_ascii=False) if part else "" for part in parts)
    return f" {_INDEX} ".join(quoted)


def _call_or_answer(schemas: Schemas, answer: Mapping[str, Any]) -> dict[str, Any]:
    """Returns one schema that allows either a call or an answer.

    llguidance cannot follow two rules that both begin with a brace. An `$id` keeps each part the
    root of its own references.
    """
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": name},
                "parameters": {"$id": f"urn:tool:{i}", **schema},
            },
            "required": ["name", "parameters"],
            "additionalProperties": False,
        }
        for i, (name, schema) in enumerate(schemas.items())
    ]
    return {"anyOf": [*calls, {"$id": "urn:answer", **answer}]}


def _json(schema: object) -> str:
    return f"%json {json.dumps(schema)}"
