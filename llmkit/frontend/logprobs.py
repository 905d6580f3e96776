"""Converts the engine's log probabilities to vLLM's format, which is keyed by token id."""

import itertools
from collections.abc import Callable, Iterator

from llmkit.engine.request import TokenLogprobs
from llmkit.frontend.generation import Choice, Delta
from llmkit.frontend.sampling import ALL_LOGPROBS
from llmkit.protocol.responses import Logprob, PromptLogprobs

MIN_LOGPROB = -9999.0  # JSON has no infinity

TokenNamer = Callable[[int], str]  # gives the text that stands for a token id in a reply


def by_token_id(
    entry: TokenLogprobs, names: TokenNamer | None, count: int | None = None
) -> dict[int, Logprob]:
    """Returns the logprobs at one position: the actual token, then its `top_alternatives`."""
    ranked = [(entry.token_id, entry.logprob, entry.rank)]
    alternatives = zip(
        top_alternatives(entry, count), entry.top_ranks or itertools.count(1), strict=False
    )
    ranked += [(id_, logprob, rank) for (id_, logprob), rank in alternatives]
    return {
        id_: Logprob(max(logprob, MIN_LOGPROB), rank, names(id_) if names else None)
        for id_, logprob, rank in ranked
    }


def prompt_by_token_id(
    choice: Choice, count: int | None, names: TokenNamer | None
) -> PromptLogprobs | None:
    """Returns the logprobs at each position of the prompt, or None if `count` is None."""
    if count is None:
        return None
    return [None, *(by_token_id(entry, names, count) for entry in choice.prompt_logprobs or ())]


def count_logprobs(delta: Delta) -> int:
    """Returns the number of values that a delta's logprobs hold, its prompt's included."""
    lists = (delta.logprobs, delta.choice.prompt_logprobs if delta.first else None)
    return sum(len(entries) * (1 + len(entries[0].top_ids)) for entries in lists if entries)


def top_alternatives(entry: TokenLogprobs, count: int | None = None) -> Iterator[tuple[int, float]]:
    """Returns (token id, logprob) for the `count` likeliest tokens, or for all with None or -1.

    If the request has `logprob_token_ids`, it returns all of those in their order.
    """
    if count == ALL_LOGPROBS or entry.top_ranks is not None:
        count = None
    return zip(entry.top_ids[:count], entry.top_logprobs[:count], strict=True)
