"""The tiers as one store: reads, eviction order, and behaviour under faults."""

import asyncio
import errno
import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from llmkit.engine.kv.tiers import backoff, memory
from llmkit.engine.kv.tiers.disk import DiskStore
from tests.support.rig import until
from tests.support.tiers import NAMESPACE, SIZE, A, B, C, entries_of, file_of, fill, keys_of, opened


@pytest.fixture
def hold(monkeypatch):
    """A function that makes `DiskStore` methods block until the event that it returns is set."""
    gate = threading.Event()
    gate.calls = []  # the names of the methods that have reached it

    def held(method):
        def call(*args):
            gate.calls.append(method.__name__)
            gate.wait()
            return method(*args)

        return call

    def hold_methods(*names):
        for name in names:
            monkeypatch.setattr(DiskStore, name, held(getattr(DiskStore, name)))
        return gate

    yield hold_methods
    gate.set()


async def test_memory_gives_the_leading_run_without_a_copy():
    async with opened(memory_bytes=2**20) as tiers:
        buffer = bytearray(SIZE)
        tiers.put([*entries_of([A[0], A[1], A[3]]), (B[0], buffer)])
        assert await tiers.run_length(A) == 2
        assert await tiers.present(A) == [True, True, False, True]
        assert await tiers.get(A, SIZE + 1) == await tiers.get([], SIZE) == []
        (view,) = await tiers.get(B, SIZE)
        assert view.obj is buffer and view.readonly
        stats = tiers.stats()["memory"]
        assert (stats.bytes_held, stats.hits, stats.stores) == (4 * SIZE, 3, 4)


async def test_memory_evicts_the_tail_of_the_least_used_prefix():
    async with opened(memory_bytes=10 * SIZE) as tiers:
        await tiers.store(A)
        await tiers.store(B)
        await tiers.get(A, SIZE)
        await tiers.store(C)
        await tiers.store(keys_of("huge", 1), 11 * SIZE)
        assert [await tiers.run_length(keys) for keys in (A, B, C)] == [4, 2, 4]
        assert tiers.stats()["memory"].dropped == 1


async def test_the_memory_tier_shrinks_when_the_machine_is_short_of_memory(monkeypatch, warnings):
    monkeypatch.setattr(memory, "_MEMORY_CHECK_BYTES", SIZE)
    async with opened(memory_bytes=100 * SIZE) as tiers:
        await tiers.store(A)
        monkeypatch.setattr(memory, "host_memory", lambda: (9 * SIZE, 100 * SIZE))
        await tiers.store(B)
        assert tiers.stats()["memory"].bytes_held == 3 * SIZE
        await tiers.store(C)
        assert len(warnings()) == 1


async def test_a_run_may_alternate_between_tiers_and_is_promoted(tmp_path):
    await fill(A[::2], folder=tmp_path)
    async with opened(folder=tmp_path, memory_bytes=2**20, role="kv_consumer") as tiers:
        await tiers.store(A[1::2])
        assert await tiers.run_length(A) == await tiers.run_length(A) == 4
        assert {name: s.hits for name, s in tiers.stats().items()} == {"memory": 6, "disk": 2}
    assert [file_of(tmp_path, key).exists() for key in A] == [True, False, True, False]


async def test_what_a_shared_tier_lost_is_written_again_from_memory(tmp_path):
    async with opened(folder=tmp_path, memory_bytes=2**20) as tiers:
        await tiers.store(A)
        file_of(tmp_path, A[1]).unlink()
        tiers.touch(A + B)
        await tiers.flush()
        assert file_of(tmp_path, A[1]).exists() and tiers.stats()["disk"].stores == 5


@pytest.mark.parametrize("memory_bytes", [0, 3 * SIZE])
@pytest.mark.parametrize("seed", range(4))
async def test_any_history_agrees_with_a_dictionary(tmp_path, seed, memory_bytes, warnings):
    rng, model = random.Random(seed), {}
    keys = A + keys_of("other", 3, b"model-02")
    async with opened(folder=tmp_path, memory_bytes=memory_bytes) as tiers:
        for _ in range(150):
            some = rng.sample(keys, rng.randint(0, 4))
            match rng.choice(["put"] * 4 + ["get"] * 3 + ["delete", "has", "touch", "clear"]):
                case "put":
                    entries = [(key, rng.randbytes(SIZE)) for key in some]
                    tiers.put(entries)
                    model.update(entries)
                case "get":
                    expected = [*map(model.get, some), None]
                    assert await tiers.get(some, SIZE) == expected[: expected.index(None)]
                case "delete":
                    tiers.delete(some)
                    model = {key: model[key] for key in model if key not in some}
                case "has":
                    assert await tiers.present(some) == [key in model for key in some]
                case "touch":
                    tiers.touch(some)
                case "clear":
                    await tiers.clear(NAMESPACE)
                    model = {key: model[key] for key in model if key not in A}
    assert {key for key in keys if file_of(tmp_path, key).exists()} == set(model)
    assert not warnings()


async def test_a_key_deleted_during_its_read_is_not_promoted(tmp_path, hold):
    await fill(A, folder=tmp_path)
    async with opened(folder=tmp_path, memory_bytes=2**20) as tiers:
        gate = hold("remove")
        reading = asyncio.create_task(tiers.run_length(A))
        await asyncio.sleep(0)
        tiers.delete([A[2]])
        assert await reading == await tiers.run_length(A) == 2
        gate.set()


async def test_the_queue_is_bounded_and_can_be_read(tmp_path, hold, warnings):
    gate = hold("write")
    async with opened(folder=tmp_path, queue_bytes=8 * SIZE) as tiers:
        for keys in (A, B, C):
            tiers.put(entries_of(keys))
        assert [await tiers.run_length(keys) for keys in (A, B, C)] == [4, 2, 0]
        gate.set()
        await tiers.flush()
        await tiers.store(keys_of("larger than the queue", 1), 9 * SIZE)
        stats = tiers.stats()["disk"]
        assert (stats.stores, stats.dropped, len(warnings())) == (7, 6, 1)


async def test_a_stuck_disk_is_skipped_until_it_answers(
    tmp_path, hold, warnings, monkeypatch, clock
):
    await fill(A + B, folder=tmp_path)
    gate = hold("read", "write", "probe", "remove")
    async with opened(folder=tmp_path) as tiers:
        tiers.put(entries_of(C))
        reads = asyncio.gather(*(tiers.run_length(A) for _ in range(9)))
        await clock.skip_until(lambda: not tiers.stats()["disk"].up)
        assert await reads == [0] * 9
        with pytest.raises(StopIteration):  # it does not even yield to the loop
            tiers.get(A, SIZE).send(None)
        tiers.delete(B[:1])
        await tiers.store(C)
        assert tiers.stats()["disk"].dropped == 8 and len(warnings()) == 1

        gate.set()
        await until(lambda: tiers.stats()["disk"].up)
        assert await tiers.run_length(B) == 0
        await until(lambda: not file_of(tmp_path, B[0]).exists())
        monkeypatch.setattr(backoff, "RECOVERY_SECONDS", 0)
        assert await tiers.run_length(A) == 4
        gate.clear()
        gate.calls.clear()
        read = asyncio.create_task(tiers.run_length(A))
        await until(lambda: "read" in gate.calls)
        await clock.skip_until(lambda: not tiers.stats()["disk"].up)
        assert await read == 0
        assert len(warnings()) == 2 and all("is skipped" in line for line in warnings())


async def test_a_burst_of_reads_is_not_a_failure(tmp_path, hold, warnings, clock):
    gate = hold("read")
    async with opened(folder=tmp_path, timeout=3600) as tiers:
        tiers.timeout = 60  # callers give up long before a read that has begun is late
        reads = asyncio.gather(*(tiers.run_length(A) for _ in range(9)))
        await until(lambda: gate.calls)
        await clock.skip_until(reads.done)
        assert await reads == [0] * 9
        gate.set()
        await until(warnings)
        assert tiers.stats()["disk"].up
    (warning,) = warnings()
    assert "read too slowly" in warning


async def test_a_disk_that_can_neither_read_nor_remove_is_skipped(tmp_path, monkeypatch, warnings):
    def fail(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    await fill(A, folder=tmp_path)
    async with opened(folder=tmp_path) as tiers:
        with monkeypatch.context() as patch:
            for name in ("open", "unlink"):
                patch.setattr(Path, name, fail)
            assert await tiers.run_length(A) == 0
            await until(lambda: not tiers.stats()["disk"].up)
    assert "is skipped" in warnings()[-1]


async def test_a_tier_that_fails_after_each_probe_warns_once(tmp_path, monkeypatch, warnings):
    def fail(*_):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(backoff, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(DiskStore, "read", fail)
    async with opened(folder=tmp_path) as tiers:
        for _ in range(3):
            assert await tiers.present(A) == [False] * 4
            assert await tiers.run_length(A) == 0
            await until(lambda: tiers.stats()["disk"].up)
        assert tiers.stats()["disk"].errors == 3
    (warning,) = warnings()
    assert "Input/output error" in warning


async def test_cancelled_reads_and_idleness_leave_nothing_running(tmp_path, warnings, monkeypatch):
    before, loop = set(threading.enumerate()), asyncio.get_running_loop()
    timers, call_at = [], loop.call_at

    def note_timer(when, *args, **options):
        timer = call_at(when, *args, **options)
        if when > loop.time() + 600:  # a timeout of the tier, which cannot expire during the test
            timers.append(timer)
        return timer

    monkeypatch.setattr(loop, "call_at", note_timer)
    async with opened(folder=tmp_path, timeout=3600) as tiers:
        await tiers.store(A)
        reads = [asyncio.create_task(tiers.get(A, SIZE)) for _ in range(20)]
        await asyncio.sleep(0)
        for read in reads:
            read.cancel()
        assert await tiers.run_length(A) == 4
        await until(lambda: timers and all(timer.cancelled() for timer in timers))
        assert len(asyncio.all_tasks()) == 1
    await tiers.store(B)
    assert await tiers.run_length(A) == 0 and not warnings()
    await until(lambda: set(threading.enumerate()) <= before)


def test_a_stuck_disk_does_not_block_exit(tmp_path):
    program = """
import asyncio, pathlib, sys, threading
from llmkit.engine.kv.tiers.disk import DiskStore
from tests.support.tiers import keys_of, opened
DiskStore.write = lambda *_: threading.Event().wait()
async def main():
    async with opened(folder=pathlib.Path(sys.argv[1]), timeout=0.02) as tiers:
        await tiers.store(keys_of("a", 2))
asyncio.run(main())
"""
    ended = subprocess.run([sys.executable, "-c", program, tmp_path], timeout=120)
    assert ended.returncode == 0
