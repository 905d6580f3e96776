"""Whatever happens, each request gets the tokens that it would get alone, and no block is held."""

import os
import random

import pytest
from msgspec.structs import replace

from llmkit.engine.crops import Crop
from llmkit.engine.kv.block_pool import BlockPool, chain_hash
from llmkit.engine.kv.manager import KVCacheManager
from llmkit.engine.kv.tiers.transfers import Transfers
from llmkit.engine.masks import compute_masks
from llmkit.engine.recovery.blocklist import Blocklist
from llmkit.engine.scheduler import placement
from tests.support import simulation
from tests.support.fake_tiers import FakeStore
from tests.support.fake_worker import run_alone, with_pixels
from tests.support.simulation import CRASH, CRASHED, HANG, HUNG, LEFT, NAN, RIGHT, STARVED

SEEDS = int(os.environ.get("LLMKIT_SEEDS", 500))
PLANTED = [
    [],
    [],
    [],
    [CRASH],
    [HANG],
    [NAN],
    [LEFT, RIGHT],
    [CRASH, CRASH, NAN],
    [HANG, LEFT, RIGHT],
]


def simulate(seed, *, with_adapters=None, with_images=None):
    draw = random.Random(seed)
    limits = simulation.draw_limits(draw)
    requests = simulation.draw_requests(draw, limits, draw.choice(PLANTED))
    if seed % 4 == 3 if with_adapters is None else with_adapters:
        limits = simulation.draw_adapters(random.Random(f"adapters {seed}"), limits, requests)
    if seed % 7 == 3 if with_images is None else with_images:
        limits = simulation.draw_images(random.Random(f"images {seed}"), limits, requests)
    most_rows, size_fault = draw.choice([1000, 1000, 1000, 12]), draw.choice([CRASHED, STARVED])
    flakes = {draw.randrange(60) for _ in range(draw.choice([0, 0, 1]))}

    def fails(inputs):
        tokens = [token for span in inputs for token in span]
        if len(world.steps) in flakes:
            flakes.clear()
            return CRASHED
        if CRASH in tokens or (LEFT in tokens and RIGHT in tokens):
            return CRASHED
        return HUNG if HANG in tokens else size_fault if len(tokens) > most_rows else None

    no_timeouts = dict.fromkeys(["blame_timeout", "recovery_queue_timeout"], 1e9)
    features = {"speculative": not limits.snapshots and draw.random() < 0.4}
    drafting = random.Random(f"drafts {seed}")  # apart, so that old seeds give the same requests
    features["speculative"] |= bool(limits.snapshots) and drafting.random() < 0.3
    if features["speculative"]:
        limits = replace(limits, max_drafts=4)
        for request in requests:
            request.params = replace(request.params, temperature=drafting.choice([0.0, 1.0]))
    features["store"] = draw.choice([None, FakeStore()]) if limits.prefix_caching else None
    memory = random.Random(f"memory {seed}")  # apart, so that old seeds give the same requests
    features["keep_memory"] = memory.random() < 0.8
    features["wild_writes"] = memory.choice([[0], [0, 1, 3], [2, 1000]])
    features["cache_loss"] = memory.choice([0, 0, 0.3])
    settings = {
        "depth": seed % 3 + 1,
        "step_timeout": 1,
        "max_restarts": 40,
        "blocklist": Blocklist(ttl=2 if seed % 5 == 0 else 1e9),
        **no_timeouts,
        **features,
    }
    worlds = [
        simulation.Simulation(limits, seed=seed + index, fails=fails, **settings)
        for index in range(draw.choice([1, 1, 1, 2, 3]))
    ]
    rates = {
        "arrival": draw.choice([1, 0.5, 0.05]),
        "kill": draw.choice([0, 0, 0.01]),
        "abort": draw.choice([0, 0, 0.02]),
    }
    world = worlds[0]
    if len(worlds) == 1:
        world.run(requests, pause=0.01, reset=draw.choice([0, 0, 0.01]), **rates)
    else:
        simulation.Fleet(worlds).run(requests, **rates)
    for each in worlds:
        check(each, requests)
    return world


def check(world, requests):
    assert not world.gave_up
    assert not world.incidents["diverged"]
    for request in requests:
        check_request(world, request)
    assert world.supervisor.state == "ready"
    assert not world.scheduler.requests
    assert not world.supervisor._records
    assert world.scheduler.pool.held == 0
    snapshots = world.scheduler.kv_cache.snapshots
    assert not (snapshots and snapshots.pool.held)


def check_request(world, request):
    prompt = with_pixels(request.tokens[: request.prompt_len], request.crops)
    outputs = world.outputs[request.id]
    assert world.has_ended(request.id)
    if {CRASH, HANG, NAN} & set(prompt):
        assert all(output.error.incident_id for output in outputs)
        return
    constraint = request.constraint and request.constraint.fresh()
    tokens, prompt_logprobs = run_alone(prompt, request.params, constraint, request.adapter)
    errors = [str(output.error) for output in outputs if output.error]
    if constraint and constraint.dead_end in range(len(tokens)):
        tokens = tokens[: constraint.dead_end]
        assert errors == ([] if request.id in world.aborted else ["a dead end"])
    else:
        assert not errors
    got = [output.token_id for output in outputs if output.token_id is not None]
    assert got == (tokens[: len(got)] if request.id in world.aborted else tokens)
    if outputs and prompt_logprobs is not None:
        assert [entry.logprob for entry in outputs[0].prompt_logprobs] == prompt_logprobs


@pytest.mark.parametrize("first", range(0, SEEDS, 100))
def test_seeds(first):
    for seed in range(first, min(first + 100, SEEDS)):
        try:
            simulate(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


def test_requests_that_take_turns_to_fail_are_isolated():
    """In this seed, no request is in two failed steps in a row."""
    assert simulate(43330).failures > 2


@pytest.mark.parametrize("seed", [2083, 3618])
def test_a_fluke_in_a_small_step_does_not_hide_a_fault_of_large_steps(seed):
    assert simulate(seed, with_images=True).failures > 2


def test_failures_alone_on_two_replicas_do_not_add_up():
    """A step is too large for one replica, and then another has a fault that does not recur."""
    assert not any("fails alone" in each for each in simulate(9952).conclusions.values())


@pytest.mark.parametrize("seed", [10640, 13150, 20885, 29108])
def test_a_suspect_that_restarts_behind_its_failed_span_is_isolated(seed):
    """A damaged block preempts it, so a later in-flight step has its first tokens."""
    assert any("fails alone" in each for each in simulate(seed).conclusions.values())


def test_the_seeds_reach_the_hard_cases():
    worlds = [simulate(seed) for seed in range(200)]
    assert sum(world.scheduler.counters.preemptions for world in worlds) > 10
    assert sum(bool(world.scheduler.stats().prefix_hit_rate) for world in worlds) > 10
    assert sum(len(world.aborted) for world in worlds) > 10
    assert sum(len(step.masks) > 1 for world in worlds for step in world.steps) > 10
    counters = [world.scheduler.counters for world in worlds]
    assert (
        10
        < sum(sum(c.accepted_by_position) for c in counters)
        < sum(c.draft_tokens for c in counters)
    )
    speculating = [(w, step) for w in worlds for step in w.steps if step.draft_counts.any()]
    assert sum(bool(world.limits.snapshots) for world, _ in speculating) > 10
    assert sum(((s.draft_counts > 0) & (s.mask_starts >= 0)).any() for _, s in speculating) > 10
    more = [
        *worlds,
        *map(simulate, range(200, 400)),
    ]  # few seeds have a window, or states and tiers
    for part in ("block", "state"):
        assert sum(world.store.imported[part] for world in more if world.store is not None) > 3
    windowed = [world for world in more if any(world.limits.windows)]
    assert sum(world.scheduler.counters.preemptions for world in windowed) > 10
    assert sum(world.scheduler.counters.prefix_cache_hits for world in windowed) > 100
    assert sum(world.scheduler.counters.tier_hits for world in windowed) > 10
    assert sum(len(step.restores) > 0 for world in worlds for step in world.steps) > 10
    resumed = [(s, w.limits.block_size) for w in more for s in w.steps if len(s.tokens)]
    assert sum((step.starts % size * step.token_counts).any() for step, size in resumed) > 10
    for kind in (windowed, [world for world in more if world.limits.backups]):
        assert sum(world.scheduler.counters.damaged_entries for world in kind) > 10
    assert all(any(w.incidents[kind] for w in worlds) for kind in ("crash", "hang", "non-finite"))


def test_control_a_mask_that_is_early_is_caught(monkeypatch):
    send, early = simulation.Simulation.send, {}

    def send_and_compute(world, step):
        early[world, step.id] = list(compute_masks(world.scheduler.inflight_steps[-1].spans))
        send(world, step)

    def send_early_masks(world, inflight):
        world.masking = inflight.step.id, iter(early[world, inflight.step.id]), []

    monkeypatch.setattr(simulation.Simulation, "send", send_and_compute)
    monkeypatch.setattr(simulation.Simulation, "send_masks", send_early_masks)
    with pytest.raises(AssertionError):
        for seed in range(100):
            simulate(seed)


def test_control_an_export_without_a_pin_is_caught(monkeypatch):
    def begin_and_unpin(transfers, most, begin=Transfers.begin_export):
        if copy := begin(transfers, most):
            transfers._unpin(copy)
        return copy

    monkeypatch.setattr(Transfers, "begin_export", begin_and_unpin)
    monkeypatch.setattr(Transfers, "end_export", lambda _, copy: [True] * len(copy.places))
    with pytest.raises(AssertionError):
        for seed in range(500):
            simulate(seed)


def test_control_a_misplaced_block_inside_a_window_is_caught(monkeypatch):
    def commit_and_shuffle(manager, placement, end, commit=KVCacheManager.commit):
        commit(manager, placement, end)
        for table in placement.tables:
            if table.first and len(table.blocks) > 1:
                table.blocks.reverse()

    monkeypatch.setattr(KVCacheManager, "commit", commit_and_shuffle)
    with pytest.raises(AssertionError, match="a wrong cache entry"):
        for seed in range(100):
            simulate(seed)


def test_control_a_kept_block_that_is_not_verified_is_caught(monkeypatch):
    monkeypatch.setattr(BlockPool, "unverified", lambda pool, blocks: [])
    with pytest.raises(AssertionError):
        for seed in range(100):
            simulate(seed)


def test_control_a_block_of_another_adapter_is_caught(monkeypatch):
    def hash_without_digests(parent, content):
        return parent if content.isdigit() else chain_hash(parent, content)

    monkeypatch.setattr(placement, "chain_hash", hash_without_digests)
    with pytest.raises(AssertionError, match="a wrong cache entry"):
        for seed in range(100):
            simulate(seed, with_adapters=True)


def test_control_a_stale_block_is_caught(monkeypatch):
    def evict_and_stay_findable(pool):
        return pool._free.pop() if pool._free else pool._evictable.popitem(last=False)[0]

    monkeypatch.setattr(BlockPool, "_take", evict_and_stay_findable)
    with pytest.raises(AssertionError):
        for seed in range(100):
            simulate(seed)


def test_control_a_block_hash_without_its_image_is_caught(monkeypatch):
    monkeypatch.setattr(Crop, "of", lambda height, width, pixels: Crop(height, width, pixels, b""))
    with pytest.raises(AssertionError):
        for seed in range(200):
            simulate(seed, with_images=True)
