"""A benchmark's metrics, computed from their definitions and the mock server's own notes."""

import itertools

import numpy as np

_AWKWARD = {"crlf": True, "comments": True, "split": True, "empty_first_chunk": True}
# Each is a `--backend`, and the behaviour of the mock.
STREAM_STYLES = {
    "plain": ("openai", {}),
    "awkward": ("openai-chat", {"tokens_per_chunk": 3, "reasoning_tokens": 4, **_AWKWARD}),
    "llama.cpp": ("openai", {"usage": "llama.cpp", **_AWKWARD}),
    "final usage": ("openai-chat", {"usage": "final"}),
    "four a chunk": ("openai", {"first_chunk_tokens": 4, "tokens_per_chunk": 4}),
}


def true_metrics(mock, result, origin):
    """The values that `result.flat` should have. Only a request's start is taken from it."""
    served = {each.headers["X-Request-Id"]: each for each in mock.served}
    seconds, tokens, end = {"ttft": [], "tpot": [], "itl": [], "e2el": []}, 0, 0
    for record in result.requests():
        chunks, sent = served[record.id].chunks, origin + record.sent
        (first, _), (last, _) = chunks[0], chunks[-1]
        seconds["ttft"].append(first - sent)
        seconds["e2el"].append(last - sent)
        seconds["tpot"].append((last - first) / sum(count for _, count in chunks[1:]))
        for (before, _), (at, count) in itertools.pairwise(chunks):
            seconds["itl"] += [(at - before) / count] * count
        tokens += sum(count for _, count in chunks)
        end = max(end, served[record.id].ended - origin)
    truth = {"total_output_tokens": tokens, "output_throughput": tokens / end}
    for name, values in seconds.items():
        found = np.array(values) * 1000
        truth |= {f"mean_{name}_ms": found.mean(), f"std_{name}_ms": found.std()}
        truth |= {f"median_{name}_ms": np.median(found), f"p99_{name}_ms": np.percentile(found, 99)}
    return truth
