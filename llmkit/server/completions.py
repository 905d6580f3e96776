"""`/v1/completions`."""

from collections.abc import Sequence

from llmkit.engine.request import TokenLogprobs
from llmkit.errors import RequestError
from llmkit.frontend import logprobs
from llmkit.frontend.generation import Delta
from llmkit.frontend.inputs.prompts import spell_out
from llmkit.frontend.sampling import SamplingParams
from llmkit.frontend.service import Job, Service
from llmkit.protocol.requests import CompletionRequest
from llmkit.protocol.responses import Completion, CompletionChoice, CompletionLogprobs
from llmkit.server.forms import OutputConstraint, blaming, read_form
from llmkit.server.limits import check_choice_count, check_volume
from llmkit.server.reply import Reply
from llmkit.server.sampling import priority, sampling_params, truncation
from llmkit.server.writer import ReplyContext, Writer, encode_each

_DEFAULT_MAX_TOKENS = 16


async def complete(service: Service, request: CompletionRequest, context: ReplyContext) -> Reply:
    form = read_form(request)
    with blaming(form.field):
        params = _params(service, request, form)
        inputs = request.prompts()
        check_choice_count(len(inputs), params.n)
        prompts = await service.encoder.encode(
            inputs,
            add_special_tokens=request.add_special_tokens,
            truncation=truncation(request, params.max_tokens, service.engine.max_model_len),
        )
        check_volume(prompts, params)
        prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        writer = CompletionWriter(service, request, context, prompt_tokens)
        job = Job(writer.id, prompts, params, request.cache_salt or "", priority(request, context))
        return Reply(await service.generate(job), writer, service.engine)


def _params(service: Service, request: CompletionRequest, form: OutputConstraint) -> SamplingParams:
    max_tokens = request.max_tokens
    if max_tokens is None:
        max_tokens = min(_DEFAULT_MAX_TOKENS, service.engine.max_model_len)
    if max_tokens == 0 and not request.echo:
        raise RequestError("max_tokens must be at least 1, or 0 with echo.", "max_tokens")
    params = sampling_params(
        request, service.defaults, form, max_tokens=max_tokens, logprobs=request.logprobs
    )
    if request.echo and request.logprobs is not None:
        params.prompt_logprobs = max(request.logprobs, request.prompt_logprobs or 0)
    return params


class CompletionWriter(Writer):
    id_prefix = "cmpl-"
    chunk_name = "text_completion"
    request: CompletionRequest

    def __init__(
        self,
        service: Service,
        request: CompletionRequest,
        context: ReplyContext,
        prompt_tokens: int,
    ) -> None:
        super().__init__(service, request, context, prompt_tokens)
        self._repeats_prompt |= request.echo
        self._echo_lengths: dict[int, int] = {}  # by choice

    def whole(self, results: Sequence[Delta]) -> Completion:
        return self._envelope("text_completion", encode_each(map(self._choice, results)))

    def _chunks(self, delta: Delta) -> list[Completion]:
        return [self._envelope(self.chunk_name, [self._choice(delta)])]

    def _choice(self, delta: Delta) -> CompletionChoice:
        self._count(delta)
        request, choice = self.request, delta.choice
        echo, echo_offsets = "", None
        if request.echo and delta.first:
            echo, echo_offsets = spell_out(self._tokenizer, choice.prompt)
            self._echo_lengths[choice.index] = len(echo)
        written = CompletionChoice(
            index=choice.index,
            text=echo + delta.text,
            logprobs=self._logprobs(delta, echo_offsets),
            finish_reason=delta.finish_reason,
            stop_reason=delta.stop_reason,
            token_ids=delta.token_ids if request.return_token_ids else None,
        )
        if delta.first:
            count = request.prompt_logprobs
            written.prompt_logprobs = logprobs.prompt_by_token_id(choice, count, self._names)
            written.prompt_token_ids = choice.prompt.token_ids if request.return_token_ids else None
        return written

    def _logprobs(self, delta: Delta, echo_offsets: list[int] | None) -> CompletionLogprobs | None:
        if self.request.logprobs is None:
            return None
        choice = delta.choice
        shift = self._echo_lengths.get(choice.index, 0)
        offsets = [shift + offset for offset in delta.text_offsets]
        token_ids = delta.token_ids
        entries: Sequence[TokenLogprobs | None] = delta.logprobs
        if echo_offsets is not None:
            offsets = echo_offsets + offsets
            token_ids = choice.prompt.token_ids + token_ids
            entries = [None, *(choice.prompt_logprobs or ()), *entries]
        count = self.request.logprobs
        return logprobs.for_completion(token_ids, entries, offsets, count, self._names)
