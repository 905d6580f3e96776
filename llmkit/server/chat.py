"""`/v1/chat/completions`."""

from msgspec.structs import replace

from llmkit.errors import RequestError
from llmkit.frontend.inputs.prompts import Prompt
from llmkit.frontend.sampling import SamplingParams
from llmkit.frontend.service import Job, Service
from llmkit.frontend.thread_pools import lane_for, size_of
from llmkit.protocol.requests import ChatRequest
from llmkit.server.chat_writer import ChatWriter
from llmkit.server.errors import renaming
from llmkit.server.forms import OutputConstraint, blaming, read_form
from llmkit.server.limits import check_volume
from llmkit.server.reply import Reply
from llmkit.server.sampling import priority, sampling_params, truncation
from llmkit.server.templating import chat_options
from llmkit.server.thinking import plan_reasoning
from llmkit.server.tools import ToolUse, plan_tools
from llmkit.server.writer import ReplyContext


async def chat(service: Service, request: ChatRequest, context: ReplyContext) -> Reply:
    use = await _plan_tools(service, request)
    length_field = (
        "max_tokens" if request.max_completion_tokens is None else "max_completion_tokens"
    )
    names = {"logprobs": "top_logprobs", "prompt": "messages"}
    with renaming(max_tokens=length_field, **names), blaming(use.form.field):
        params = _params(service, request, use.form, getattr(request, length_field))
        prompt = await _encode(service, request, params)
        thinking, reasoning = plan_reasoning(service, request, prompt)
        layout = replace(use.layout, thinking=thinking, constrained=use.form.params is not None)
        writer = ChatWriter(
            service, request, context, len(prompt.token_ids), layout, is_named=use.mode == "named"
        )
        added = service.tokenizer.added_ids
        job = Job(
            writer.id,
            [prompt],
            params,
            cache_salt=request.cache_salt or "",
            priority=priority(request, context),
            reasoning=reasoning,
            marker_ids=frozenset(added[marker] for marker in layout.markers if marker in added),
        )
        return Reply(await service.generate(job), writer, service.engine)


async def _plan_tools(service: Service, request: ChatRequest) -> ToolUse:
    def plan() -> ToolUse:
        return plan_tools(request, read_form(request), service.config, service.tokenizer.added_ids)

    if not request.tools:
        return plan()
    return await lane_for(size_of(request.tools, request.response_format)).run(plan)


def _params(
    service: Service, request: ChatRequest, form: OutputConstraint, max_tokens: int | None
) -> SamplingParams:
    if max_tokens == 0:
        raise RequestError("max_tokens must be at least 1.", "max_tokens")
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    count = request.top_logprobs if request.logprobs else None
    return sampling_params(request, service.defaults, form, max_tokens=max_tokens, logprobs=count)


async def _encode(service: Service, request: ChatRequest, params: SamplingParams) -> Prompt:
    options = chat_options(service.config, request)
    cut = truncation(request, params.max_tokens, service.engine.max_model_len)
    [prompt] = await service.encoder.encode_chats([request.messages], options, cut)
    check_volume([prompt], params)
    return prompt
