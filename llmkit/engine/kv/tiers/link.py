"""The host's end of the workers' copy sockets. An entry is every rank's bytes, end to end."""

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Callable, Iterator, Sequence

from llmkit.engine.executors.group import WorkerGroup
from llmkit.engine.kv.tiers.thread_pool import IOThreadPool
from llmkit.engine.kv.tiers.transfers import Copy, Part
from llmkit.engine.messages import Copying, Ready
from llmkit.engine.wire import frame, receive_into


class _Broken(Exception):
    def __init__(self, rank: int) -> None:
        self.rank = rank


class CopyLink:
    """The bytes move on a thread of its own, so they cost the engine's loop nothing."""

    def __init__(self, group: WorkerGroup, ranks: Sequence[Ready]) -> None:
        self._group = group
        self._thread = IOThreadPool("cache copies", 1)
        # Duplicates, since the thread may be using one when the group closes its own.
        self._sockets = [worker.copy_connection.dup() for worker in group.workers]
        for each in self._sockets:
            each.setblocking(True)
        self._bounds: dict[Part, list[int]] = {
            "block": [0, *itertools.accumulate(rank.block_bytes for rank in ranks)],
            "state": [0, *itertools.accumulate(rank.state_bytes for rank in ranks)],
        }

    def entry_bytes(self, part: Part) -> int:
        return self._bounds[part][-1]

    async def read(self, copy: Copy) -> list[bytearray]:
        entries: list[bytearray] = []
        await self._run(lambda: entries.extend(self._read(copy)))
        return entries

    async def write(self, copy: Copy, entries: Sequence[memoryview]) -> None:
        await self._run(lambda: self._write(copy, entries))

    def close(self) -> None:
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._thread.close(self._close_sockets)

    def _close_sockets(self) -> None:
        for each in self._sockets:
            each.close()

    async def _run(self, work: Callable[[], None]) -> None:
        """If a worker fails, this waits to be cancelled."""
        with self._group.owing():
            error = await self._thread.submit(work, None)
        if isinstance(error, _Broken):
            self._group.note_broken(error.rank)
            await asyncio.Future()
        elif error:
            raise error

    def _read(self, copy: Copy) -> list[bytearray]:
        command = frame(Copying(part=copy.part, places=copy.places, inward=False))
        for rank, connection, _ in self._shares(copy.part):
            with _blaming(rank):
                connection.sendall(command)
        entries = [bytearray(self.entry_bytes(copy.part)) for _ in copy.places]
        for rank, connection, own in self._shares(copy.part):
            with _blaming(rank):
                for entry in entries:
                    receive_into(connection, memoryview(entry)[own])
        return entries

    def _write(self, copy: Copy, entries: Sequence[memoryview]) -> None:
        command = frame(Copying(part=copy.part, places=copy.places, inward=True))
        for rank, connection, own in self._shares(copy.part):
            with _blaming(rank):
                connection.sendall(command)
                for entry in entries:
                    connection.sendall(entry[own])
        for rank, connection, _ in self._shares(copy.part):
            with _blaming(rank):
                receive_into(connection, memoryview(bytearray(1)))  # it is in place

    def _shares(self, part: Part) -> Iterator[tuple[int, socket.socket, slice]]:
        for rank, (start, end) in enumerate(itertools.pairwise(self._bounds[part])):
            if end > start:  # a stage may have no layer of this kind
                yield rank, self._sockets[rank], slice(start, end)


@contextlib.contextmanager
def _blaming(rank: int) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise _Broken(rank) from None
