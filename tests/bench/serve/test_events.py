import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmkit.bench.load.counting import apportion, count_tokens
from llmkit.bench.load.events import StreamedAnswer, StreamError
from llmkit.bench.request_log import MeasuredRequest
from llmkit.frontend.tokenization.tokenizer import load_tokenizer


def event(text="", tokens=None, finish=None, **delta):
    choice = {"delta": delta} if delta else {"text": text}
    usage = None if tokens is None else {"completion_tokens": tokens}
    chunk = {"choices": [choice | {"finish_reason": finish}], "usage": usage}
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode()


def usage(tokens):
    return b'data: {"choices": [], "usage": {"completion_tokens": %d}}\n\n' % tokens


def read(*reads, tokenizer=None, warnings=None):
    """The n-th read comes at n seconds."""
    answer = StreamedAnswer(MeasuredRequest(index=0, sent=0, ended=99))
    for time, data in enumerate(reads, 1):
        answer.feed(data, time)
    answer.close(99)
    ended = answer.ended()
    count_tokens(ended, tokenizer, ([] if warnings is None else warnings).append)
    return ended.record


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.sets(st.integers(0, 400)))
def test_a_stream_reads_the_same_however_it_is_cut(line_end, cuts):
    two_lines = event("\u2028三", 3).replace(b', "usage"', b',\ndata:"usage"')
    stream = b": hi\n\n" + event("é", 1) + b"id: 1\n" + two_lines + event("🙂", 4, "stop")
    stream = (stream + b"data: [DONE]\n\n").replace(b"\n", line_end)
    edges = [0, *sorted(cuts), None]
    record = read(*(stream[a:b] for a, b in itertools.pairwise(edges)))
    assert (record.text, record.token_counts) == ("é\u2028三🙂", [1, 2, 1])


@pytest.mark.parametrize(
    ("reads", "times", "counts"),
    [
        ([event(role="assistant"), event(content="a"), event(finish="length"), usage(1)], [2], [1]),
        ([event("", 0), event("", 1), event("é", 2), event("", 2, "length")], [2, 3], [1, 1]),
        ([event(reasoning="a"), event(reasoning_content="b"), event("c", None, "stop")],
         [1, 2, 3], [1, 1, 1]),
        ([event(tool_calls=[{"function": {"name": "f"}}]), event(finish="tool_calls")], [1], [1]),
        ([event("a"), event("b"), event("", 2, "length")], [1, 2], [1, 1]),
        ([event("a"), event("b"), event("", 3, "stop")], [1, 2, 3], [1, 1, 1]),
        ([event("a"), event("bcd"), event("ef", None, "length"), usage(6)], [1, 2, 3], [1, 3, 2]),
        ([event("a", 1), event("b", 1), event("c", 2, "stop"), usage(3)], [1, 3], [1, 2]),
        ([event(finish="length"), usage(5)], [99], [5]),
    ],
    ids=["role", "half a character", "reasoning", "tool call", "count in the last chunk", "EOS",
         "shared out", "held back", "all invisible"],
)  # fmt: skip
def test_tokens_are_counted_and_not_chunks(reads, times, counts):
    record = read(*reads)
    assert (record.token_times, record.token_counts) == (times, counts)


def test_the_tokenizer_counts_where_the_server_does_not(tiny_model):
    tokenizer, warnings = load_tokenizer(tiny_model, trust_remote_code=False), []
    pieces = [" ee", " e t a", " tt ta"]
    reads = [*map(event, pieces), event(finish="length")]
    counts = [len(tokenizer.encode(piece, add_special_tokens=False)) for piece in pieces]
    assert read(*reads, usage(sum(counts)), tokenizer=tokenizer).token_counts == counts
    assert read(*reads, tokenizer=tokenizer, warnings=warnings).token_counts == counts
    assert read(*reads, warnings=warnings).token_counts == [1, 1, 1]
    assert ["by the tokenizer" in warnings[0], "one a chunk" in warnings[1]] == [True, True]


@given(st.integers(1, 500), st.lists(st.integers(0, 50), min_size=1, max_size=30))
def test_apportioned_counts_add_up_to_the_total(total, weights):
    shares = apportion(total, weights)
    assert sum(shares) == total
    assert min(shares) >= (total >= len(weights))


@pytest.mark.parametrize(
    ("last", "expected_error"),
    [
        (b'data: {"error": {"message": "Boom"}}\n\n', "Error event: Boom"),
        (b'event: error\ndata: {"object": "error", "message": "Boom"}\n\n', "Error event: Boom"),
        (b'error: {"message": "Boom"}\n\n', "Error event: Boom"),
        (b"data: [DONE]\n\n", "without a finish reason"),
        (b'data: {"choices": [{"te', "cannot be read"),
        (b'data: {"choices": [{"text": "\xff"}]}\n\n', "cannot be read"),
        (event(finish="abort"), "finish reason is abort"),
    ],
)
def test_a_stream_that_goes_wrong_after_its_first_token_fails(last, expected_error):
    with pytest.raises(StreamError, match=expected_error):
        read(event("a"), last)
