"""The Lark grammar for what follows the reasoning, when tool calls are enforced."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from llmkit.frontend.chat.harmony.markers import CHANNEL, CONSTRAIN, END, MESSAGE, ROLE, START
from llmkit.frontend.chat.parsers.layout import Schemas


def call_grammar(
    schemas: Schemas,
    added_ids: Mapping[str, int],
    otherwise: Mapping[str, Any] | Literal["text"] | None,
) -> str:
    """Returns a grammar that starts after the role, and allows one call to a tool in `schemas`.

    `otherwise` is what the model may write instead: text, JSON of that schema, or nothing if None.
    """
    start, end, channel, constrain, message = (
        f"<[{added_ids[marker]}]>" for marker in (START, END, CHANNEL, CONSTRAIN, MESSAGE)
    )
    if otherwise is None:
        rules = ["start: call"]
    elif otherwise == "text":
        rules = [
            f'start: preamble? (call | {channel} "final" {message} TEXT?)',
            f'preamble: {channel} "commentary" {message} PLAIN? {end} {start} "{ROLE}"',
            "TEXT: /(?s:.+)/",
            # A marker that is spelled out here would be parsed as the start of an unchecked call.
            r"PLAIN: /([^<]|<+[^<|])+/",
        ]
    else:
        rules = [
            f'start: call | {channel} "final" json_type? {message} answer',
            f"answer: %json {json.dumps(otherwise)}",
        ]
    rules += [
        f"call: {' | '.join(f'call_{i}' for i in range(len(schemas)))}",
        f'json_type: " json" | " "? {constrain} "json"',
    ]
    for i, (name, schema) in enumerate(schemas.items()):
        in_role, in_channel = (
            json.dumps(f"{before} to=functions.{name}", ensure_ascii=False)
            for before in ("", "commentary")
        )
        header = f'{in_role} {channel} "commentary" | {channel} {in_channel}'
        rules += [
            f"call_{i}: ({header}) json_type? {message} json_{i}",
            f"json_{i}: %json {json.dumps(schema)}",
        ]
    return "\n".join(rules) + "\n"
