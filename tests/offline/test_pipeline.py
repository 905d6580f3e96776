import asyncio
import random
import threading
from types import SimpleNamespace

import pytest

from llmkit.errors import EngineError, UnavailableError
from llmkit.offline import pipeline, row_runner
from llmkit.offline.pipeline import FinishedRow, Pipeline
from llmkit.offline.row_counter import RowCounter
from llmkit.offline.source import InputRow
from llmkit.protocol.common.models import ServedModels
from llmkit.util.records import Record


def run(work, count, saved, width=8):
    def save(data, rows, failed):
        assert rows == len(data.split())
        saved.extend(map(int, data.split()))

    async def each(row):
        await work(row.number)
        return FinishedRow(b"%d\n" % row.number, False)

    asyncio.run(Pipeline(each, save, width).run(InputRow(n, None) for n in range(count)))


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def test_rows_are_saved_in_order_and_the_width_is_kept(monkeypatch):
    monkeypatch.setattr(pipeline, "_MAX_UNSAVED_BYTES", 3000)
    chance, open_now, widths, saved = random.Random(0), set(), [], []

    async def work(number):
        open_now.add(number)
        widths.append(len(open_now))
        await turns(chance.randrange(20))
        open_now.remove(number)

    run(work, 500, saved)
    assert (saved, max(widths)) == (list(range(500)), 8)


def test_one_thread_saves_though_rows_use_the_loops_pool(monkeypatch):
    """Or each thread of the pool would come to keep the memory of a save."""
    monkeypatch.setattr(pipeline, "_MAX_UNSAVED_BYTES", 1000)
    savers = []

    async def work(row):
        return await asyncio.to_thread(FinishedRow, b"row", False)

    def save(*_):
        savers.append(threading.get_ident())

    asyncio.run(Pipeline(work, save, 8).run(InputRow(n, None) for n in range(500)))
    assert (len(savers) > 20, len(set(savers))) == (True, 1)


def test_a_slow_row_holds_up_no_others_until_memory_is_spent(monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_HELD_BYTES", 100 * 203)
    started, overtook, saved = [], [], []

    async def work(number):
        started.append(number)
        if number == 0:
            await turns(2000)
            overtook.append(len(started))

    run(work, 1000, saved)
    assert 100 <= overtook[0] <= 110
    assert saved == list(range(1000))


def test_the_rows_behind_a_slow_one_are_saved_in_small_parts(monkeypatch):
    monkeypatch.setattr(pipeline, "_MAX_UNSAVED_BYTES", 10 * 203)
    counts = []

    async def work(row):
        await turns(0 if row.number else 2000)
        return FinishedRow(b"row", False)

    saving = Pipeline(work, lambda data, rows, failed: counts.append(rows), 8)
    asyncio.run(saving.run(InputRow(n, None) for n in range(500)))
    assert (sum(counts), max(counts)) == (500, 10)


def test_a_failure_saves_the_rows_before_it_and_none_after():
    async def work(number):
        if number == 20:
            await turns(50)
            raise UnavailableError("gone")

    with pytest.raises(UnavailableError):
        run(work, 100, saved := [])
    assert saved == list(range(20))


def test_a_failed_save_ends_the_work(monkeypatch):
    monkeypatch.setattr(pipeline, "SAVE_SECONDS", 0.01)

    def extend(rows):
        raise OSError("full")

    with pytest.raises(OSError, match="full"):
        run(lambda number: asyncio.sleep(number * 1000), 5, SimpleNamespace(extend=extend))


def answer(monkeypatch, *events):
    """Each event is what one submitted request comes to."""
    script = iter(events)

    async def complete(service, request, context):
        event = next(script)
        return SimpleNamespace(whole_body=lambda: whole_body(event))

    async def whole_body(event):
        if isinstance(event, Exception):
            raise event
        return event

    monkeypatch.setattr(row_runner, "start_completion", complete)
    service = SimpleNamespace(engine=SimpleNamespace(state="ready"))
    maker = SimpleNamespace(make=lambda *_: SimpleNamespace(request_id=None, model=None))
    runner = row_runner.RowRunner(service, maker, ServedModels(["m"], None))
    return asyncio.run(runner.answer(InputRow(1, Record(None, 7, {})), "id"))


def test_a_temporary_error_is_never_an_outcome(monkeypatch):
    later, faulty = UnavailableError("later"), EngineError("faulty")
    assert answer(monkeypatch, later, later, b"{}") == (b"{}", None)
    assert answer(monkeypatch, later, faulty) == (None, faulty)
    with pytest.raises(UnavailableError, match="Line 7 was tried 3 times"):
        answer(monkeypatch, later, later, later)


def test_the_time_left_counts_only_the_rows_of_this_run():
    now = [0.0]
    meter = RowCounter(2000, 1000, 1, lambda: now[0])
    assert meter.describe() == "1,000 of 2,000 rows, 1 failed"
    for index in range(100):
        meter.count(index == 0)
    now[0] = 10.0
    assert meter.describe() == "1,100 of 2,000 rows, 2 failed, 10.0 rows/s, 0:01:30 left"
