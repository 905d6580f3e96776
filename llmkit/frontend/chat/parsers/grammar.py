"""Lark grammars that make a model write valid tool calls, in the format that it was trained on."""

import json
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from llmkit.frontend.chat.parsers.calls import CallParser, Schemas
from llmkit.frontend.chat.parsers.json_calls import Hermes, Llama, Mistral

_ANYTHING = "/(?s:.*)/"


class CallSyntax(msgspec.Struct, frozen=True, kw_only=True):
    """The syntax of a list of calls: `lead call (separator call)* trail`.

    A call is `before`, its arguments, and `after`. Each field is a sequence of markers and plain
    texts, in which NAME stands for the function's name.
    """

    parser: type[CallParser]
    hint: str = ""  # a token that may come first
    lead: tuple[str, ...]
    before: tuple[str, ...]
    after: tuple[str, ...] = ()
    separator: tuple[str, ...]
    trail: tuple[str, ...] = ()


_HERMES = CallSyntax(
    parser=Hermes,
    lead=("<tool_call>",),
    before=('\n{"name": "NAME", "arguments": ',),
    after=("}\n", "</tool_call>"),
    separator=("\n", "<tool_call>"),
)
_LLAMA = CallSyntax(
    parser=Llama,
    hint="<|python_tag|>",
    lead=(),
    before=('{"name": "NAME", "parameters": ',),
    after=("}",),
    separator=("; ",),
)
_MISTRAL_LIST = CallSyntax(
    parser=Mistral,
    lead=("[TOOL_CALLS]", "["),
    before=('{"name": "NAME", "arguments": ',),
    after=("}",),
    separator=(", ",),
    trail=("]",),
)
_MISTRAL = CallSyntax(
    parser=Mistral, lead=("[TOOL_CALLS]",), before=("NAME", "[ARGS]"), separator=("[TOOL_CALLS]",)
)


def call_syntax_for(parser: str | None, added_ids: Mapping[str, int]) -> CallSyntax:
    """Returns the syntax to enforce for a `--tool-call-parser`.

    A JSON schema cannot be enforced on arguments between tags, so those formats use Hermes's JSON.
    """
    if parser == "mistral":
        return _MISTRAL if "[ARGS]" in added_ids else _MISTRAL_LIST
    return _LLAMA if parser in (None, "llama3_json") else _HERMES


def calls_grammar(
    syntax: CallSyntax,
    schemas: Schemas,
    added_ids: Mapping[str, int],
    *,
    parallel: bool,
    otherwise: Mapping[str, Any] | Literal["text"] | None,
) -> str:
    """Returns a grammar for calls to the tools in `schemas`.

    `otherwise` is what the model may write instead: text, JSON of that schema, or nothing if None.
    """

    def spell(pieces: tuple[str, ...], name: str = "") -> str:
        return " ".join(
            f"<[{added_ids[piece]}]>"
            if piece in syntax.parser.markers and piece in added_ids
            else json.dumps(piece.replace("NAME", name), ensure_ascii=False)
            for piece in pieces
        )

    more = f"({spell(syntax.separator)} call)*" if parallel else ""
    hint = f"{spell((syntax.hint,))}?" if syntax.hint in added_ids else ""
    if not syntax.lead and isinstance(otherwise, Mapping):
        either = _call_or_answer(schemas, otherwise)
        return f"start: {hint} either\neither: {_json(either)}\n"
    calls = f"{hint} {spell(syntax.lead)} calls"
    rules = [
        f"calls: call {more} {spell(syntax.trail)}",
        f"call: ({' | '.join(f'call_{i}' for i in range(len(schemas)))}) {spell(syntax.after)}",
    ]
    for i, (name, schema) in enumerate(schemas.items()):
        # Each has a rule of its own, so that `#` in a reference is still that schema's root.
        rules += [
            f"call_{i}: {spell(syntax.before, name)} json_{i}",
            f"json_{i}: {_json(schema)}",
        ]

    if otherwise is None:
        start = [f"start: {calls}"]
    elif otherwise != "text":
        start = [f"start: {calls} | answer", f"answer: {_json(otherwise)}"]
    elif not syntax.lead:  # the brace is all that marks a call
        start = [f"start: {calls} | TEXT?", r"TEXT: /([^{\s<]|<[^|])(?s:.*)/"]
    else:
        marker, rest = json.dumps(syntax.lead[0]), spell(syntax.lead[1:])
        as_token = f" | TEXT? {calls}" if syntax.lead[0] in added_ids else ""
        start = [
            f"start: TEXT? | spelled_out {rest} calls{as_token}",
            f"spelled_out[lazy]: {_ANYTHING} {marker}",
            "TEXT: /(?s:.+)/",
        ]
    return "\n".join([*start, *rules]) + "\n"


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
