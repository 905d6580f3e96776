"""What `LLM` and `AsyncLLM` return, in vLLM's shapes."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from llmkit.errors import EngineError
from llmkit.frontend.generation import Delta, FinishReason
from llmkit.frontend.logprobs import by_token_id, prompt_by_token_id
from llmkit.frontend.lora_request import LoRARequest
from llmkit.frontend.request_metrics import RequestStateStats
from llmkit.frontend.sampling import RequestOutputKind, SamplingParams
from llmkit.frontend.tokenization.tokenizer import Tokenizer
from llmkit.protocol.responses import Logprob, PromptLogprobs


@dataclass
class CompletionOutput:
    """One of a prompt's `n` continuations."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None  # None unless logprobs were asked for
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | Literal["abort"] | None
    stop_reason: str | int | None  # the stop string or stop token; None for EOS


@dataclass
class RequestOutput:
    """A prompt and its continuations."""

    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: PromptLogprobs | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestStateStats | None = field(default=None, compare=False)
    lora_request: LoRARequest | None = None


class GenerationError(EngineError):
    """Some prompts of a call failed. It is raised once all the others have finished.

    `outputs` has an entry for each prompt, None where it failed. `errors` says why, by index.
    """

    def __init__(self, outputs: list[Any], errors: dict[int, EngineError]) -> None:
        index, first = min(errors.items())
        super().__init__(
            f"{len(errors)} of {len(outputs)} prompts failed, the first at index {index}: {first} "
            "This error's `outputs` holds whatever finished.",
            first.incident_id,
        )
        self.outputs = outputs
        self.errors = errors

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.outputs, self.errors)


class Update(NamedTuple):
    """What a request has produced since it was last read."""

    deltas: list[Delta]  # at least one
    metrics: RequestStateStats
    aborted: bool = False  # the choices that have not finished end here


class OutputBuilder:
    """Turns the updates of one prompt into its outputs. A whole result is a single update."""

    def __init__(
        self,
        request_id: str,
        params: SamplingParams,
        tokenizer: Tokenizer,
        lora_request: LoRARequest | None,
    ) -> None:
        self._request_id, self._params, self._lora_request = request_id, params, lora_request
        self._names = tokenizer.token_text if params.detokenize else None
        self._has_logprobs = params.logprobs is not None or bool(params.logprob_token_ids)
        self._keeps_output = params.output_kind is not RequestOutputKind.DELTA
        self._choices = [self._empty(index) for index in range(params.n)]
        self._sampled_logprobs: list[list[float]] = [[] for _ in range(params.n)]
        self._previous: RequestOutput | None = None

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self._choices)

    def add(self, update: Update) -> RequestOutput:
        """Returns the next output. Later calls do not change it."""
        for delta in update.deltas:
            self._extend(delta, update.aborted)
        if self._keeps_output:
            outputs = list(map(_copy, self._choices))
        else:
            changed = sorted({delta.choice.index for delta in update.deltas})
            outputs = [self._choices[index] for index in changed]
            for index in changed:
                self._choices[index] = replace(
                    self._empty(index), finish_reason=self._choices[index].finish_reason
                )

        choice, previous = update.deltas[0].choice, self._previous
        prompt_logprobs = previous.prompt_logprobs if previous and self._keeps_output else None
        if not previous and choice.prompt_logprobs is not None:
            prompt_logprobs = prompt_by_token_id(choice, self._params.prompt_logprobs, self._names)
        self._previous = RequestOutput(
            request_id=self._request_id,
            prompt=choice.prompt.text,
            prompt_token_ids=choice.prompt.token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=outputs,
            finished=self.finished,
            num_cached_tokens=previous.num_cached_tokens if previous else choice.cached_tokens,
            metrics=update.metrics,
            lora_request=self._lora_request,
        )
        return self._previous

    def _empty(self, index: int) -> CompletionOutput:
        output = CompletionOutput(index, "", [], None, None, None, None)
        if self._has_logprobs:
            output.cumulative_logprob, output.logprobs = 0.0, []
        return output

    def _extend(self, delta: Delta, aborted: bool) -> None:
        output = self._choices[delta.choice.index]
        output.text += delta.text
        output.token_ids += delta.token_ids
        output.finish_reason = delta.finish_reason or ("abort" if aborted else None)
        output.stop_reason = delta.stop_reason
        if output.logprobs is not None:
            output.logprobs += [by_token_id(entry, self._names) for entry in delta.logprobs]
            sampled = self._sampled_logprobs[output.index]
            sampled += [entry.logprob for entry in delta.logprobs]
            # A running total could round differently for each way of splitting the stream.
            output.cumulative_logprob = sum(sampled, 0.0)


def _copy(output: CompletionOutput) -> CompletionOutput:
    logprobs = None if output.logprobs is None else output.logprobs.copy()
    return replace(output, token_ids=output.token_ids.copy(), logprobs=logprobs)
