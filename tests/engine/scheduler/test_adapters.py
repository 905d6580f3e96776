"""More adapters than slots take turns, and none starves."""

import itertools
import random

import pytest

from llmkit.checkpoint.lora.spec import LoraSpec
from llmkit.engine.request import BACKGROUND
from llmkit.engine.scheduler.adapters import AdapterSlots
from tests.support.fake_worker import fake_adapter
from tests.support.scheduling import SchedulerBench

A, B, C = map(fake_adapter, (1, 2, 3))
PROMPT = [1, 2, 3]


def bench_with(slots, **options):
    return SchedulerBench(lora=LoraSpec(slots=slots, max_rank=1, dtype="float32"), **options)


def batches(bench):
    """Finish the requests, and return each set of them that ran together."""
    steps = []
    while bench.scheduler.requests:
        steps.append(" ".join(bench.step()))
    return [batch for batch, _ in itertools.groupby(steps)]


def test_a_turn_takes_all_that_were_waiting_and_the_base_model_never_waits():
    bench = bench_with(1)
    for name, adapter in zip(["a1", "b1", "a2", "base", "b2"], [A, B, A, None, B], strict=True):
        bench.add(name, PROMPT, adapter=adapter)
    assert batches(bench) == ["a1 a2 base", "b1 b2"]


def test_a_later_request_joins_a_turn_only_while_no_other_adapter_waits():
    bench = bench_with(1)
    bench.add("a1", PROMPT, adapter=A)
    bench.step()
    bench.add("a2", PROMPT, adapter=A, max_tokens=7)
    bench.add("b", PROMPT, adapter=B)
    bench.add("a3", PROMPT, adapter=A)
    assert batches(bench) == ["a1 a2", "b", "a3"]


def test_one_waiting_adapter_ends_only_the_oldest_turn():
    bench = bench_with(2)
    bench.add("a1", PROMPT, adapter=A)
    bench.add("b1", PROMPT, adapter=B)
    bench.step()
    for name, adapter in (("c", C), ("a2", A), ("b2", B)):
        bench.add(name, PROMPT, adapter=adapter)
    assert list(bench.step()) == ["a1", "b1", "b2"]


def test_the_other_turns_end_too_once_a_batch_has_passed():
    bench = bench_with(2, max_seqs=4)
    bench.add("long", PROMPT, adapter=A, max_tokens=300)
    bench.add("b", PROMPT, adapter=B)
    bench.step()
    blocked = bench.add("c", PROMPT, adapter=C)
    for step in range(16):
        bench.add(f"b{step}", PROMPT, adapter=B, max_tokens=2)
        bench.step()
    assert blocked.output_len


@pytest.mark.parametrize("restarts", [False, True])
def test_a_background_audit_gives_up_its_slot(restarts):
    bench = bench_with(1, max_span=4)
    audit = bench.add("audit", PROMPT * 100, adapter=A, priority=BACKGROUND, max_tokens=0)
    audit.is_audit = True
    bench.step()
    if restarts:
        bench.restart()
    bench.add("b", PROMPT, adapter=B)
    assert batches(bench) == ["audit"] * (not restarts) + ["b", "audit"]


def test_blocked_requests_are_not_visited_again_until_something_changes(monkeypatch):
    bench, visits, may_admit = bench_with(1, max_seqs=2), [], AdapterSlots.may_admit
    monkeypatch.setattr(AdapterSlots, "may_admit", lambda *a: visits.append(1) or may_admit(*a))
    for index in range(100):
        bench.add(str(index), PROMPT, adapter=B if index % 10 else A, max_tokens=2 + index % 7)
    while "90" in bench.scheduler:
        bench.step()
    assert len(visits) <= 100
    bench.add("first", PROMPT, priority=-1)
    assert "first" in bench.step()


def test_an_urgent_request_waits_only_for_those_that_run():
    bench = bench_with(1, max_seqs=2)
    for name, length in (("a1", 2), ("a2", 8), ("a3", 8)):
        bench.add(name, PROMPT, adapter=A, max_tokens=length)
    bench.step()
    bench.add("urgent", PROMPT, adapter=B, priority=-1)
    assert batches(bench) == ["a1 a2", "a2", "urgent", "a3"]


@pytest.mark.parametrize("failures", [1, 2])
def test_an_interrupted_stream_resumes_before_an_earlier_request_that_waited(failures):
    bench = bench_with(1)
    for name, adapter, length in (("a1", A, 1), ("b", B, 8), ("a2", A, 8)):
        bench.add(name, PROMPT, adapter=adapter, max_tokens=length)
    bench.step()
    for _ in range(failures):
        bench.restart()
    assert batches(bench) == ["a2", "b"]


def test_an_interrupted_stream_that_is_aborted_frees_its_slot():
    bench = bench_with(1)
    bench.add("a", PROMPT, adapter=A)
    bench.add("b", PROMPT, adapter=B)
    bench.step()
    bench.restart()
    bench.scheduler.abort("a")
    assert batches(bench) == ["b"]


def test_an_adapter_returns_to_its_slot_and_a_new_one_replaces_the_least_recent():
    bench, slots = bench_with(2), []
    for adapter in (A, B, A, C, A):
        bench.add("one", PROMPT, adapter=adapter, max_tokens=1)
        step = bench.scheduler.schedule()
        bench.worker.adapters[slot := int(step.adapter_slots[0])] = 0
        bench.scheduler.commit(bench.worker.run(step))
        slots.append(slot)
    assert slots == [0, 1, 0, 1, 0]


def test_the_cache_and_the_blocklist_go_by_content_and_not_by_name():
    bench, prompt = bench_with(1), list(range(1, 10))
    renamed, retrained = fake_adapter(1, "other"), fake_adapter(2, A.record.name)
    requests = []
    for adapter in (A, renamed, retrained, None):
        requests.append(bench.add("one", prompt, adapter=adapter))
        bench.finish()
    assert [each.cached_tokens for each in requests] == [0, 8, 0, 0]
    assert len({each.content_hash for each in requests}) == 3


@pytest.mark.parametrize("seed", range(20))
def test_no_adapter_starves_under_endless_load(seed):
    """Clients send their next request at once, and most of them use the first adapter."""
    draw, ids = random.Random(seed), map(str, itertools.count())
    slots, longest = draw.randint(1, 3), 6
    bench, adapters = bench_with(slots, max_seqs=12), [*map(fake_adapter, range(1, 7))]
    clients = [A] * 12 + [None, *adapters]
    sent, waits = [(None, 0)] * len(clients), []
    for step in range(400):
        for index, (request, since) in enumerate(sent):
            if not request or request.is_finished:
                own = {"adapter": clients[index], "max_tokens": draw.randint(1, longest)}
                sent[index] = bench.add(next(ids), PROMPT, **own), step
            elif not request.output_len:
                waits.append(step - since)
        bench.step()
    assert max(waits) <= (len(adapters) + 2) * longest
