"""Translates a request into a `Conversation`."""

from collections.abc import Iterator
from typing import Any

from llmkit.errors import RequestError
from llmkit.frontend.chat.conversation import Conversation, OutputConstraint
from llmkit.protocol.anthropic import wire
from llmkit.protocol.anthropic.tools import ToolSet, read_tool_choice
from llmkit.protocol.common.errors import unreadable
from llmkit.protocol.common.history import History
from llmkit.protocol.common.reasoning import decode_reasoning

# Claude Code puts this line first, and changes it between requests, which would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


def translate(request: wire.CountTokensRequest, max_model_len: int) -> Conversation:
    """It may take long, so call it in a thread."""
    if not request.messages:
        raise RequestError("messages is empty.", "messages")
    history, tools = History(), ToolSet(request.tools)
    if system := list(_system_texts(request.system)):
        history.add("system", system)
    for index, message in enumerate(request.messages):
        _add_message(history, tools, message, f"messages[{index}]")

    last = history.messages[-1] if history.messages else {}
    is_prefill = last.get("role") == "assistant" and "tool_calls" not in last
    if is_prefill and not last["content"]:
        history.messages.pop()
        is_prefill = False
    policy = read_tool_choice(request.tool_choice)
    for name in policy.names or ():
        tools.show(name)
    output_format, length = (
        request.output_config.format or request.output_format,
        request.max_tokens,
    )
    return Conversation(
        messages=history.messages,
        tools=tools.definitions,
        tool_policy=policy,
        parallel_tool_calls=not request.tool_choice.disable_parallel_tool_use,
        constraint=OutputConstraint.of_schema("output_config.format", output_format.schema)
        if output_format
        else OutputConstraint(),
        thinking_token_budget=request.thinking.budget_tokens,
        template_kwargs=_template_variables(request),
        add_generation_prompt=not is_prefill,
        continue_final_message=is_prefill,
        # Clients ask for what Anthropic's models allow, which may exceed this model's context.
        max_tokens=length and min(length, max_model_len),
        sampling=_sampling(request),
    )


def _system_texts(system: str | list[wire.TextBlock] | None) -> Iterator[str]:
    for text in [system] if isinstance(system, str) else [block.text for block in system or ()]:
        if kept := text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text:
            yield kept


def _add_message(history: History, tools: ToolSet, message: wire.InputMessage, path: str) -> None:
    """Tool results become messages of their own, and the text beside them follows."""
    role, content, texts = message.role, message.content, list[str]()
    for index, block in enumerate(
        [wire.TextBlock(content)] if isinstance(content, str) else content
    ):
        place = f"{path}.content[{index}]"
        match block, role:
            case wire.TextBlock(), "assistant":
                history.add_text(block.text)
            case wire.TextBlock(), _:
                texts.append(block.text)
            case wire.ThinkingBlock(), "assistant":
                history.add_reasoning(block.thinking or decode_reasoning(block.signature))
            case wire.RedactedThinkingBlock(), "assistant":
                pass
            case wire.ToolUseBlock(), "assistant":
                history.add_call(block.id, block.name, block.input)
            case wire.ToolResultBlock(), "user":
                history.add_result(block.tool_use_id, _result_texts(block, tools, place))
            case wire.ToolAdditionBlock(), _:
                tools.add(block.tool, place)
            case wire.ToolRemovalBlock(), _:
                tools.remove(block.tool)
            case wire.ImageBlock() | wire.DocumentBlock(), _:
                raise unreadable(place, str(block.__struct_config__.tag))
            case _:
                raise RequestError(
                    f"{place} is of type {block.__struct_config__.tag!r}, which a message of the "
                    f"role {role!r} cannot have.",
                    "messages",
                )
    if texts:
        history.add(role, texts)


def _result_texts(result: wire.ToolResultBlock, tools: ToolSet, path: str) -> list[str]:
    content, texts = result.content or "", []
    for index, block in enumerate(
        [wire.TextBlock(content)] if isinstance(content, str) else content
    ):
        if isinstance(block, wire.TextBlock):
            texts.append(block.text)
        elif isinstance(block, wire.ToolReferenceBlock):
            tools.show(block.tool_name)
            texts.append(f"The tool {block.tool_name} is now available.")
        else:
            raise unreadable(f"{path}.content[{index}]", str(block.__struct_config__.tag))
    if result.is_error:  # chat templates have no such flag
        texts[0] = f"Error: {texts[0]}"
    return texts


def _template_variables(request: wire.CountTokensRequest) -> dict[str, Any]:
    """Adaptive thinking leaves the choice to the model and the server's defaults."""
    variables: dict[str, Any] = {}
    if request.thinking.type != "adaptive":
        variables["enable_thinking"] = request.thinking.type == "enabled"
    if request.output_config.effort:
        variables["reasoning_effort"] = request.output_config.effort
    return variables | request.chat_template_kwargs


def _sampling(request: wire.CountTokensRequest) -> dict[str, Any]:
    if request.stop_sequences and request.stop:
        raise RequestError("stop_sequences and stop mean the same. Send one.", "stop_sequences")
    return request.sampling() | {"stop": request.stop_sequences or request.stop}
