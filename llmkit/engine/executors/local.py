"""The executor that runs ranks on the host's own machine."""

import contextlib
import socket

from llmkit.engine.executors.interface import Worker
from llmkit.engine.executors.process import WorkerProcess, WorkerSpawner
from llmkit.engine.executors.shortage import detecting_shortage
from llmkit.engine.messages import RankPlacement


class LocalExecutor:
    """Runs the ranks of one replica on this machine."""

    def __init__(
        self, spawner: WorkerSpawner, placements: list[RankPlacement], peers: set["LocalExecutor"]
    ) -> None:
        """`peers` has the executors that use `spawner`. The last one to close also closes that."""
        self.spawner, self._placements, self._peers = spawner, placements, peers
        peers.add(self)

    async def launch(self) -> list[Worker]:
        workers: list[Worker] = []
        with detecting_shortage(), contextlib.ExitStack() as on_error:
            for placement in self._placements:
                workers.append(worker := LocalWorker(self.spawner, placement))
                on_error.callback(worker.discard)
                await worker.wait_for_fork()
            on_error.pop_all()
        return workers

    launch_standby = launch

    async def close(self) -> None:
        self._peers.discard(self)
        for placement in self._placements:
            self.spawner.store.release(placement.device)
        if not self._peers:
            await self.spawner.close()


def open_local_executors(ranks: int, replicas: int = 1) -> list[LocalExecutor]:
    """Create an executor for each replica. They share a fork server, and weights where they can."""
    spawner, peers, total = WorkerSpawner({}), set[LocalExecutor](), ranks * replicas
    placements = [RankPlacement(device=index, ranks_on_node=total) for index in range(total)]
    return [
        LocalExecutor(spawner, placements[i : i + ranks], peers) for i in range(0, total, ranks)
    ]


class LocalWorker(WorkerProcess, Worker):
    """A worker process that is connected to the host by two Unix socket pairs."""

    def __init__(self, spawner: WorkerSpawner, placement: RankPlacement) -> None:
        self.host, self.placement = socket.gethostname(), placement
        with contextlib.ExitStack() as on_error:
            self.connection, steps = map(on_error.enter_context, socket.socketpair())
            self.copy_connection, copies = map(on_error.enter_context, socket.socketpair())
            with steps, copies:
                super().__init__(spawner, steps, copies, placement.device)
            on_error.pop_all()
