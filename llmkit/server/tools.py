"""Decides, from `tools` and `tool_choice`, what is parsed and what is enforced."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from llmkit.config.frontend import FrontendConfig
from llmkit.errors import RequestError
from llmkit.frontend.chat.parsers.grammar import calls_grammar, spelling_for
from llmkit.frontend.chat.parsers.message import CALL_PARSERS, Layout
from llmkit.frontend.checks import show
from llmkit.frontend.constraints.params import StructuredOutputsParams
from llmkit.protocol.requests import ChatRequest, Function, ToolChoice
from llmkit.server.forms import OutputConstraint

MAX_TOOLS = 1024

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}

Mode = Literal["none", "auto", "required", "named"]


class ToolUse(msgspec.Struct, frozen=True):
    mode: Mode
    layout: Layout
    form: OutputConstraint  # of the whole answer, calls included


def plan_tools(
    request: ChatRequest,
    form: OutputConstraint,
    config: FrontendConfig,
    added_ids: Mapping[str, int],
) -> ToolUse:
    """`form` is what the request asks of an answer that calls nothing."""
    mode, functions = _choose(request)
    if mode == "none":
        return ToolUse(mode, Layout(), form)
    if mode == "auto" and not config.enable_auto_tool_choice:
        raise RequestError(
            'tool_choice "auto", the default with tools, needs a server started with '
            "--enable-auto-tool-choice and --tool-call-parser.",
            "tool_choice",
        )
    parallel = request.parallel_tool_calls and mode != "named"
    is_limited = len(functions) < len(request.tools) or any(each.strict for each in functions)
    if mode == "auto" and not is_limited and form.params is None:
        assert config.tool_call_parser
        schemas: dict[str, Any] = {each.name: each.parameters or {} for each in functions}
        calls = CALL_PARSERS[config.tool_call_parser]
        return ToolUse(mode, Layout(calls=calls, schemas=schemas, parallel=parallel), form)

    otherwise = _instead_of_calls(mode, form)
    schemas = {
        each.name: _arguments_schema(each) if each.strict or mode != "auto" else _ANY_OBJECT
        for each in functions
    }
    spelling = spelling_for(config.tool_call_parser, added_ids)
    is_strict = any(each.strict for each in functions)
    if is_strict and not spelling.lead and isinstance(otherwise, dict):
        _refuse_lookalike(otherwise)
    grammar = calls_grammar(spelling, schemas, added_ids, parallel=parallel, otherwise=otherwise)
    layout = Layout(
        calls=spelling.parser,
        schemas=schemas,
        parallel=parallel,
        calls_come_first=otherwise != "text" or not spelling.lead,
    )
    return ToolUse(
        mode, layout, OutputConstraint("tools", StructuredOutputsParams(grammar=grammar))
    )


def _choose(request: ChatRequest) -> tuple[Mode, Sequence[Function]]:
    """The mode, and the functions that may be called."""
    offered, choice = _by_name([tool.function for tool in request.tools]), request.tool_choice
    if not offered and choice in ("none", "auto"):
        return "none", ()
    if not offered:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    if not isinstance(choice, ToolChoice):
        return choice, list(offered.values())
    mode: Mode
    if choice.type == "function" and choice.function:
        mode, names = "named", [choice.function.name]
    elif choice.type == "allowed_tools" and (allowed := choice.allowed_tools) and allowed.tools:
        mode, names = allowed.mode, [tool.function.name for tool in allowed.tools]
    else:
        raise RequestError(f"tool_choice names no function under {choice.type}.", "tool_choice")
    if unknown := [name for name in names if name not in offered]:
        raise RequestError(
            f"tool_choice names {show(unknown[0])}, which is not among tools.", "tool_choice"
        )
    return mode, [offered[name] for name in dict.fromkeys(names)]


def _by_name(functions: list[Function]) -> dict[str, Function]:
    if len(functions) > MAX_TOOLS:
        raise RequestError(f"tools has {len(functions)}, but {MAX_TOOLS} is the most.", "tools")
    for name, count in Counter(each.name for each in functions).most_common(1):
        if count > 1:
            raise RequestError(f"tools has {count} functions called {show(name)}.", "tools")
    return {each.name: each for each in functions}


def _instead_of_calls(
    mode: Mode, form: OutputConstraint
) -> Mapping[str, Any] | Literal["text"] | None:
    if form.params is None:
        return "text" if mode == "auto" else None
    if form.field != "response_format":
        raise RequestError(
            f"{form.field} fixes the whole output, so no tool could be called. Set tool_choice "
            'to "none", or use response_format, which binds only an answer that calls nothing.',
            form.field,
        )
    if mode != "auto":
        return None
    return form.params.json if isinstance(form.params.json, dict) else _ANY_OBJECT


def _refuse_lookalike(answer: Mapping[str, Any]) -> None:
    """Where no marker sets a call apart, an answer could pass for one and escape its schema."""
    keys = answer.get("properties")
    is_closed = answer.get("additionalProperties") is False and "patternProperties" not in answer
    if not is_closed or not isinstance(keys, dict) or keys.keys() & {"parameters", "arguments"}:
        raise RequestError(
            "response_format allows an answer that this model's calls could not be told from. With "
            'strict tools, give it "additionalProperties": false, and no property called '
            "parameters or arguments.",
            "response_format",
        )


def _arguments_schema(function: Function) -> Mapping[str, Any]:
    if not function.parameters:
        return _NO_ARGUMENTS
    if function.parameters.get("type", "object") != "object":
        raise RequestError(
            f'In tools, the parameters of {show(function.name)} must be of type "object".', "tools"
        )
    return function.parameters | _ANY_OBJECT
