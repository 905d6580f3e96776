"""Finds the tools that the model sees, which the messages can add to and remove from."""

import msgspec

from llmkit.errors import RequestError
from llmkit.frontend.chat.conversation import ToolDefinition, ToolMode, ToolPolicy
from llmkit.frontend.checks import short_repr
from llmkit.protocol.anthropic.wire import DefinedTool, MessagesTool, MessagesToolChoice, NamedTool

_MODES: dict[str, ToolMode] = {"auto": "auto", "any": "required", "tool": "named", "none": "none"}


class VisibleTools:
    """A deferred tool is hidden until a message refers to it, and then goes last in the list."""

    def __init__(self, tools: list[MessagesTool]) -> None:
        self._known: dict[str, ToolDefinition] = {}
        self._shown: dict[str, ToolDefinition] = {}
        for index, tool in enumerate(tools):
            if tool.name in self._known:
                raise RequestError(f"tools has two called {short_repr(tool.name)}.", "tools")
            self._known[tool.name] = _read_tool(tool, f"tools[{index}]")
            if not tool.defer_loading:
                self.show(tool.name)

    @property
    def definitions(self) -> list[ToolDefinition]:
        return list(self._shown.values())

    def show(self, name: str) -> None:
        """A tool that the request no longer has may still be named in its history."""
        if name in self._known:
            self._shown[name] = self._known[name]

    def add(self, tool: NamedTool | DefinedTool, path: str) -> None:
        if isinstance(tool, DefinedTool):
            self._known[tool.definition.name] = _read_tool(tool.definition, path)
        self.show(tool.definition.name if isinstance(tool, DefinedTool) else tool.name)

    def remove(self, tool: NamedTool) -> None:
        self._shown.pop(tool.name, None)


def read_tool_choice(choice: MessagesToolChoice) -> ToolPolicy:
    if choice.type != "tool":
        return ToolPolicy(_MODES[choice.type])
    if choice.name is None:
        raise RequestError("tool_choice of type tool needs a name.", "tool_choice")
    return ToolPolicy("named", [choice.name])


def _read_tool(tool: MessagesTool, path: str) -> ToolDefinition:
    field = path.partition("[")[0]
    if tool.type not in (None, "custom"):
        raise RequestError(
            f"{path} is of type {short_repr(tool.type)}, which only Anthropic's models know. "
            "Define the tool with an input_schema, or leave it out.",
            field,
        )
    if tool.input_schema is None:
        raise RequestError(f"{path}.input_schema is required.", field)
    description = tool.description
    if tool.input_examples:
        examples = msgspec.json.encode(tool.input_examples).decode()
        description = f"{description or ''}\n\nExample inputs: {examples}".lstrip()
    return ToolDefinition(tool.name, description, tool.input_schema, tool.strict)
