"""The driver process, which makes Ray's calls for the host.

Ray's client unpickles what the cluster sends, blocks, and exits when it loses the cluster's head.
The host must do none of those things, so it never imports Ray.

The driver runs as `python -m`, with three arguments: the descriptor of its socket to the host, the
cluster's address (empty to start a cluster), and the number of CPUs for a cluster that it starts.
"""

import os
import queue
import socket
import sys
import threading
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from llmkit.engine.executors.ray.agent import RankActor
from llmkit.engine.executors.ray.messages import (
    AgentInfo,
    DriverReply,
    DriverRequest,
    Node,
    NodeReturned,
    NoRoom,
    PlacementFailed,
    PlaceReplica,
    ReplicaPlaced,
)
from llmkit.engine.wire import MessageDecoder, frame, receive_frame
from llmkit.util.plural import counted

_POLL = 0.1
_CONNECT_WAIT = 5.0
_SHUTDOWN_WAIT = 10.0
_SMALLEST_STORE = 80 * 2**20  # llmkit puts nothing in Ray's object store


class HostConnection:
    """The socket to the host. A thread queues its requests, and then None once it closes."""

    def __init__(self, connection: socket.socket) -> None:
        self.requests: queue.SimpleQueue[DriverRequest | None] = queue.SimpleQueue()
        self._connection, self._lock = connection, threading.Lock()
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, reply: DriverReply) -> None:
        with self._lock:
            self._connection.sendall(frame(reply))

    def _read(self) -> None:
        decode: MessageDecoder[DriverRequest] = MessageDecoder(DriverRequest)
        try:
            while True:
                self.requests.put(decode(receive_frame(self._connection)))
        except ConnectionError:
            pass  # the host has gone
        finally:
            self.requests.put(None)
            # Ray may be stuck in a call, so exit by force after a while. The cluster cleans up
            # whatever a dead driver has created.
            threading.Event().wait(_SHUTDOWN_WAIT)
            os._exit(1)


class ReplicaPlacement:
    """One placement group and its actors, on a thread of their own."""

    def __init__(self, request: PlaceReplica, host: HostConnection) -> None:
        self.released = threading.Event()
        self._request, self._host = request, host
        threading.Thread(target=self._run).start()

    def _run(self) -> None:
        request, group = self._request, None
        try:
            gpu = any(map(_has_gpu, ray.nodes())) if request.gpu is None else request.gpu
            self._bundle = {"CPU": request.cpus} | ({"GPU": 1} if gpu else {})
            group = self._create_group()
            if self._wait_until_placed(group):
                actors = [self._start_actor(group, index) for index in range(request.ranks)]
                self._host.send(self._handshake(group, actors))
                self.released.wait()
        except Exception as error:
            self._host.send(
                PlacementFailed(
                    placement_id=request.placement_id, text=f"Ray failed: {_last_line(error)}"
                )
            )
        finally:
            if group:
                ray.util.remove_placement_group(group)

    def _create_group(self) -> Any:
        request = self._request
        avoided = ",".join(node.id for node in request.lost + request.unusable)
        selectors = [{"ray.io/node-id": f"!in({avoided})"}] * request.ranks if avoided else None
        bundles = [self._bundle] * request.ranks
        return ray.util.placement_group(bundles, "PACK", bundle_label_selector=selectors)

    def _wait_until_placed(self, group: Any) -> bool:
        """Wait until the group is placed, or return False if the host releases it first.

        Meanwhile an autoscaler can see the pending group, and lost nodes are probed to find out
        whether they are back.
        """
        request, ready, probes = self._request, group.ready(), None
        while not ray.wait([ready], timeout=_POLL)[0]:
            if self.released.is_set():
                return False
            if probes is None:
                probes = {_probe(node): node for node in request.lost}
            for probe in ray.wait(list(probes), timeout=0)[0] if probes else []:
                node = probes.pop(probe)
                if _succeeded(probe):
                    self._host.send(NodeReturned(placement_id=request.placement_id, node=node))
            self._host.send(
                NoRoom(placement_id=request.placement_id, text=self._describe_shortage())
            )
        return True

    def _describe_shortage(self) -> str:
        """Describe the resources that are needed, and those that the cluster has.

        Ray's public API gives the size of each node, but the free resources only as a total.
        """
        request = self._request
        avoided = {node.id for node in request.lost + request.unusable}
        nodes = [
            f"{node['NodeManagerAddress']} has {self._describe(node['Resources'])}"
            for node in ray.nodes()
            if node["Alive"] and node["NodeID"] not in avoided
        ]
        nodes += [f"{node.address} cannot be reached" for node in request.lost]
        nodes += [f"{node.address} cannot run the model" for node in request.unusable]
        total, free = ray.cluster_resources(), ray.available_resources()
        used = {kind: total.get(kind, 0) - free.get(kind, 0) for kind in self._bundle}
        return (
            f"llmkit needs {counted(request.ranks, 'rank')} of {self._describe(self._bundle)}; "
            f"{', '.join(nodes)}; the cluster has {self._describe(used)} in use"
        )

    def _describe(self, resources: Mapping[str, float]) -> str:
        """The amounts of the resources that a rank needs. Ray allows fractions."""
        amounts = {kind: resources.get(kind, 0) for kind in self._bundle}
        return " and ".join(f"{n:g} {kind}{'' if n == 1 else 's'}" for kind, n in amounts.items())

    def _start_actor(self, group: Any, index: int) -> Any:
        strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index)
        cpus, gpus = self._bundle["CPU"], self._bundle.get("GPU", 0)
        return _ACTOR.options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=strategy).remote()

    def _handshake(self, group: Any, actors: list[Any]) -> ReplicaPlaced | PlacementFailed:
        """Collect each actor's `AgentInfo`, and start the agents if every build matches."""
        request = self._request
        calls = [actor.handshake.remote(request.build) for actor in actors]
        # An actor whose bundle was lost before it started reports no error. It waits for room.
        while ray.wait(calls, num_returns=len(calls), timeout=_POLL)[1]:
            if self.released.is_set() or not _is_placed(group):
                return PlacementFailed(
                    placement_id=request.placement_id, text="A node was lost as its rank started."
                )
        infos = []
        for index, call in enumerate(calls):
            try:
                answer = ray.get(call)
            except ray.exceptions.RayActorError as error:
                if not error.actor_init_failed:
                    raise
                answer = f"its Ray cannot import llmkit ({_last_line(error)})"
            if isinstance(answer, str):
                node = _node_of(group, index)
                text = f"Node {node.address} needs the same build as this server: {answer}."
                return PlacementFailed(placement_id=request.placement_id, text=text, unusable=node)
            infos.append(MessageDecoder[AgentInfo](AgentInfo)(answer))
        for actor in actors:
            actor.serve.remote(request.peer_timeout)
        return ReplicaPlaced(placement_id=request.placement_id, infos=infos)


def _has_gpu(node: dict[str, Any]) -> bool:
    return bool(node["Alive"] and node["Resources"].get("GPU"))


def _is_placed(group: Any) -> bool:
    return bool(ray.util.placement_group_table(group)["state"] == "CREATED")


def _node_of(group: Any, index: int) -> Node:
    id_ = ray.util.placement_group_table(group)["bundles_to_node_id"][index]
    (address,) = (node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == id_)
    return Node(id=id_, address=address)


def _probe(node: Node) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node.id, soft=False)
    return _NO_OP.options(num_cpus=0, max_retries=0, scheduling_strategy=strategy).remote()


def _succeeded(call: Any) -> bool:
    try:
        ray.get(call)
    except ray.exceptions.RayError:
        return False
    return True


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2] or type(error).__name__


_ACTOR = ray.remote(RankActor)
_NO_OP = ray.remote(lambda: None)


def _join(address: str) -> None:
    if address != "auto":
        host, _, port = address.rpartition(":")
        try:  # Ray itself would keep retrying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_WAIT).close()
        except OSError as error:
            sys.exit(f"nothing answers there ({error.strerror or error})")
    try:
        ray.init(address, log_to_driver=False)
    except ConnectionError as error:
        reason = str(error) or "it refused the connection, as it does if the token is wrong"
        sys.exit(f"{reason}. This machine must be a node of the cluster")


def _start_own_cluster(cpus: int) -> None:
    # Even with the dashboard and usage reports off, Ray starts the dashboard's process, which
    # queries the metadata addresses of three clouds. Ray has no switch for that, but it goes on
    # without the process if the dashboard's port is taken.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        host, port = taken.getsockname()
        ray.init(
            "local",
            num_cpus=cpus,
            include_dashboard=False,
            dashboard_host=host,
            dashboard_port=port,
            log_to_driver=False,
            object_store_memory=_SMALLEST_STORE,
        )


def main() -> None:
    descriptor, address, cpus = sys.argv[1:]
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    host, placements = HostConnection(connection), dict[int, ReplicaPlacement]()
    if address:
        _join(address)
    else:
        _start_own_cluster(int(cpus))
    while request := host.requests.get():
        if isinstance(request, PlaceReplica):
            placements[request.placement_id] = ReplicaPlacement(request, host)
        elif placement := placements.pop(request.placement_id, None):
            placement.released.set()
    for placement in placements.values():
        placement.released.set()  # Ray shuts down at the exit, once their threads have ended


if __name__ == "__main__":
    main()
