"""What a request gives its chat template. `/tokenize` shares it, to count a chat's very prompt."""

from typing import Any

import msgspec

from llmkit.config.frontend import FrontendConfig
from llmkit.errors import RequestError
from llmkit.frontend.chat.template import ChatOptions
from llmkit.protocol.requests import ChatRequest
from llmkit.protocol.tokens import TokenizeRequest


def chat_options(config: FrontendConfig, request: ChatRequest | TokenizeRequest) -> ChatOptions:
    if request.chat_template is not None and not config.trust_request_chat_template:
        raise RequestError(
            "chat_template is a program, and this server runs none that a request brings. "
            "Start it with --trust-request-chat-template, or with --chat-template.",
            "chat_template",
        )
    return ChatOptions(
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        add_special_tokens=bool(request.add_special_tokens),
        template=request.chat_template,
        template_kwargs=template_variables(request),
        tools=msgspec.to_builtins(request.tools),
    )


def template_variables(request: ChatRequest | TokenizeRequest) -> dict[str, Any]:
    if (effort := request.reasoning_effort) is None:
        return request.chat_template_kwargs
    implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return implied | request.chat_template_kwargs
