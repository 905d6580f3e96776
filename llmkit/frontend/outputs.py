"""What `LLM` returns, in vLLM's shapes."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmkit.errors import EngineError
from llmkit.frontend.generation import Delta, FinishReason
from llmkit.frontend.logprobs import by_token_id, prompt_by_token_id
from llmkit.frontend.tokenization.tokenizer import Tokenizer
from llmkit.protocol.responses import Logprob, PromptLogprobs


@dataclass
class CompletionOutput:
    """One of a prompt's `n` continuations."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None  # None unless `logprobs` was set
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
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


class GenerationError(EngineError):
    """Some prompts of a call failed. It is raised once all the others have finished.

    `outputs` has an entry for each prompt, None where it failed. `errors` says why, by index.
    """

    def __init__(self, outputs: list[RequestOutput | None], errors: dict[int, EngineError]) -> None:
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


def build_output(request_id: str, results: Sequence[Delta], tokenizer: Tokenizer) -> RequestOutput:
    """Builds the output for one prompt from the whole result of each of its choices."""
    choice = results[0].choice
    names = tokenizer.token_text if choice.params.detokenize else None
    outputs = []
    for index, result in enumerate(results):
        output = CompletionOutput(
            index=index,
            text=result.text,
            token_ids=result.token_ids,
            cumulative_logprob=None,
            logprobs=None,
            finish_reason=result.finish_reason,
            stop_reason=result.stop_reason,
        )
        if choice.params.logprobs is not None or choice.params.logprob_token_ids:
            output.cumulative_logprob = sum((entry.logprob for entry in result.logprobs), 0.0)
            output.logprobs = [by_token_id(entry, names) for entry in result.logprobs]
        outputs.append(output)
    return RequestOutput(
        request_id=request_id,
        prompt=choice.prompt.text,
        prompt_token_ids=choice.prompt.token_ids,
        prompt_logprobs=prompt_by_token_id(choice, choice.params.prompt_logprobs, names),
        outputs=outputs,
        finished=True,
        num_cached_tokens=choice.cached_tokens,
    )
