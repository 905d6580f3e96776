"""In virtual time, every metric is exactly what the mock's schedule makes it.

`python -m benchmarks.client_accuracy` measures the error that real time adds.
"""

import pytest

from tests.support.true_metrics import STREAM_STYLES, true_metrics
from tests.support.virtual_bench import exactly, virtual_mock_server

LOAD = {"num_prompts": 4, "output_len": 13, "percentile_metrics": "ttft,tpot,itl,e2el"}


@pytest.mark.parametrize("style", STREAM_STYLES)
def test_the_metrics_are_those_of_the_chunks_that_were_sent(bench, style):
    backend, behaviour = STREAM_STYLES[style]
    origins = []
    # Requests queue for the one slot, so that their latencies differ.
    with virtual_mock_server(ttft=0.08, itl=0.015, slots=1, **behaviour) as mock:
        result = bench(mock, origins.append, backend=backend, max_concurrency=3, **LOAD)
    served = {each.headers["X-Request-Id"]: each for each in mock.served}
    assert result.flat["completed"] == 4
    for record in result.requests():
        times, counts = zip(*served[record.id].chunks, strict=True)
        assert (record.text, record.token_counts) == (served[record.id].text, list(counts))
        assert origins[0] + record.sent == exactly(served[record.id].received)
        assert [origins[0] + seen for seen in record.token_times] == exactly(list(times))
    truth = true_metrics(mock, result, origins[0])
    assert {name: result.flat[name] for name in truth} == pytest.approx(truth, abs=0.002)


@pytest.mark.parametrize(("first", "each"), [(1, 1), (1, 3), (5, 4)])
def test_the_metrics_of_a_known_schedule(bench, first, each):
    """Token n is ready at 80 + 15 n ms, and a chunk leaves when its last token is ready."""
    chunks = {"first_chunk_tokens": first, "tokens_per_chunk": each}
    with virtual_mock_server(ttft=0.08, itl=0.015, **chunks) as mock:
        flat = bench(mock, max_concurrency=2, **LOAD).flat
    expected = {"ttft": 80 + 15 * (first - 1), "tpot": 15, "itl": 15, "e2el": 260}
    for name, milliseconds in expected.items():
        found = [flat[f"{statistic}_{name}_ms"] for statistic in ("mean", "median", "p99", "std")]
        assert found == pytest.approx([milliseconds] * 3 + [0], abs=0.002), name
    assert flat["duration"] == exactly(0.52)
    assert flat["output_throughput"] == pytest.approx(4 * 13 / 0.52)
    assert flat["request_throughput"] == pytest.approx(4 / 0.52)
