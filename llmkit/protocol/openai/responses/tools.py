"""Presents function, custom and namespace tools to the model as a flat list of functions."""

import functools
import logging
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from llmkit.frontend.chat.conversation import ToolDefinition, ToolPolicy
from llmkit.protocol.common.parsing import convert
from llmkit.protocol.common.requests import FunctionName
from llmkit.protocol.openai.responses.wire import ResponseToolChoice

logger = logging.getLogger(__name__)

CUSTOM_INPUT = "input"  # a custom tool takes raw text, which the model writes as this one argument

# Tools that OpenAI runs or defines. Clients offer some by default, so they cannot be refused.
_BUILT_IN = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search"),
    *("computer", "local_shell", "shell", "apply_patch", "programmatic_tool_calling"),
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


class ToolSet:
    """A request's tools."""

    def __init__(self) -> None:
        self.definitions: list[ToolDefinition] = []
        self._client_names: dict[str, ClientName] = {}

    def add(self, tools: Sequence[dict[str, Any]], path: str) -> None:
        for index, given in enumerate(tools):
            if built_in := next((k for k in _BUILT_IN if str(given.get("type")).startswith(k)), ""):
                _warn_once(built_in)
                continue
            tool = convert(given, _Function | _Custom | _Namespace, f"{path}[{index}]")
            if not isinstance(tool, _Namespace):
                self._add(tool, None)
                continue
            for position, member in enumerate(tool.tools):
                if position == 0 and tool.description:  # once is enough for the model
                    member.description = f"{tool.description}\n\n{member.description or ''}".strip()
                self._add(member, tool.name)

    def client_name(self, flat: str) -> ClientName:
        return self._client_names.get(flat) or ClientName(flat)

    def _add(self, tool: _Function | _Custom, namespace: str | None) -> None:
        name = flat_name(tool.name, namespace)
        self._client_names[name] = ClientName(tool.name, namespace, isinstance(tool, _Custom))
        if isinstance(tool, _Custom):
            self.definitions.append(_as_function(name, tool))
        else:
            self.definitions.append(
                ToolDefinition(name, tool.description, tool.parameters, tool.strict)
            )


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


def _as_function(name: str, tool: _Custom) -> ToolDefinition:
    """A regex can be enforced within a JSON string. A Lark grammar can only be shown."""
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
    logger.warning("A request offers OpenAI's built-in tool %s. The model is not shown it.", kind)
