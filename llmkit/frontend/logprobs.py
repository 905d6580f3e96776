"""The three shapes of log probabilities: vLLM's, and OpenAI's for completions and for chat."""

from collections.abc import Callable, Iterator, Sequence

from llmkit.engine.request import TokenLogprobs
from llmkit.frontend.generation import Choice
from llmkit.frontend.tokenization.tokenizer import Tokenizer
from llmkit.protocol.responses import (
    ChatAlternative,
    ChatLogprobs,
    ChatTokenLogprobs,
    CompletionLogprobs,
    Logprob,
    PromptLogprobs,
)

_FLOOR = -9999.0  # JSON has no infinity

Names = Callable[[int], str]  # how a token is written


def by_token_id(
    entry: TokenLogprobs, names: Names | None, count: int | None = None
) -> dict[int, Logprob]:
    """The actual token first, then the `count` likeliest."""
    ranked = [(entry.token_id, entry.logprob, entry.rank)]
    ranked += [(id_, logprob, rank) for rank, (id_, logprob) in enumerate(_top(entry, count), 1)]
    return {
        id_: Logprob(max(logprob, _FLOOR), rank, names(id_) if names else None)
        for id_, logprob, rank in ranked
    }


def prompt_by_token_id(
    choice: Choice, count: int | None, names: Names | None
) -> PromptLogprobs | None:
    if count is None:
        return None
    return [None, *(by_token_id(entry, names, count) for entry in choice.prompt_logprobs or ())]


def for_completion(
    token_ids: Sequence[int],
    entries: Sequence[TokenLogprobs | None],
    text_offsets: list[int],
    count: int,
    names: Names,
) -> CompletionLogprobs:
    return CompletionLogprobs(
        tokens=[names(token_id) for token_id in token_ids],
        token_logprobs=[max(entry.logprob, _FLOOR) if entry else None for entry in entries],
        top_logprobs=[_by_name(entry, count, names) if entry else None for entry in entries],
        text_offset=text_offsets,
    )


def for_chat(entries: Sequence[TokenLogprobs], tokenizer: Tokenizer, names: Names) -> ChatLogprobs:
    def describe(token_id: int, logprob: float) -> tuple[str, float, list[int]]:
        return names(token_id), max(logprob, _FLOOR), list(tokenizer.token_bytes(token_id))

    return ChatLogprobs(
        [
            ChatTokenLogprobs(
                *describe(entry.token_id, entry.logprob),
                top_logprobs=[ChatAlternative(*describe(*pair)) for pair in _top(entry)],
            )
            for entry in entries
        ]
    )


def _by_name(entry: TokenLogprobs, count: int, names: Names) -> dict[str, float]:
    """Of tokens that read the same the likeliest stands, since clients look for the maximum."""
    named: dict[str, float] = {}
    for token_id, logprob in (*_top(entry, count), (entry.token_id, entry.logprob)):
        named.setdefault(names(token_id), max(logprob, _FLOOR))
    return named


def _top(entry: TokenLogprobs, count: int | None = None) -> Iterator[tuple[int, float]]:
    return zip(entry.top_ids[:count], entry.top_logprobs[:count], strict=True)
