"""The host's end of the sockets that copy cache entries to and from the workers.

An entry is the concatenation of every rank's bytes, in rank order.
"""

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Callable, Iterator, Sequence

from llmkit.engine.executors.group import WorkerGroup
from llmkit.engine.kv.groups import Part
from llmkit.engine.kv.tiers.thread_pool import IOThreadPool
from llmkit.engine.kv.tiers.transfers import Copy
from llmkit.engine.messages import CopyRequest, Ready
from llmkit.engine.wire import frame, receive_into


class _BrokenSocket(Exception):
    """The copy socket of one rank has failed."""

    def __init__(self, rank: int) -> None:
        self.rank = rank


class KVCopyClient:
    """Reads and writes the workers' caches on its own thread, so the event loop is not blocked."""

    def __init__(self, group: WorkerGroup, ranks: Sequence[Ready]) -> None:
        self._group = group
        self._thread = IOThreadPool("cache copies", 1)
        # The sockets are duplicated, because the thread may still be using one when the group
        # closes the originals.
        self._sockets = [worker.copy_connection.dup() for worker in group.workers]
        for each in self._sockets:
            each.setblocking(True)
        self._bounds: dict[Part, list[int]] = {
            "block": [0, *itertools.accumulate(rank.block_bytes for rank in ranks)],
            "state": [0, *itertools.accumulate(rank.state_bytes for rank in ranks)],
        }

    def entry_bytes(self, part: Part) -> int:
        """The size of one entry of this kind, summed over all ranks."""
        return self._bounds[part][-1]

    async def read(self, copy: Copy) -> list[bytearray]:
        """Copy the entries at `copy.places` out of the workers."""
        entries: list[bytearray] = []
        await self._run(lambda: entries.extend(self._read(copy)))
        return entries

    async def write(self, copy: Copy, entries: Sequence[memoryview]) -> None:
        """Copy `entries` into the workers at `copy.places`, and wait until they are in place."""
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
        """Run `work` on the copy thread.

        If a worker's socket breaks, this reports it to the group and then waits to be cancelled.
        """
        with self._group.watching_for_hangs():
            error = await self._thread.submit(work, None)
        if isinstance(error, _BrokenSocket):
            self._group.fail_rank(error.rank)
            await asyncio.Future()
        elif error:
            raise error

    def _read(self, copy: Copy) -> list[bytearray]:
        command = frame(CopyRequest(part=copy.part, places=copy.places, to_worker=False))
        for rank, connection, _ in self._rank_slices(copy.part):
            with _attribute_errors_to(rank):
                connection.sendall(command)
        entries = [bytearray(self.entry_bytes(copy.part)) for _ in copy.places]
        for rank, connection, own in self._rank_slices(copy.part):
            with _attribute_errors_to(rank):
                for entry in entries:
                    receive_into(connection, memoryview(entry)[own])
        return entries

    def _write(self, copy: Copy, entries: Sequence[memoryview]) -> None:
        command = frame(CopyRequest(part=copy.part, places=copy.places, to_worker=True))
        for rank, connection, own in self._rank_slices(copy.part):
            with _attribute_errors_to(rank):
                connection.sendall(command)
                for entry in entries:
                    connection.sendall(entry[own])
        for rank, connection, _ in self._rank_slices(copy.part):
            with _attribute_errors_to(rank):
                receive_into(connection, memoryview(bytearray(1)))  # the rank's acknowledgement

    def _rank_slices(self, part: Part) -> Iterator[tuple[int, socket.socket, slice]]:
        """Yield each rank that holds some of an entry, with its socket and its slice."""
        for rank, (start, end) in enumerate(itertools.pairwise(self._bounds[part])):
            if end > start:  # a stage may have no layer of this kind
                yield rank, self._sockets[rank], slice(start, end)


@contextlib.contextmanager
def _attribute_errors_to(rank: int) -> Iterator[None]:
    """Turn a socket error into an exception that names the rank."""
    try:
        yield
    except OSError:
        raise _BrokenSocket(rank) from None
