"""The Ray actor of a rank. Its two calls take and return only plain data."""

import asyncio
import socket

import ray

from llmkit.engine.executors.ray.agent import Agent
from llmkit.engine.executors.ray.auth import AuthListener
from llmkit.engine.executors.ray.compatibility import differences
from llmkit.engine.executors.ray.messages import AgentInfo, Node
from llmkit.engine.wire import encode


class RankActor:
    """Runs the `Agent` of one rank on a node."""

    def handshake(self, build: dict[str, str]) -> bytes | str:
        """Return an encoded `AgentInfo`, or a text that says how this node's build differs.

        Hosts with other builds of llmkit call this too, so its signature must not change.
        """
        if found := differences(build):
            return ", ".join(found)
        node = Node(
            id=ray.get_runtime_context().get_node_id(), address=ray.util.get_node_ip_address()
        )
        gpu = next(map(str, ray.get_gpu_ids()), None)
        self._listener = AuthListener(node.address)
        auth_token = self._listener.auth_token
        return encode(
            AgentInfo(node=node, hostname=socket.gethostname(), gpu=gpu, auth_token=auth_token)
        )

    def serve(self, peer_timeout: float) -> None:
        """Wait for the host to connect, and run the agent until that connection ends."""

        async def run() -> None:
            await Agent(self._listener.auth_token.address).serve(
                await self._listener.accept(), peer_timeout
            )

        asyncio.run(run())
