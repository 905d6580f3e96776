"""The Ray actor of a rank. Its two calls take and return only plain data."""

import asyncio
import socket

import ray

from llmkit.engine.executors.ray.agent import Agent
from llmkit.engine.executors.ray.auth import AuthListener
from llmkit.engine.executors.ray.compatibility import differences
from llmkit.engine.executors.ray.messages import Greeting, Node
from llmkit.engine.wire import encode


class RankActor:
    def greet(self, build: dict[str, str]) -> bytes | str:
        """A `Greeting`, or why there is none. Other builds call it, so it keeps its signature."""
        if found := differences(build):
            return ", ".join(found)
        node = Node(
            id=ray.get_runtime_context().get_node_id(), address=ray.util.get_node_ip_address()
        )
        gpu = next(map(str, ray.get_gpu_ids()), None)
        self._door = AuthListener(node.address)
        ticket = self._door.ticket
        return encode(Greeting(node=node, hostname=socket.gethostname(), gpu=gpu, ticket=ticket))

    def serve(self, patience: float) -> None:
        async def run() -> None:
            await Agent(self._door.ticket.address).serve(await self._door.admit(), patience)

        asyncio.run(run())
