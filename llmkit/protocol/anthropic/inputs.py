"""Translates a request into a `Conversation`."""

from collections.abc import Iterator
from typing import Any

from llmkit.errors import RequestError
from llmkit.frontend.chat.conversation import Conversation, OutputConstraint
from llmkit.frontend.chat.messages import Part
from llmkit.frontend.images.inputs import ImageInput
from llmkit.protocol.anthropic import wire
from llmkit.protocol.anthropic.tools import VisibleTools, read_tool_choice
from llmkit.protocol.common.errors import unreadable
from llmkit.protocol.common.history import History
from llmkit.protocol.common.reasoning import decode_reasoning

# Claude Code puts this line first, and changes it between requests, which would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


def translate(request: wire.CountTokensRequest, max_model_len: int) -> Conversation:
    """Returns the request's conversation. It takes long for a large one, so use a thread."""
    tools = VisibleTools(request.tools)
    messages = _read_messages(request, tools)
    is_prefill = request.messages[-1].role == "assistant" and "tool_calls" not in messages[-1]
    if is_prefill and not messages[-1]["content"]:
        messages.pop()
        is_prefill = False
    policy = read_tool_choice(request.tool_choice)
    for name in policy.names or ():
        tools.show(name)
    thinking, length = request.thinking, request.max_tokens
    return Conversation(
        messages=messages,
        tools=tools.definitions,
        tool_policy=policy,
        parallel_tool_calls=not request.tool_choice.disable_parallel_tool_use,
        constraint=_read_format(request),
        thinking_token_budget=None if thinking.type == "disabled" else thinking.budget_tokens,
        template_kwargs=_template_variables(request, messages),
        mm_processor_kwargs=request.mm_processor_kwargs,
        add_generation_prompt=not is_prefill,
        continue_final_message=is_prefill,
        # Clients ask for what Anthropic's models allow, which may exceed this model's context.
        max_tokens=length and min(length, max_model_len),
        sampling=_sampling(request),
    )


def _read_messages(request: wire.CountTokensRequest, tools: VisibleTools) -> list[dict[str, Any]]:
    if not request.messages:
        raise RequestError("messages is empty.", "messages")
    history = History()
    if system := list(_system_texts(request.system)):
        history.add("system", system)
    last_user = max((i for i, m in enumerate(request.messages) if m.role == "user"), default=0)
    for index, message in enumerate(request.messages):
        is_cleared = message.clear_at == "next_user_message" and index < last_user
        if message.role == "system" and not message.content:
            continue
        if message.role == "user" and message.content == []:
            raise RequestError(f"messages[{index}].content is empty.", "messages")
        if message.role == "assistant":
            history.add_text("")  # even an empty message is a turn
        parts = _add_blocks(history, tools, message, f"messages[{index}]")
        if parts and not is_cleared:
            history.add(message.role, parts)
    return history.finish()


def _system_texts(system: str | list[wire.TextBlock] | None) -> Iterator[str]:
    for text in [system] if isinstance(system, str) else [block.text for block in system or ()]:
        if kept := text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text:
            yield kept


def _add_blocks(
    history: History, tools: VisibleTools, message: wire.InputMessage, path: str
) -> list[Part]:
    """Adds an assistant's blocks and tool results, and returns the texts and images left."""
    role, content, parts = message.role, message.content, list[Part]()
    for index, block in enumerate(
        [wire.TextBlock(content)] if isinstance(content, str) else content
    ):
        place = f"{path}.content[{index}]"
        match block, role:
            case wire.TextBlock(), "assistant":
                history.add_text(block.text)
            case wire.TextBlock(), _:
                parts.append(block.text)
            case wire.ThinkingBlock(), "assistant":
                history.add_reasoning(block.thinking or decode_reasoning(block.signature))
            case wire.RedactedThinkingBlock(), "assistant":
                pass
            case wire.ToolUseBlock(), "assistant":
                history.add_call(block.id, block.name, block.input)
            case wire.ToolResultBlock(), "user":
                history.add_result(block.tool_use_id, _result_parts(block, tools, place))
            case wire.ToolAdditionBlock(), _:
                tools.add(block.tool, place)
            case wire.ToolRemovalBlock(), _:
                tools.remove(block.tool)
            case wire.ImageBlock() | wire.DocumentBlock(), "user":
                parts.append(_read_attachment(block, place))
            case _:
                raise RequestError(
                    f"{place} is of type {block.__struct_config__.tag!r}, which a message of the "
                    f"role {role!r} cannot have.",
                    "messages",
                )
    return parts


def _result_parts(result: wire.ToolResultBlock, tools: VisibleTools, path: str) -> list[Part]:
    content, parts = result.content or "", list[Part]()
    for index, block in enumerate(
        [wire.TextBlock(content)] if isinstance(content, str) else content
    ):
        if isinstance(block, wire.TextBlock):
            parts.append(block.text)
        elif isinstance(block, wire.ToolReferenceBlock):
            tools.show(block.tool_name)
            parts.append(f"The tool {block.tool_name} is now available.")
        else:
            parts.append(_read_attachment(block, f"{path}.content[{index}]"))
    if result.is_error:  # chat templates have no such flag
        first = parts[0]
        parts[:1] = [f"Error: {first}"] if isinstance(first, str) else ["Error:", first]
    return parts


def _read_image(source: wire.ImageSource, path: str) -> ImageInput:
    if source.type not in ("base64", "url"):
        raise RequestError(f"{path}.source must be of type 'base64' or 'url'.", "messages")
    return ImageInput(source.url if source.type == "url" else f"data:;base64,{source.data}", path)


def _read_attachment(block: wire.ImageBlock | wire.DocumentBlock, path: str) -> Part:
    if isinstance(block, wire.ImageBlock):
        return _read_image(block.source, path)
    if block.source.type != "text":
        raise unreadable(f"{path}.source", block.source.type[:50])
    return "\n".join(filter(None, (block.title, block.context, block.source.data)))


def _read_format(request: wire.CountTokensRequest) -> OutputConstraint:
    if output_format := request.output_config.format:
        return OutputConstraint.of_schema("output_config.format", output_format.schema)
    if output_format := request.output_format:
        return OutputConstraint.of_schema("output_format", output_format.schema)
    return OutputConstraint()


def _template_variables(
    request: wire.CountTokensRequest, messages: list[dict[str, Any]]
) -> dict[str, Any]:
    """Adaptive thinking leaves the choice to the model and the server's defaults."""
    variables: dict[str, Any] = {}
    if request.thinking.type == "between_tools":
        variables["enable_thinking"] = bool(messages) and messages[-1]["role"] == "tool"
    elif request.thinking.type != "adaptive":
        variables["enable_thinking"] = request.thinking.type == "enabled"
    for config in (request.output_config, *(each.output_config for each in request.messages)):
        if config and config.effort:  # the latest applies
            variables["reasoning_effort"] = config.effort
    return variables | request.chat_template_kwargs


def _sampling(request: wire.CountTokensRequest) -> dict[str, Any]:
    if request.stop_sequences and request.stop:
        raise RequestError("stop_sequences and stop mean the same. Send one.", "stop_sequences")
    return request.sampling() | {"stop": request.stop_sequences or request.stop}
