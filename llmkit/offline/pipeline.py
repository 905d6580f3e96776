"""Runs many rows concurrently, and saves them in the input's order, in bounded memory."""

import asyncio
import functools
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from llmkit.frontend.thread_pools import SizedThreadPool
from llmkit.offline.source import InputRow

SAVE_SECONDS = 0.5
MAX_HELD_BYTES = 128 * 2**20  # of rows that are done, and wait behind a slower one
_MAX_HELD_ROWS = 2**15  # of those rows; the byte limit alone allows too many tiny ones
_MAX_UNSAVED_BYTES = 2 * 2**20  # of rows that wait only for the disk
_OVERHEAD_BYTES = 200  # what Python adds to a row
_SAVES = SizedThreadPool("saves", 1)


class FinishedRow(NamedTuple):
    """A finished row, encoded for the output file."""

    data: bytes
    failed: bool


class Pipeline:
    """Runs `work` on up to `width` rows at once, and passes the results to `save` in order.

    `save` runs in a thread. It gets the bytes of the next rows, their count, and how many failed.
    """

    def __init__(
        self,
        work: Callable[[InputRow], Awaitable[FinishedRow]],
        save: Callable[[bytes, int, int], None],
        width: int,
    ) -> None:
        self._work, self._save, self._width = work, save, width
        self._open = 0
        self._held: dict[int, FinishedRow] = {}  # by the order in which they were started
        self._next = 0
        self._unsaved: deque[FinishedRow] = deque()
        self._held_bytes = self._unsaved_bytes = 0
        self._room, self._save_now = asyncio.Event(), asyncio.Event()
        self._ending = False

    async def run(self, rows: Iterator[InputRow]) -> None:
        """Runs all rows. Even on an error, the rows before the first unfinished one are saved."""
        feeding = asyncio.create_task(self._feed(rows))
        saving = asyncio.create_task(self._keep_saving())
        try:
            await asyncio.wait([feeding, saving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            feeding.cancel()
            await asyncio.wait([feeding])
            self._ending = True
            self._save_now.set()
            await saving
        feeding.result()

    async def _feed(self, rows: Iterator[InputRow]) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for index, row in enumerate(rows):
                    while not self._has_room():
                        self._room.clear()
                        await self._room.wait()
                    self._open += 1
                    tasks.create_task(self._run_row(index, row))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def _has_room(self) -> bool:
        return (
            self._open < self._width
            and len(self._held) < _MAX_HELD_ROWS
            and self._held_bytes < MAX_HELD_BYTES
            and self._unsaved_bytes < _MAX_UNSAVED_BYTES
        )

    async def _run_row(self, index: int, row: InputRow) -> None:
        done = self._held[index] = await self._work(row)
        self._open -= 1
        self._held_bytes += len(done.data) + _OVERHEAD_BYTES
        while ready := self._held.pop(self._next, None):
            self._next += 1
            self._unsaved.append(ready)
            self._held_bytes -= len(ready.data) + _OVERHEAD_BYTES
            self._unsaved_bytes += len(ready.data) + _OVERHEAD_BYTES
        if self._unsaved_bytes >= _MAX_UNSAVED_BYTES:
            self._save_now.set()
        self._room.set()

    async def _keep_saving(self) -> None:
        """Saves rows periodically. Never cancel it, because its thread would keep writing."""
        while not self._ending or self._unsaved:
            if not self._ending:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._save_now.wait(), SAVE_SECONDS)
            rows = self._take_unsaved()
            if self._unsaved_bytes < _MAX_UNSAVED_BYTES:
                self._save_now.clear()
            self._room.set()
            if rows:
                data, failed = b"".join(row.data for row in rows), sum(row.failed for row in rows)
                await _SAVES.run(functools.partial(self._save, data, len(rows), failed))

    def _take_unsaved(self) -> list[FinishedRow]:
        """Takes a limited amount of rows, because a save makes several copies of them."""
        rows, size = [], 0
        while self._unsaved and size < _MAX_UNSAVED_BYTES:
            rows.append(row := self._unsaved.popleft())
            size += len(row.data) + _OVERHEAD_BYTES
        self._unsaved_bytes -= size
        return rows
