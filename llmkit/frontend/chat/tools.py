"""Decides, from a conversation's tools, which calls to parse and which grammar to enforce."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from llmkit.config.frontend import FrontendConfig
from llmkit.errors import RequestError
from llmkit.frontend.chat.conversation import (
    Conversation,
    OutputConstraint,
    ToolDefinition,
    ToolMode,
)
from llmkit.frontend.chat.parsers.formats import CALL_FORMATS, DEFAULT_CALL_FORMAT
from llmkit.frontend.chat.parsers.grammar import calls_grammar
from llmkit.frontend.chat.parsers.message import ReplyFormat
from llmkit.frontend.checks import short_repr
from llmkit.frontend.constraints.params import StructuredOutputsParams

MAX_TOOLS = 1024

# The fields in which the APIs ask for an answer in JSON.
_ANSWER_FIELDS = ("response_format", "text.format", "output_config.format", "output_format")
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class ToolPlan(msgspec.Struct, frozen=True):
    """How to parse a reply's tool calls, and how to constrain them."""

    reply_format: ReplyFormat
    constraint: OutputConstraint  # of the whole answer, calls included


def plan_tools(
    conversation: Conversation, config: FrontendConfig, added_ids: Mapping[str, int]
) -> ToolPlan:
    """Plans the tool calls. A grammar is used unless the model is free to write anything."""
    mode, functions = callable_tools(conversation)
    constraint = conversation.constraint
    if mode == "none":
        return ToolPlan(ReplyFormat(), constraint)
    if mode == "auto" and not config.enable_auto_tool_choice:
        raise RequestError(
            'tool_choice "auto", the default with tools, needs a server started with '
            "--enable-auto-tool-choice and --tool-call-parser.",
            "tool_choice",
        )
    parser = config.tool_call_parser
    calls = CALL_FORMATS[parser] if parser else DEFAULT_CALL_FORMAT
    parallel = conversation.parallel_tool_calls and mode != "named"
    is_limited = len(functions) < len(conversation.tools) or any(each.strict for each in functions)
    if mode == "auto" and not is_limited and constraint.params is None:
        schemas: dict[str, Any] = {each.name: each.parameters or {} for each in functions}
        return ToolPlan(ReplyFormat(calls=calls, schemas=schemas, parallel=parallel), constraint)

    otherwise = instead_of_calls(mode, constraint)
    schemas = enforced_schemas(mode, functions)
    calls = calls.enforced(added_ids)
    is_strict = any(each.strict for each in functions)
    if is_strict and "{" in calls.openings and isinstance(otherwise, dict):
        _refuse_lookalike(otherwise, constraint.field)
    grammar = calls_grammar(calls, schemas, added_ids, parallel=parallel, otherwise=otherwise)
    reply_format = ReplyFormat(
        calls=calls,
        schemas=schemas,
        parallel=parallel,
        calls_come_first=otherwise != "text" or not calls.opening_marker,
    )
    return ToolPlan(
        reply_format, OutputConstraint("tools", StructuredOutputsParams(grammar=grammar))
    )


def callable_tools(conversation: Conversation) -> tuple[ToolMode, Sequence[ToolDefinition]]:
    """Checks the tool policy, and returns its mode and the tools that the model may call."""
    offered = _by_name(conversation.tools)
    mode, names = conversation.tool_policy.mode, conversation.tool_policy.names
    if not offered and names is None and mode in ("none", "auto"):
        return "none", ()
    if not offered:
        raise RequestError("tool_choice asks for a call, but tools has no function.", "tool_choice")
    if names is None:
        return mode, list(offered.values())
    if not names:
        raise RequestError("tool_choice names no function.", "tool_choice")
    if unknown := [name for name in names if name not in offered]:
        raise RequestError(
            f"tool_choice names {short_repr(unknown[0])}, which is not among tools.", "tool_choice"
        )
    return mode, [offered[name] for name in dict.fromkeys(names)]


def enforced_schemas(mode: ToolMode, functions: Sequence[ToolDefinition]) -> dict[str, Any]:
    """Returns the schema that a grammar enforces on each function's arguments."""
    return {
        each.name: _arguments_schema(each) if each.strict or mode != "auto" else _ANY_OBJECT
        for each in functions
    }


def _by_name(functions: Sequence[ToolDefinition]) -> dict[str, ToolDefinition]:
    if len(functions) > MAX_TOOLS:
        raise RequestError(f"tools has {len(functions)}, but {MAX_TOOLS} is the most.", "tools")
    for name, count in Counter(each.name for each in functions).most_common(1):
        if count > 1:
            raise RequestError(f"tools has {count} functions called {short_repr(name)}.", "tools")
    return {each.name: each for each in functions}


def instead_of_calls(
    mode: ToolMode, constraint: OutputConstraint
) -> Mapping[str, Any] | Literal["text"] | None:
    """Returns what the model may write if it calls no tool: JSON of a schema, text, or nothing."""
    if constraint.params is None:
        return "text" if mode == "auto" else None
    if constraint.field not in _ANSWER_FIELDS:
        raise RequestError(
            f"{constraint.field} fixes the whole output, so no tool could be called. Set "
            'tool_choice to "none", or use response_format, which binds only an answer that calls '
            "nothing.",
            constraint.field,
        )
    if mode != "auto":
        return None
    return constraint.params.json if isinstance(constraint.params.json, dict) else _ANY_OBJECT


def _refuse_lookalike(answer: Mapping[str, Any], field: str) -> None:
    """Refuses an answer schema that allows JSON that looks like a call.

    In a format with no marker before a call, such an answer would be parsed as a call, although it
    was never checked against the tool's schema.
    """
    keys = answer.get("properties")
    is_closed = answer.get("additionalProperties") is False and "patternProperties" not in answer
    if not is_closed or not isinstance(keys, dict) or keys.keys() & {"parameters", "arguments"}:
        raise RequestError(
            f"{field} allows an answer that this model's calls could not be told from. With "
            'strict tools, give it "additionalProperties": false, and no property called '
            "parameters or arguments.",
            field,
        )


def _arguments_schema(function: ToolDefinition) -> Mapping[str, Any]:
    if not function.parameters:
        return _NO_ARGUMENTS
    if function.parameters.get("type", "object") != "object":
        raise RequestError(
            f'In tools, the parameters of {short_repr(function.name)} must be of type "object".',
            "tools",
        )
    return function.parameters | _ANY_OBJECT
