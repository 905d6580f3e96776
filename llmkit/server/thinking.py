"""Decides whether a chat's reply begins with reasoning."""

from llmkit.errors import RequestError
from llmkit.frontend.chat.parsers.reasoning import (
    END,
    START,
    Thinking,
    thinking_after,
    thinking_within,
)
from llmkit.frontend.constraints.params import Reasoning
from llmkit.frontend.inputs.prompts import Prompt
from llmkit.frontend.service import Service
from llmkit.protocol.requests import ChatRequest
from llmkit.server.templating import template_variables

_TAIL = 32  # tokens: enough for a marker that is spelled out, and the space after it


def plan_reasoning(
    service: Service, request: ChatRequest, prompt: Prompt
) -> tuple[Thinking, Reasoning | None]:
    """What the parser must know, and what the engine must."""
    parser, tokenizer = service.config.reasoning_parser, service.tokenizer
    budget = None if request.thinking_token_budget == -1 else request.thinking_token_budget
    if parser is None:
        if budget is not None or not request.include_reasoning:
            field = "include_reasoning" if budget is None else "thinking_token_budget"
            raise RequestError(f"{field} needs a server started with --reasoning-parser.", field)
        return "closed", None

    def encode(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    tail = "".join(map(tokenizer.token_text, prompt.token_ids[-_TAIL:]))
    thinking = thinking_after(tail, _unless_the_prompt_says(service, request))
    is_unwanted = thinking == "undecided" and budget is None and _is_off(service, request)
    if thinking == "closed" or is_unwanted:  # so a form binds from the first token
        return thinking, None
    # GLM's prompt stops before the line break that comes ahead of the marker.
    start = "\n" + START if parser == "glm45" and not tail.endswith("\n") else START
    start_ids = () if thinking == "open" else encode(start)
    return thinking, Reasoning(end_token_ids=encode(END), start_token_ids=start_ids, budget=budget)


def _unless_the_prompt_says(service: Service, request: ChatRequest) -> Thinking:
    if request.continue_final_message and (content := request.messages[-1].get("content")):
        return thinking_within(str(content))
    # R1 always reasons, and sometimes without the opening marker.
    always = service.config.reasoning_parser == "deepseek_r1"
    return "open" if always and not _is_off(service, request) else "undecided"


def _is_off(service: Service, request: ChatRequest) -> bool:
    variables = service.config.default_chat_template_kwargs | template_variables(request)
    return False in (variables.get("enable_thinking"), variables.get("thinking"))
