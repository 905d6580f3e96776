"""Starting a worker while there is no free file descriptor."""

import asyncio
import contextlib
import errno
import os
import resource
from signal import SIGKILL

import psutil
import pytest

from llmkit.config.engine import RecoveryConfig
from llmkit.engine.executors import local
from llmkit.engine.executors.local import open_local_executors
from llmkit.engine.executors.ray.agent_client import RemoteAgent
from llmkit.engine.executors.ray.auth import AuthListener
from llmkit.engine.executors.ray.messages import AgentInfo, Node
from llmkit.engine.executors.shortage import ShortageError
from llmkit.errors import EngineError, UnavailableError
from tests.support.rig import JOBS, Rig


@contextlib.contextmanager
def free_descriptors(count):
    """Lower this process's limit on open files, so that only `count` more can be opened."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    lowest = [os.open(os.devnull, os.O_RDONLY) for _ in range(count + 1)]
    for descriptor in lowest:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest[-1] if count else 0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def fail_to_spawn(*_, **__):
    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def test_a_restart_is_retried_and_queued_requests_time_out(tiny_model, undisturbed, caplog):
    expected = undisturbed()
    with Rig(tiny_model, spare_workers=False, recovery_queue_timeout=0.5, max_restarts=1) as rig:
        streams = rig.submit(JOBS)
        rig.decode_a_little(streams)
        with free_descriptors(0):
            rig.signal(0, SIGKILL)
            rig.until(lambda: "Too many open files. Raise" in caplog.text)
            rig.finish(late := rig.submit(JOBS[:1]))
        assert isinstance(late[0].error, UnavailableError) and "0.5 s" in str(late[0].error)
        assert rig.finish(streams) == expected
        assert len(rig.new_incidents()) == caplog.text.count("keeps trying") == 1


def test_a_standby_that_cannot_be_replaced_is_only_a_warning(tiny_model, undisturbed, caplog):
    expected = undisturbed()
    with Rig(tiny_model) as rig:
        streams = rig.submit(JOBS)
        rig.decode_a_little(streams)
        with free_descriptors(0):
            rig.signal(0, SIGKILL)
            assert rig.finish(streams) == expected
            rig.until(lambda: "There is no standby" in caplog.text)
        assert rig.engine.state == "ready"


def test_the_first_start_fails_and_names_the_cause(tiny_model, monkeypatch):
    monkeypatch.setattr(local.WorkerProcess, "__init__", fail_to_spawn)
    with pytest.raises(EngineError, match=r"Too many open files.*ulimit -n"), Rig(tiny_model):
        pass


@pytest.mark.parametrize("count", range(11))
def test_a_failed_launch_leaves_no_descriptor_open(count):
    async def run():
        before = psutil.Process().num_fds()
        with free_descriptors(count), pytest.raises(ShortageError) as caught:
            await open_local_executors(1)[0].launch()
        del caught
        await asyncio.sleep(0)
        assert psutil.Process().num_fds() == before

    asyncio.run(run())


def test_a_ray_node_that_is_short_is_neither_lost_nor_unusable(monkeypatch):
    agent_module = pytest.importorskip("llmkit.engine.executors.ray.agent")

    async def serve(listener):
        await agent_module.Agent("127.0.0.1").serve(await listener.accept(), 60)

    async def run():
        listener, node = AuthListener("127.0.0.1"), Node(id="a", address="127.0.0.1")
        info = AgentInfo(node=node, hostname="a", gpu=None, auth_token=listener.auth_token)
        serving, agent = (
            asyncio.create_task(serve(listener)),
            RemoteAgent(info, [], RecoveryConfig()),
        )
        with free_descriptors(0), pytest.raises(ShortageError):  # the host is short
            await agent.connect()
        await agent.connect()
        with pytest.raises(ShortageError, match=r"On a .*Too many open files"):
            await agent.start_worker()
        assert not agent.lost
        agent.close("it was released")
        await serving

    monkeypatch.setattr(agent_module, "WorkerProcess", fail_to_spawn)
    asyncio.run(run())
