"""On two healthy Ray nodes, the server behaves as it does with local processes."""

import contextlib
import re
import shutil
import signal
from pathlib import Path

import pytest

import llmkit
from tests.checkpoint.fake_hub import MODEL, FakeHub
from tests.support.audience import Audience, incidents
from tests.support.checkpoints import build_checkpoint
from tests.support.cluster import SMALL, Cluster, Machine, require_cluster
from tests.support.rig import MARKERS, read_manifest
from tests.support.servers import wait_until
from tests.support.streams import StreamFailed, read_stream

pytestmark = pytest.mark.full

SEGFAULT, HANG = MARKERS[:2]


@pytest.fixture(scope="module")
def pair():
    with Cluster() as cluster:
        cluster.grow(2)
        yield cluster


@contextlib.contextmanager
def replaced(node, folder, other):
    """On this node alone, `folder` has the content of `other`."""
    node.run("mount", "--bind", other, folder)
    try:
        yield
    finally:
        node.run("umount", "--lazy", folder)


def refusal(machine, model, *flags):
    """Start a server that must fail, and return the last line of its log."""
    with machine.launch(model, *SMALL, *flags) as server:
        assert server.process.wait(300) != 0
        assert "Traceback" not in server.log
        return server.log.strip().rpartition("\n")[2]


def wait_until_cleared(machines):
    def is_clear():
        return not any(m.processes("llmkit") + m.processes("RankActor") for m in machines)

    wait_until(is_clear, "the actors and workers to end")


@pytest.mark.parametrize("layout", ["-tp", "-pp"])
def test_two_nodes_give_the_tokens_of_local_processes(pair, tiny_model, local, layout):
    with pair.head.serve(tiny_model, *pair.flags, *SMALL, layout, 2) as server:
        results = Audience(server).results()
        assert not incidents(server)
        assert [len(node.workers()) for node in pair.nodes] == [2, 2]  # one is the standby
        loaded = Path(f"/proc/{server.main.pid}/maps").read_text()
        assert "libtorch" not in loaded and "_raylet" not in loaded
    assert results == local(layout, 2)
    wait_until_cleared(pair.nodes)


def test_a_crash_a_hang_and_a_kill_are_reported_as_they_are_locally(pair, tiny_model, local):
    faults = f"segfault:token={SEGFAULT},rank=1;hang:token={HANG},rank=1,layer=1"
    flags = [*SMALL, "-tp", 2, "--inject-fault", faults, "--step-timeout", 5]
    expected, second = local("-tp", 2), pair.nodes[1]

    def fail_with(marker):
        seen, others = len(incidents(server)), Audience(server)
        with pytest.raises(StreamFailed):
            read_stream(server.url, {"prompt": [5, marker, 7]})
        assert others.results() == expected
        first = incidents(server)[seen]
        return first["cause"], [rank["report"] for rank in read_manifest(first["dump"])["ranks"]]

    # No --ray-address: it finds the cluster that `ray start` began.
    with pair.head.serve(tiny_model, *flags) as server:
        (actor,) = second.processes("RankActor")

        cause, reports = fail_with(SEGFAULT)
        assert cause == "rank 1 died of SIGSEGV (forward at layer 0)"
        assert "Segmentation fault" in reports[1]["stack"]
        assert reports[1]["host"] == f"{second.name} ({second.address})"

        cause, reports = fail_with(HANG)
        assert "rank 1 hangs (forward at layer 1), and the others wait for it" in cause
        assert "collectives.py" in reports[0]["stack"]
        assert "faults.py" in reports[1]["stack"]

        for number, what in [(signal.SIGKILL, "was killed from"), (signal.SIGSTOP, "is stopped")]:
            pid = server.http.get("/status").json()["workers"][1]["pid"]
            worker = second.process(pid)
            audience = Audience(server).interrupt(lambda w=worker, n=number: w.send_signal(n))
            assert audience.results() == expected
            assert incidents(server)[-1]["cause"].startswith(f"rank 1 {what}")
        assert second.processes("RankActor") == [actor]
        assert "not kept" not in server.log


def test_a_dead_actor_or_driver_is_replaced_and_a_dead_server_leaves_nothing(pair, tiny_model):
    with pair.head.serve(tiny_model, *pair.flags, *SMALL, "-pp", 2) as server:
        expected = Audience(server).results()
        for node, name in [(pair.nodes[1], "RankActor"), (pair.head, "ray.driver")]:
            (process,) = node.processes(name)
            assert Audience(server).interrupt(process.kill).results() == expected
        assert incidents(server) and "The KV cache was not kept" in server.log
        server.main.kill()
        wait_until_cleared(pair.nodes)


def test_too_few_nodes_are_named_at_the_start(pair, tiny_model):
    said = refusal(pair.head, tiny_model, *pair.flags, "-tp", 3, "--ray-placement-timeout", 1)
    assert "no room within 1 s (--ray-placement-timeout): llmkit needs 3 ranks of 1 CPU" in said
    said = refusal(pair.head, tiny_model, "--device", "cuda", "--ray-placement-timeout", 1)
    assert "needs 1 rank of 1 CPU and 1 GPU" in said
    assert f"{pair.head.address} has 1 CPU and 0 GPUs" in said


def test_room_that_another_server_holds_is_named(pair, tiny_model):
    with pair.head.serve(tiny_model, *pair.flags, *SMALL, "--no-spare-workers"):
        said = refusal(pair.head, tiny_model, *pair.flags, "-tp", 2, "--ray-placement-timeout", 1)
    assert "the cluster has 1 CPU in use" in said


def test_a_wrong_address_or_token_is_named(pair, tiny_model, monkeypatch):
    said = refusal(pair.head, tiny_model, "--ray-address", f"{pair.head.address}:9")
    assert f"at {pair.head.address}:9 cannot be used: nothing answers there" in said
    monkeypatch.setitem(pair.head.environment, "RAY_AUTH_TOKEN", "hunter2")
    said = refusal(pair.head, tiny_model, *pair.flags)
    assert "token" in said and "hunter2" not in said


def test_other_weights_on_a_node_are_refused(pair, tiny_model, tmp_path):
    with replaced(pair.nodes[1], tiny_model, build_checkpoint(tmp_path, seed=1)):
        said = refusal(pair.head, tiny_model, *pair.flags, "-tp", 2)
    assert re.search(r"Node node2 .*model\.safetensors differs from the server's", said)


def test_another_build_on_a_node_is_refused(pair, tiny_model, tmp_path):
    package = Path(llmkit.__file__).parent
    edited = shutil.copytree(package, tmp_path / "llmkit")
    (edited / "models" / "more.py").write_text("SCALE = 2\n")
    with replaced(pair.nodes[1], package, edited):
        said = refusal(pair.head, tiny_model, *pair.flags, "-tp", 2)
    assert f"Node {pair.nodes[1].address} needs the same build as this server" in said
    assert "llmkit's source is" in said

    shutil.rmtree(edited / "engine" / "executors" / "ray")
    with replaced(pair.nodes[1], package, edited):
        said = refusal(pair.head, tiny_model, *pair.flags, "-tp", 2)
    assert "its Ray cannot import llmkit" in said


def test_a_node_fetches_the_same_commit_of_a_hub_model(cluster, tiny_model, tmp_path, local):
    head, other = cluster.add_machine(), cluster.add_machine()
    (cache := tmp_path / "servers").mkdir()
    other.run("mount", "-t", "tmpfs", "tmpfs", cache)
    with contextlib.ExitStack() as stack:
        hubs = {}
        for node, home in [(head, cache), (other, tmp_path / "nodes")]:
            with node.network():
                hub = hubs[node] = stack.enter_context(FakeHub())
            stack.callback(hub.shutdown)
            hub.publish(tiny_model)
            node.environment |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(home)}
            node.environment["HF_HUB_OFFLINE"] = "0"
            cluster.start_ray(node)
        hubs[other].publish(build_checkpoint(tmp_path / "newer", seed=1))
        with head.serve(MODEL, *cluster.flags, *SMALL, "-tp", 2) as server:
            results = Audience(server).results()
            assert "On node2 (10.77.0.2): Downloading model.safetensors" in server.log
    assert results == local("-tp", 2)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_cluster_of_its_own_stays_on_loopback_and_ends_with_it(tiny_model, local, ending):
    require_cluster()
    with contextlib.closing(Machine("alone")) as machine:
        machine.run("ip", "link", "add", "name", "eth0", "up", "type", "bridge")
        machine.run("ip", "addr", "add", "10.77.0.1/24", "dev", "eth0")
        before = machine.processes()
        with machine.serve(tiny_model, *SMALL, "-tp", 2, "--no-spare-workers") as server:
            results = Audience(server).results()
            assert machine.processes("raylet")
            assert not machine.processes("dashboard.py")
            assert machine.listening() == {"127.0.0.1"}
            server.main.send_signal(ending)
            wait_until(lambda: machine.processes() == before, "Ray to end")
    assert results == local("-tp", 2)


def test_replicas_take_a_node_each_with_a_draft_model_and_a_tier(pair, tiny_model, local, tmp_path):
    draft = build_checkpoint(tmp_path / "draft", num_hidden_layers=1)
    flags = ["-dp", 2, "--spec-model", draft, "--kv-cache-dir", tmp_path / "blocks"]
    with pair.head.serve(tiny_model, *pair.flags, *SMALL, *flags, "--no-spare-workers") as server:
        assert [len(node.workers()) for node in pair.nodes] == [1, 1]
        results = Audience(server).results()
        wait_until(lambda: any(p.is_file() for p in tmp_path.glob("blocks/*/**/*")), "a block")
        (actor,) = pair.nodes[1].processes("RankActor")
        assert Audience(server).interrupt(actor.kill).results() == results
        server.wait_for_log("estarted in")
        assert len(incidents(server)) == 1
    assert results == local()
