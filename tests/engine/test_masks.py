"""Constrained streams on real workers: overlap, a worker's death, slow masks and dumps."""

import asyncio
import math
import signal
import threading
import time
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest
from msgspec.structs import replace

from llmkit.config.replay import Overrides
from llmkit.engine.masks import SlowConstraint, mask_words, unpack_masks
from llmkit.engine.recovery.dumps.checks import check_dump
from llmkit.engine.recovery.dumps.format import Dump
from llmkit.engine.recovery.dumps.reader import read_dump
from llmkit.engine.request import Request, TokenParams
from llmkit.errors import DumpError
from llmkit.replay.dumps.scrub import scrub
from llmkit.replay.dumps.session import ReplaySession
from llmkit.replay.dumps.setup import prepare_replay
from llmkit.replay.dumps.step_edit import compose, keep_requests, spans_of
from tests.support.checkpoints import TINY_LLAMA
from tests.support.rig import HANG_AFTER, Rig, Stream
from tests.support.servers import PATIENCE

VOCAB = TINY_LLAMA["vocab_size"]
CRASH = 502


def followers(token):
    return [(token * 7 + step) % 400 for step in (1, 50, 99)]


class Chain:
    """Allows three tokens, which depend on the last."""

    def __init__(self, last, delay=0.0):
        self.last, self.delay = last, delay

    def mask(self):
        if self.delay:
            time.sleep(self.delay)
        bits = sum(1 << token for token in followers(self.last))
        return bits.to_bytes(4 * mask_words(VOCAB), "little")

    def advance(self, token_id):
        self.last = token_id


@pytest.fixture(scope="module")
def rig(tiny_model):
    options = {"step_timeout": HANG_AFTER, "inject_fault": f"raise:token={CRASH}"}
    with Rig(tiny_model, **options) as running:
        yield running


def start(rig, count=4, max_tokens=60, delay=0.0):
    """Submit `count` requests, of which only the first is unconstrained."""
    streams = [Stream(f"{time.monotonic()}-{index}") for index in range(count)]
    for index, stream in enumerate(streams):
        params = TokenParams(
            max_tokens=max_tokens, temperature=index % 2, seed=index, logit_bias={CRASH: -1e4}
        )
        chain = Chain(index, delay) if index else None
        request = Request(stream.id, [9, index], params, constraint=chain)
        rig.engine.submit([request], stream.outputs.append)
    return streams


def tokens_of(stream):
    return [output.token_id for output in stream.outputs]


def test_constrained_streams_survive_a_death_with_the_same_tokens(rig):
    expected = rig.finish(streams := start(rig))
    for index, stream in enumerate(streams[1:], 1):
        tokens = tokens_of(stream)
        assert all(b in followers(a) for a, b in zip([index, *tokens], tokens, strict=False))
    assert rig.finish(start(rig, count=1)) == expected[:1]

    streams = start(rig)
    rig.engine.observe(observer := Mock())
    rig.until(lambda: len(streams[1].outputs) > 5)
    rig.signal(0, signal.SIGKILL)
    assert rig.finish(streams) == expected
    stats = rig.engine.stats()
    assert len(rig.new_incidents()) == observer.on_recovery.call_count == stats.restarts == 1
    assert (stats.incidents["crash"], stats.step_age, stats.cache_usage) == (1, 0, 0)


def test_waiting_for_masks_is_no_hang(rig):
    streams = start(rig, count=31, max_tokens=1, delay=HANG_AFTER / 20)
    rig.finish(streams)
    assert not rig.new_incidents() and not any(stream.error for stream in streams)


class Costly(Chain):
    """Its first `count` masks take much CPU time. One on a thread waits until `gate` is open."""

    def __init__(self, count):
        super().__init__(1)
        self.count, self.gate = count, threading.Event()

    def mask(self):
        self.count -= 1
        until = time.thread_time() + (0.011 if self.count >= 0 else 0)
        while time.thread_time() < until:
            pass
        if self.count < 5 and threading.current_thread() is not threading.main_thread():
            assert self.gate.wait(PATIENCE)
        return super().mask()


def test_slow_masks_delay_only_their_request_and_change_no_token(rig):
    expected = rig.finish(start(rig))
    params = TokenParams(max_tokens=60, temperature=1, seed=1, logit_bias={CRASH: -1e4})
    slow, costly = Stream("slow"), Costly(10)
    rig.engine.submit(
        [request := Request("slow", [9, 1], params, constraint=costly)], slow.outputs.append
    )
    try:
        rig.until(lambda: costly.count < 5)
        assert rig.finish(start(rig)) == expected
        assert len(slow.outputs) == 5
    finally:
        costly.gate.set()
    assert rig.finish([slow]) == expected[1:2]
    assert request.constraint is costly, "Its masks are quick again."


def test_the_queued_mask_of_an_ended_request_is_not_computed():
    first, ended, last = chains = [Costly(0) for _ in range(3)]
    done = threading.Semaphore(0)
    wrapped = [SlowConstraint(chain, 1.0, done.release) for chain in chains]
    for index in range(3):
        wrapped[index].advance(1)
    del wrapped[1]
    for chain in chains:
        chain.gate.set()
    assert all(done.acquire(timeout=PATIENCE) for _ in chains)
    assert (first.count, ended.count, last.count) == (-1, 0, -1)


@pytest.fixture(scope="module")
def crash(rig):
    """The dump of a constrained step, and the streams that went on after it."""
    streams = start(rig)
    rig.until(lambda: len(streams[1].outputs) > 5)
    rig.engine.submit([Request("faulty", [CRASH], TokenParams(max_tokens=1))], lambda _: None)
    with patch(
        "llmkit.engine.mask_sender._MASK_SLICE", math.inf
    ):  # so that no failure overtakes them
        rig.until(rig.has_new_incident)
    rig.engine.abort("faulty")
    rig.finish(streams)
    incident = rig.new_incidents()[0]
    rig.until(lambda: incident.dump)
    return read_dump(Path(incident.dump)), streams


@pytest.mark.full
def test_a_dump_replays_to_the_tokens_that_the_streams_got(crash):
    dump, streams = crash

    async def replay():
        stage = prepare_replay(dump, Overrides(inject_fault="none"))
        async with ReplaySession(stage, lambda *_: None) as session:
            return await session.run(dump)

    outcome, lanes = asyncio.run(replay()), spans_of(dump, 0)
    assert outcome.compared and not outcome.mismatches and not outcome.cause
    assert [bool(lane.mask) for lane in lanes[:4]] == [False, True, True, True]
    expected = [tokens_of(s)[lane.end - 2] for s, lane in zip(streams, lanes, strict=False)]
    assert outcome.results[0].tokens[:4].tolist() == expected


def test_a_smaller_dump_keeps_its_own_masks_and_a_scrubbed_one_none(crash):
    dump, _ = crash
    lane = spans_of(dump, 0)[2]
    for smaller in (keep_requests(dump, [2]), compose(dump.manifest, [lane], 0)):
        check_dump(smaller)
        assert smaller.arrays.steps[0].masks.tobytes() == lane.mask
    check_dump(scrubbed := scrub(dump))
    assert all((step.masks == -1).all() for step in scrubbed.arrays.steps)
    assert unpack_masks(scrubbed.arrays.steps[0], VOCAB)[2]


def test_damaged_masks_reach_no_kernel(crash):
    dump, _ = crash
    first, *rest = dump.arrays.steps
    short, empty = first.masks[:-1], np.zeros_like(first.masks)
    for damage in ({"masks": short}, {"masks": empty}, {"awaits_masks": True}):
        arrays = replace(dump.arrays, steps=[replace(first, **damage), *rest])
        with pytest.raises(DumpError, match="masks"):
            check_dump(Dump(dump.manifest, arrays))
