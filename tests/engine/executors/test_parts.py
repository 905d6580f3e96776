"""The parts of the Ray executor that can be tested without a cluster."""

import asyncio
import importlib.util
import shutil
import socket
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmkit import LLM
from llmkit.config.engine import EngineConfig, RecoveryConfig
from llmkit.engine.executors.ray import agent_client
from llmkit.engine.executors.ray.agent_client import (
    AgentGroup,
    NodeRefused,
    NodeUnreachable,
    RemoteAgent,
    RemoteWorker,
    assign_ranks,
)
from llmkit.engine.executors.ray.auth import AuthListener, AuthToken, connect_with_token
from llmkit.engine.executors.ray.driver_client import RayDriver, find_address
from llmkit.engine.executors.ray.messages import AgentInfo, AgentReply, Node, PlaceReplica
from llmkit.engine.messages import Failure
from llmkit.engine.recovery.diagnosis import diagnose
from llmkit.engine.recovery.incident import Exit, RankReport
from llmkit.errors import ConfigError

RAY = {"distributed_executor_backend": "ray"}


def agent_info(node, gpu=None):
    auth_token = AuthToken(address=node, port=7, token=b"")
    return AgentInfo(
        node=Node(id=node, address=node), hostname=node, gpu=gpu, auth_token=auth_token
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ray_address": "head:6379"}, "--ray-address needs --distributed-executor-backend ray"),
        ({"ray_placement_timeout": 5}, "--ray-placement-timeout needs"),
        *(
            (RAY | {"ray_address": address}, "--ray-address must be the head's host:port")
            for address in ("", "head", "head:0", "head:70000", "ray://me:hunter2@head:10001")
        ),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(ConfigError, match=message) as raised:
        EngineConfig.from_options({"model": "m", **options})
    assert "hunter2" not in str(raised.value)


def test_a_chosen_gpu_and_a_missing_package_are_refused(tiny_model, monkeypatch):
    with pytest.raises(ConfigError, match="Ray chooses each rank's device"):
        LLM(tiny_model, device="cuda:1", **RAY)
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *more: None if name == "ray" else find(name, *more),
    )
    with pytest.raises(ConfigError, match=r"pip install 'llmkit\[ray\]'"):
        LLM(tiny_model, **RAY)


def test_the_address_comes_from_the_flag_then_the_variable_then_ray_start(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert find_address(None) is None
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray" / "ray_current_cluster").write_text("started:1")
    assert find_address(None) == "started:1"
    monkeypatch.setenv("RAY_ADDRESS", "[fd00::1]:2")
    assert find_address(None) == "[fd00::1]:2"
    assert find_address("flag:3") == "flag:3"
    assert find_address("local") is None
    monkeypatch.setenv("RAY_ADDRESS", "http://head:8265")
    with pytest.raises(ConfigError, match="RAY_ADDRESS must be"):
        find_address(None)


def test_a_listener_accepts_its_token_once_and_no_other():
    async def run():
        loop, listener = asyncio.get_running_loop(), AuthListener("127.0.0.1")
        auth_token, accepting = listener.auth_token, asyncio.create_task(listener.accept())
        wrong = AuthToken(
            address=auth_token.address, port=auth_token.port, token=bytes(len(auth_token.token))
        )
        with socket.create_connection((auth_token.address, auth_token.port)) as silent:
            silent.setblocking(False)
            with await connect_with_token(wrong) as stranger:
                assert await loop.sock_recv(stranger, 1) == b""
            assert not accepting.done()
            with await connect_with_token(auth_token) as ours:
                ours.send(b"first step")
                with await accepting as theirs:
                    assert await loop.sock_recv(theirs, 99) == b"first step"
                    for end in (ours, theirs):
                        assert end.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            assert await loop.sock_recv(silent, 1) == b""
        with pytest.raises(ConnectionRefusedError):
            await connect_with_token(auth_token)
        assert str(auth_token.token) not in repr(auth_token)

    asyncio.run(run())


def test_a_port_that_drops_packets_is_said_to_give_no_answer(monkeypatch):
    async def time_out(_):
        raise TimeoutError

    async def run():
        await RemoteAgent(agent_info("a"), [], RecoveryConfig()).connect()

    monkeypatch.setattr(agent_client, "connect_with_token", time_out)
    with pytest.raises(NodeUnreachable, match=r"its port 7 takes no connection \(no answer\)"):
        asyncio.run(run())


def test_a_launch_that_one_node_refuses_closes_the_sockets_of_all(monkeypatch):
    sockets = []

    async def start_worker(agent):
        sockets.extend(pair := socket.socketpair())
        return RemoteWorker(agent, 1, *pair)

    async def check(agent, _):
        if agent.node.id == "b":
            await asyncio.sleep(0.01)  # the other node's worker is ready first
            raise NodeRefused("no model", agent.node)
        return AgentReply()

    async def run():
        agents = AgentGroup([agent_info("a"), agent_info("b")], RecoveryConfig(), lambda: None)
        with pytest.raises(NodeRefused):
            await agents.launch(None, Counter())
        agents.close()

    monkeypatch.setattr(RemoteAgent, "start_worker", start_worker)
    monkeypatch.setattr(RemoteAgent, "ask", check)
    asyncio.run(run())
    assert [each.fileno() for each in sockets] == [-1] * 4


def test_the_driver_is_reaped_with_no_thread_to_wait_on(monkeypatch):
    """No thread is available in an exit handler, which closes an LLM that was left open."""

    async def run():
        await asyncio.get_running_loop().shutdown_default_executor()
        driver = RayDriver("unused:1", 1)
        needs = {"ranks": 1, "cpus": 1, "gpu": False, "build": {}, "peer_timeout": 1}
        replies = await driver.place(PlaceReplica(placement_id=0, lost=[], unusable=[], **needs))
        await driver.close()
        assert "its driver ended with status 1" in replies.get_nowait().text

    monkeypatch.setattr("sys.executable", shutil.which("false"))
    asyncio.run(run())


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("0123")), unique=True))
def test_the_ranks_of_a_node_are_consecutive_and_see_the_same_gpus(places):
    ranks = assign_ranks([agent_info(node, gpu) for node, gpu in places])
    nodes = [info.hostname for info, _ in ranks]
    assert sorted((g.hostname, g.gpu) for g, _ in ranks) == sorted(places)
    assert nodes == sorted(nodes, key=nodes.index)
    for info, gpus in ranks:
        assert gpus == sorted(gpu for node, gpu in places if node == info.hostname)


@pytest.mark.parametrize(
    "secondary_error",
    [
        {"failure": Failure(error="RuntimeError", message="reset", traceback="")},
        {"exit": Exit(signal="SIGABRT")},
        {"in_collective": True},
    ],
)
def test_a_lost_node_is_the_cause_whatever_the_other_ranks_did(secondary_error):
    lost = {"phase": "forward", "host": "b", "exit": Exit(unreachable="no answer for 10 s")}
    reports = [RankReport(rank=0, phase="collective", **secondary_error)]
    cause = diagnose([*reports, RankReport(rank=1, **lost), RankReport(rank=2, **lost)], 10)
    assert (cause.rank, cause.outside) == (1, True)
    assert cause.text == "rank 1 on b cannot be reached, nor can rank 2 on b: no answer for 10 s"
