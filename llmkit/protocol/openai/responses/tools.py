"""Presents function, custom and namespace tools to the model as a flat list of functions."""

import functools
import logging
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from llmkit.errors import RequestError
from llmkit.frontend.chat.conversation import ToolDefinition, ToolPolicy
from llmkit.frontend.checks import short_repr
from llmkit.protocol.common.parsing import convert
from llmkit.protocol.common.requests import FunctionName
from llmkit.protocol.openai.responses.wire import ResponseToolChoice

logger = logging.getLogger(__name__)

CUSTOM_INPUT = "input"  # a custom tool takes raw text, which the model writes as this one argument

# Clients offer some of these by default, so they are skipped. Any other built-in tool is refused.
_HOSTED = re.compile(
    r"(web_search|file_search|code_interpreter|image_generation|mcp|tool_search)"
    r"(_preview)?(_[0-9_]+)?"
)


class _Tool(msgspec.Struct, kw_only=True, tag_field="type"):
    name: FunctionName
    description: str | None = None


class _Function(_Tool, tag="function"):
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _InputFormat(msgspec.Struct):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Custom(_Tool, tag="custom"):
    format: _InputFormat | None = None


class _Namespace(_Tool, kw_only=True, tag="namespace"):
    tools: list[_Function | _Custom]


class ClientName(NamedTuple):
    """How the client knows a tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: object) -> str:
    """Returns the name that the model sees. Codex's namespaces may end in the separator."""
    if isinstance(namespace, str) and namespace:
        return f"{namespace.removesuffix('__')}__{name}"
    return name


class FlatTools:
    """A request's tools, by the names that the model sees."""

    def __init__(self) -> None:
        self.definitions: dict[str, ToolDefinition] = {}
        self._client_names: dict[str, ClientName] = {}

    def add(self, tools: Sequence[dict[str, Any]], path: str, *, replace: bool = False) -> None:
        for index, given in enumerate(tools):
            if hosted := _HOSTED.fullmatch(str(given.get("type"))):
                _warn_once(hosted[1])
                continue
            tool = convert(given, _Function | _Custom | _Namespace, f"{path}[{index}]")
            for member, namespace in _members(tool):
                name = flat_name(member.name, namespace)
                if name in self.definitions and not replace:
                    raise RequestError(f"tools has two called {short_repr(name)}.", "tools")
                is_custom = isinstance(member, _Custom)
                self._client_names[name] = ClientName(member.name, namespace, is_custom)
                self.definitions[name] = _as_function(name, member)

    def client_name(self, flat: str) -> ClientName:
        return self._client_names.get(flat) or ClientName(flat)


def _members(
    tool: _Function | _Custom | _Namespace,
) -> list[tuple[_Function | _Custom, str | None]]:
    """Returns each tool with its namespace, whose description goes before the first one's."""
    if not isinstance(tool, _Namespace):
        return [(tool, None)]
    if tool.tools and tool.description:
        first = tool.tools[0]
        first.description = f"{tool.description}\n\n{first.description or ''}".strip()
    return [(member, tool.name) for member in tool.tools]


def read_tool_choice(
    choice: Literal["none", "auto", "required"] | ResponseToolChoice,
) -> ToolPolicy:
    """A choice that lacks its name or its list gets no names, which the frontend refuses."""
    if isinstance(choice, str):
        return ToolPolicy(choice)
    is_list = choice.type == "allowed_tools"
    named = (choice.tools or []) if is_list else [choice]
    names = [flat_name(each.name, each.namespace) for each in named if each.name]
    return ToolPolicy((choice.mode or "auto") if is_list else "named", names)


def _as_function(name: str, tool: _Function | _Custom) -> ToolDefinition:
    """A custom tool's regex can be enforced within a JSON string. A grammar can only be shown."""
    if isinstance(tool, _Function):
        return ToolDefinition(name, tool.description, tool.parameters, tool.strict)
    text: dict[str, str] = {"type": "string"}
    if tool.format and tool.format.type == "grammar":
        if tool.format.syntax == "regex":
            text["pattern"] = f"^(?:{tool.format.definition})$"
        else:
            text["description"] = f"Must follow this Lark grammar:\n{tool.format.definition}"
    parameters = {
        "type": "object",
        "properties": {CUSTOM_INPUT: text},
        "required": [CUSTOM_INPUT],
        "additionalProperties": False,
    }
    return ToolDefinition(name, tool.description, parameters, "pattern" in text or None)


@functools.cache
def _warn_once(kind: str) -> None:
    logger.warning("A request offers OpenAI's hosted tool %s. The model is not shown it.", kind)
