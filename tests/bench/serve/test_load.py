import itertools
import random
import statistics

import pytest

from llmkit.bench.load.arrivals import arrival_times
from llmkit.bench.options.serve import LoadConfig
from tests.support.mock_server import mock_server
from tests.support.virtual_bench import exactly, virtual_mock_server

CHAT = {"backend": "openai-chat"}  # chat sends no probe, so the mock sees only measured requests


def times(**options):
    return list(arrival_times(LoadConfig(**options), random.Random(1)))


@pytest.mark.parametrize(("burstiness", "spread"), [(1, 1), (0.25, 2), (float("inf"), 0)])
def test_arrivals_have_the_rate_and_the_spread_asked_for(burstiness, spread):
    found = times(request_rate=50, burstiness=burstiness, num_prompts=10_000)
    gaps = [after - before for before, after in itertools.pairwise([0, *found])]
    assert found[-1] == pytest.approx(200)
    assert statistics.pstdev(gaps) * 50 == pytest.approx(spread, abs=0.1)


@pytest.mark.parametrize(("strategy", "middle"), [("linear", 8.5), ("exponential", 4)])
def test_a_ramp_follows_the_count_or_else_the_time(strategy, middle):
    ramp = {"ramp_up_start_rps": 1, "ramp_up_end_rps": 16, "burstiness": float("inf")}
    first, second, third = times(ramp_up_strategy=strategy, num_prompts=3, **ramp)
    assert [first, second - first, third - second] == pytest.approx([1, 1 / middle, 1 / 16])
    timed = times(ramp_up_strategy=strategy, duration=100, **ramp)
    assert sum(45 <= time < 55 for time in timed) == pytest.approx(10 * middle, abs=2)
    assert 99 < timed[-1] <= 100


def in_order(result):
    return sorted(result.requests(), key=lambda record: (record.index, record.turn))


def sent_times(result):
    return [record.sent for record in in_order(result)]


@pytest.mark.parametrize("burstiness", [1, 0.25, float("inf")])
def test_an_open_loop_sends_on_time_however_slow_the_server_is(bench, burstiness):
    origins = []
    with virtual_mock_server(ttft=2, slots=1) as mock:
        result = bench(mock, origins.append, request_rate=20, burstiness=burstiness, seed=3, **CHAT)
    planned = [record.planned for record in in_order(result)]
    assert planned[-1] == pytest.approx(6 / 20)
    # The reader's timers count whole milliseconds.
    for due, sent, served in zip(planned, sent_times(result), mock.served, strict=True):
        assert due - 1e-6 <= sent <= due + 0.001
        assert served.received - origins[0] == exactly(sent)


def test_a_closed_loop_keeps_its_slots_full_over_several_readers(bench):
    with virtual_mock_server(ttft=0.2, itl=0.01) as mock:
        result = bench(mock, num_prompts=12, max_concurrency=3, client_processes=2)
    assert mock.most_open == result.flat["max_concurrent_requests"] == 3
    assert sent_times(result) == exactly([0.27 * (index // 3) for index in range(12)])
    steady = result.details.steady
    assert (steady.start, steady.end) == exactly((0.27, 0.81))
    assert steady.latencies["ttft"].count == 9
    assert steady.output_throughput == pytest.approx(3 * 8 / 0.27)


def test_real_reader_processes_share_the_requests_and_the_clock(bench):
    origins = []
    with mock_server() as mock:
        result = bench(mock, origins.append, num_prompts=12, max_concurrency=3, client_processes=2)
    assert result.details.client.processes == 2 and mock.most_open <= 3
    assert [record.index for record in in_order(result)] == list(range(12))
    served = {each.headers["X-Request-Id"]: each for each in mock.served}
    for record in result.requests():  # causes come before their effects, at any speed
        chunks = [at - origins[0] for at, _ in served[record.id].chunks]
        assert 0 <= record.sent <= served[record.id].received - origins[0] + 1e-6
        assert all(seen >= at - 1e-6 for seen, at in zip(record.token_times, chunks, strict=True))


def test_the_wait_for_a_slot_shows_in_the_latency_from_the_plan_and_in_goodput(bench):
    load = {"request_rate": 100, "burstiness": float("inf"), "max_concurrency": 1}
    with virtual_mock_server(ttft=0.1, itl=0) as mock:
        result = bench(mock, goodput=["e2el:450"], **load)
    assert sent_times(result) == exactly([0.01 + 0.1 * index for index in range(6)])
    assert result.flat["queue_times"] == exactly([0.09 * index for index in range(6)])
    latencies = result.details.latencies
    assert latencies["ttft"].max == pytest.approx(100)
    assert latencies["ttft_including_client_queue"].max == pytest.approx(550)
    assert result.flat["request_goodput"] == pytest.approx(4 / 0.61)  # 100, 190, 280 and 370 ms
    assert result.details.client.send_p99_ms == pytest.approx(0, abs=0.01)


def test_a_duration_ends_an_open_loop_and_a_closed_one(bench):
    with virtual_mock_server(ttft=0.07, itl=0) as mock:
        paced = bench(mock, num_prompts=None, duration=0.3, request_rate=40)
        closed = bench(mock, num_prompts=None, duration=0.3, max_concurrency=2)
    assert paced.flat["completed"] == paced.flat["num_prompts"] == 12
    assert max(record.planned for record in paced.requests()) == pytest.approx(0.3)
    assert closed.details.valid
    assert sent_times(closed) == exactly([0.07 * (index // 2) for index in range(10)])
    assert closed.flat["duration"] == exactly(0.35)  # what was open at the deadline is finished


def test_prompts_are_fresh_unless_a_seed_is_given_and_then_the_cache_shows(bench):
    with mock_server(prefix_cache=True) as mock:
        first = bench(mock, num_warmups=3)
        second = bench(mock)
        again = bench(mock, seed=first.details.seed)
    assert [first.details.cache.rate, second.details.cache.rate] == [0, 0]
    assert first.details.warnings == []
    assert again.details.cache.rate == 1
    assert "100% of the prompt tokens came from the server's cache" in again.details.warnings[0]


def test_a_conversation_carries_the_servers_own_answers(bench):
    with mock_server(reasoning_tokens=2) as mock:
        result = bench(mock, dataset_name="multi_turn", num_prompts=1, disable_shuffle=True)
    assert [record.turn for record in result.requests()] == [0, 1, 2]
    messages = mock.served[-1].body["messages"]
    assert [each["role"] for each in messages] == ["system", *["user", "assistant"] * 2, "user"]
    assert messages[2]["content"].split() == mock.served[0].text.split()[2:]


def test_a_trace_is_sent_at_its_times(bench, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("timestamp;input_length;output_length\n1000,25;7;2\n1000;9;3\n")
    with virtual_mock_server() as mock:
        result = bench(mock, dataset_name="timed_trace", dataset_path=str(trace), output_len=None)
    assert [(r.planned, r.input_tokens, r.output_tokens) for r in in_order(result)] == [
        (0, 9, 3),
        (0.25, 7, 2),
    ]
    assert sent_times(result) == exactly([0, 0.25])
