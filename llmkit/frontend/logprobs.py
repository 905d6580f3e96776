"""The three shapes of log probabilities: vLLM's, and OpenAI's for completions and for chat."""

from collections.abc import Callable, Iterator

from llmkit.engine.request import TokenLogprobs
from llmkit.frontend.generation import Choice
from llmkit.protocol.responses import Logprob, PromptLogprobs

MIN_LOGPROB = -9999.0  # JSON has no infinity

Names = Callable[[int], str]  # how a token is written


def by_token_id(
    entry: TokenLogprobs, names: Names | None, count: int | None = None
) -> dict[int, Logprob]:
    """The actual token first, then the `count` likeliest."""
    ranked = [(entry.token_id, entry.logprob, entry.rank)]
    ranked += [
        (id_, logprob, rank)
        for rank, (id_, logprob) in enumerate(top_alternatives(entry, count), 1)
    ]
    return {
        id_: Logprob(max(logprob, MIN_LOGPROB), rank, names(id_) if names else None)
        for id_, logprob, rank in ranked
    }


def prompt_by_token_id(
    choice: Choice, count: int | None, names: Names | None
) -> PromptLogprobs | None:
    if count is None:
        return None
    return [None, *(by_token_id(entry, names, count) for entry in choice.prompt_logprobs or ())]


def top_alternatives(entry: TokenLogprobs, count: int | None = None) -> Iterator[tuple[int, float]]:
    return zip(entry.top_ids[:count], entry.top_logprobs[:count], strict=True)
