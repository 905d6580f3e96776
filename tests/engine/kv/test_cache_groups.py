"""Sliding windows free their blocks, and the prefix cache finds the hit that all groups allow."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmkit.checkpoint.cache_specs import PagedSpec, RecurrentSpec, choose_groups, place_layers
from llmkit.engine.kv.block_pool import BlockPool, chain_hash
from llmkit.engine.kv.groups import PagedGroup, longest_hit
from llmkit.engine.kv.snapshots import RecurrentGroup
from tests.support.fake_worker import run_alone
from tests.support.scheduling import NAN, SchedulerBench

FULL, WINDOWED = PagedSpec(2, 8, "float16"), PagedSpec(2, 8, "float16", window=1024)
LONG = {"block_size": 16, "max_model_len": 8192, "max_tokens": 512, "max_span": 512}


def test_a_window_of_128_holds_one_window_of_a_context_of_8192():
    bench = SchedulerBench(windows=(0, 128), num_blocks=512 + 8 + 32, **LONG)
    request = bench.add("a", [index % 11 for index in range(8172)], max_tokens=20)
    held = []
    while bench.step() and bench.scheduler.requests:
        full, windowed = bench.scheduler._running["a"].tables
        held.append(len(windowed.blocks))
        assert bench.scheduler.pool.held == len(full.blocks) + len(windowed.blocks)
    assert held[0] == 2 * 128 // 16  # admission also took the blocks of one window in advance
    assert (len(full.blocks), max(held[1:])) == (512, 128 // 16 + 1)
    assert bench.scheduler.counters.preemptions == 0
    assert list(request.tokens[8172:]) == run_alone(request.tokens[:8172], request.params)[0]


@pytest.mark.parametrize("windows", [(8,), (0, 8), (0, 8, 8)])
def test_freed_blocks_serve_prefix_hits(windows):
    bench = SchedulerBench(windows=windows, max_span=10)
    prompt = [index % 7 for index in range(100)]
    bench.add("first", prompt)
    bench.finish()
    again, branch = bench.add("again", prompt), bench.add("branch", [*prompt[:42], 9, 9])
    bench.finish()
    assert (again.cached_tokens, branch.cached_tokens) == (96, 40)


def test_a_hit_needs_only_the_window_before_its_end():
    bench = SchedulerBench(windows=(8,), max_span=4, num_blocks=4)
    prompt = [index % 7 for index in range(101)]
    bench.add("first", prompt, max_tokens=1)
    bench.finish()
    assert bench.add("again", prompt, max_tokens=1) and bench.step() == {"again": (100, 1)}
    assert bench.add("branch", prompt[:50]) and bench.step() == {"branch": (0, 4)}


def test_a_prompt_is_not_admitted_until_its_window_fits():
    sizes = {"max_tokens": 32, "max_span": 32, "num_blocks": 45, "prefix_caching": False}
    bench = SchedulerBench(windows=(128,), **sizes)
    for index in range(4):
        bench.add(str(index), [index] * 120, max_tokens=30)
    bench.finish()
    assert bench.scheduler.counters.computed_prompt_tokens == 4 * 120


def test_blocks_that_a_faulty_request_has_already_freed_are_invalidated():
    bench = SchedulerBench(windows=(8,), max_span=4)
    bench.add("bad", [1] * 40 + [NAN])
    while not (bench.step() and bench.committed.non_finite):
        pass
    bench.scheduler.abort("bad")
    assert bench.add("good", [1] * 20) and bench.step() == {"good": (0, 4)}


@given(st.lists(st.sets(st.integers(0, 11)), min_size=4, max_size=4), st.integers(1, 9))
def test_the_hit_is_the_longest_that_every_group_allows(lacking, window):
    pool, hashes = BlockPool(100), [chain_hash(b"", bytes([index])) for index in range(12)]
    groups = [PagedGroup(pool, 2, index, each) for index, each in enumerate([window, 0, window])]
    groups.append(RecurrentGroup(12, 2, backups=0, pins_restores=False))
    lacking[1] = {index for index in lacking[1] if index > 6}
    for group, absent in zip(groups, lacking, strict=True):
        for index, key in enumerate(group.keys(hashes)):
            if index not in absent:
                group.pool.publish(*group.pool.allocate(1), key)

    def allowed(count):
        needs = [range(group.first_needed(count), count) for group in groups]
        return all(absent.isdisjoint(need) for absent, need in zip(lacking, needs, strict=True))

    assert longest_hit(groups, hashes) == max(filter(allowed, range(13)))


@pytest.mark.parametrize(
    ("stages", "length", "windows"),
    [
        ([[FULL] * 4], 8192, (0,)),
        ([[WINDOWED] * 4], 8192, (1024,)),
        ([[WINDOWED] * 4], 1024, (0,)),
        ([[WINDOWED, FULL] * 18], 8192, (0, 1024)),
        ([[WINDOWED] * 52 + [FULL] * 10], 32768, (0, *[1024] * 6)),
        ([[FULL] * 13 + [WINDOWED] * 12], 32768, (0, 1024)),
        ([[WINDOWED] * 22 + [FULL] * 4], 1536, (0,)),  # its prefill would need more memory
        ([[FULL] * 14, [WINDOWED] * 14], 8192, (0,)),
        ([[RecurrentSpec((3, 8), (1, 2, 2)), FULL]], 8192, (0,)),
    ],
)
def test_the_choice_of_groups(stages, length, windows):
    assert choose_groups(stages, length, span=512) == windows


@given(st.lists(st.sampled_from([FULL, WINDOWED]), min_size=1, max_size=40), st.integers(1, 9999))
def test_no_two_layers_share_a_place_or_lose_a_block_that_they_see(specs, length):
    windows = choose_groups([specs], length, span=512)
    places = place_layers(specs, windows)
    assert len(set(places.values())) == len(specs)
    assert all(windows[places[i].group] in (0, spec.window) for i, spec in enumerate(specs))
