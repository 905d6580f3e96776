import msgspec
import pytest

from tests.support.fake_worker import run_alone
from tests.support.scheduling import NAN, SchedulerBench


def test_decodes_and_chunks_share_the_budget():
    bench = SchedulerBench(max_tokens=10)
    bench.add("a", [1] * 3)
    bench.add("b", [2] * 20)
    assert bench.step() == {"a": (0, 3), "b": (0, 7)}
    assert bench.step() == {"a": (3, 1), "b": (7, 9)}
    assert bench.step() == {"a": (4, 1), "b": (16, 4)}


def test_without_chunking_a_prompt_waits_for_room():
    bench = SchedulerBench(max_tokens=22, chunked_prefill=False)
    bench.add("a", [1] * 3)
    bench.add("b", [2] * 20)
    assert bench.step() == {"a": (0, 3)}
    assert bench.step() == {"a": (3, 1), "b": (0, 20)}


def test_equal_prompts_that_arrive_together_are_computed_once():
    bench = SchedulerBench()
    for name in "abc":
        bench.add(name, [1] * 18)
    assert bench.step() == {"a": (0, 18)}
    assert bench.step() == {"a": (18, 1), "b": (16, 2), "c": (16, 2)}


@pytest.mark.parametrize(
    ("options", "cached"), [({}, 12), ({"salt": "other"}, 0), ({"prompt_logprobs": 0}, 0)]
)
def test_a_prefix_cache_hit_stops_before_the_first_position_that_needs_logits(options, cached):
    bench = SchedulerBench()
    bench.add("first", [1] * 16)
    bench.finish()
    second = bench.add("second", [1] * 16, **options)
    bench.finish()
    assert second.cached_tokens == cached


def test_the_newest_request_is_preempted():
    bench = SchedulerBench(num_blocks=4, prefix_caching=False)
    requests = [bench.add("old", [1] * 8), bench.add("new", [2] * 8)]
    bench.step()
    assert bench.step() == {"old": (8, 1)}
    bench.finish()
    assert bench.scheduler.counters.preemptions == 1
    assert all(list(r.tokens[8:]) == run_alone(r.tokens[:8], r.params)[0] for r in requests)


def test_an_aborted_request_keeps_its_blocks_until_its_step_is_back():
    bench = SchedulerBench()
    bench.add("a", [1] * 8)
    step = bench.scheduler.schedule()
    bench.scheduler.abort("a")
    assert bench.scheduler.pool.held == 2
    assert bench.scheduler.commit(bench.worker.run(step)).outputs == []
    assert bench.scheduler.pool.held == 0


def test_after_a_reset_rebuilt_requests_decode_while_the_rest_wait():
    bench = SchedulerBench()
    for number, name in enumerate("abcde"):
        bench.add(name, [number] * 127)
    bench.step()
    bench.restart()
    assert bench.step() == {"a": (0, 128)}
    assert bench.step() == {"a": (128, 1), "b": (0, 128), "c": (0, 127)}


@pytest.mark.parametrize("batch_invariant", [True, False])
def test_a_rebuild_checks_the_last_checksum_if_batch_invariant(batch_invariant):
    bench = SchedulerBench(compare_checksums=batch_invariant)
    request = bench.add("a", [1] * 5)
    bench.step()
    before = list(request.tokens)
    bench.restart()
    result = bench.worker.run(bench.scheduler.schedule())
    wrong = msgspec.structs.replace(result, checksums=result.checksums + 1)

    assert bench.scheduler.commit(wrong).diverged == ([request] if batch_invariant else [])
    bench.finish()
    assert list(request.tokens[:6]) == before
    assert request.output_len == 8


def test_blocks_of_a_non_finite_request_are_invalidated_and_never_cached_again():
    bench = SchedulerBench(max_span=8)
    bad = bench.add("bad", [1] * 8 + [NAN])
    bench.step()
    bench.step()
    assert bench.committed.non_finite == [bad]
    assert bench.step() == {"bad": (0, 8)}
    bench.scheduler.abort("bad")
    bench.add("good", [1] * 9)
    assert bench.step() == {"good": (0, 8)}


def test_the_lowest_priority_value_is_admitted_first_and_preempted_last():
    bench = SchedulerBench(max_seqs=2, num_blocks=3)
    bench.add("late", [1] * 3, priority=1)
    assert list(bench.step()) == ["late"]
    bench.add("later", [2] * 3, priority=1)
    bench.add("urgent", [3] * 3, priority=-1)
    assert list(bench.step()) == ["late", "urgent"]
    while not bench.scheduler.counters.preemptions:
        assert next(iter(bench.step())) == "urgent"
    assert [request.id for request in bench.scheduler.running] == ["urgent"]
    assert [request.id for request in bench.scheduler.requests] == ["urgent", "late", "later"]


def test_nothing_from_before_a_reset_of_the_prefix_cache_is_used():
    bench = SchedulerBench()
    running = bench.add("a", [1] * 21)
    bench.step()
    bench.scheduler.reset_prefix_cache()
    assert bench.step() == {"a": (0, 22)}
    bench.finish()
    assert list(running.tokens[21:]) == run_alone([1] * 21, running.params)[0]
    bench.scheduler.reset_prefix_cache()
    bench.add("b", [1] * 21)
    assert bench.step() == {"b": (0, 21)}
