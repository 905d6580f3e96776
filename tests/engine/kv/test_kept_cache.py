"""After a restart, requests continue from the kept cache, and recompute only what is damaged."""

import pytest

from tests.support.fake_worker import DAMAGED, run_alone
from tests.support.scheduling import SchedulerBench

PROMPTS = {"a": [1 + n % 7 for n in range(100)], "b": [1 + n % 5 for n in range(100)]}


def interrupted(**sizes):
    """Two requests that have computed 111 positions each, and then lost their worker."""
    bench = SchedulerBench(keeps_cache=True, block_size=16, **sizes)
    bench.requests = [bench.add(name, prompt, max_tokens=30) for name, prompt in PROMPTS.items()]
    while len(bench.requests[0].tokens) < 112:
        bench.step()
    bench.blocks = list(bench.scheduler._running["a"].tables[0].blocks)
    bench.worker.run(bench.scheduler.schedule())  # its result is lost
    bench.restart()
    return bench


def damage(bench, position):
    bench.worker.cache[bench.blocks[position // 16] * 16 + position % 16] = DAMAGED


def first_positions(bench):
    """Finish the requests, check their tokens, and return the first position that each computes."""
    firsts = dict.fromkeys(PROMPTS, 1000)
    while bench.scheduler.requests:
        for name, (start, _) in bench.step().items():
            firsts[name] = min(firsts[name], start)
    for request in bench.requests:
        assert list(request.tokens[100:]) == run_alone(request.tokens[:100], request.params)[0]
    assert bench.scheduler.pool.held == 0
    return tuple(firsts.values())


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize(
    ("sizes", "first"),
    [
        ({}, 96),
        ({"partial_interval": 4}, 108),
        ({"partial_interval": 4, "windows": (0, 20)}, 108),
        ({"snapshots": 6, "backups": 2}, 96),
    ],
    ids=str,
)
def test_only_positions_without_a_checksum_are_recomputed(sizes, first, prefix_caching):
    bench = interrupted(prefix_caching=prefix_caching, **sizes)
    assert first_positions(bench) == (first, first)
    assert bench.scheduler.counters.damaged_entries == 0


@pytest.mark.parametrize(("position", "first"), [(0, 0), (40, 32), (107, 96), (108, 108)])
def test_a_request_is_recomputed_from_its_damaged_block(position, first):
    bench = interrupted(partial_interval=4)
    damage(bench, position)
    assert first_positions(bench) == (first, 108)
    assert bench.scheduler.counters.damaged_entries == (position < 108)


def test_a_block_in_the_prefix_cache_is_verified_when_it_is_first_used():
    bench = interrupted()
    first_positions(bench)
    bench.restart()
    damage(bench, 40)
    bench.requests = [bench.add(name, prompt, max_tokens=30) for name, prompt in PROMPTS.items()]
    assert first_positions(bench) == (32, 96)


def test_without_prefix_caching_no_other_request_gets_the_kept_blocks():
    bench = interrupted(prefix_caching=False)
    first_positions(bench)
    bench.add("twin", PROMPTS["a"])
    assert bench.step() == {"twin": (0, 100)}
