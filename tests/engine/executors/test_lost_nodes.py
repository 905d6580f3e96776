"""Recovery when a node dies or is cut off.

Each node has room for one rank, and the server runs on the first node.
"""

import re
import subprocess

import pytest

from tests.support.audience import Audience, incidents
from tests.support.cluster import SMALL
from tests.support.rig import read_manifest
from tests.support.servers import LLMKIT, wait_until
from tests.support.streams import StreamFailed

STEP_TIMEOUT = 5  # a --step-timeout that a busy machine does not reach by accident
# With this, Ray takes an hour to detect a dead node, so only llmkit's own detection is tested.
SLOW_HEALTH_CHECK = {"RAY_health_check_failure_threshold": "1200"}


def victim_of(cluster):
    return next(node for node in cluster.nodes[1:] if node.workers())


def check_incident(server, node, how):
    (incident,) = incidents(server)
    rank = incident["rank"]
    assert (
        incident["cause"] == f"rank {rank} on {node.name} ({node.address}) cannot be reached: {how}"
    )
    manifest = read_manifest(incident["dump"])
    assert manifest["incident"]["cause"]["outside"]
    assert manifest["ranks"][rank]["report"]["exit"]["unreachable"] == how
    return incident["dump"], manifest


def test_a_killed_node_changes_no_token(cluster, tiny_model):
    cluster.grow(3, SLOW_HEALTH_CHECK)
    flags = [*cluster.flags, *SMALL, "-tp", 2, "--no-spare-workers"]
    with cluster.head.serve(tiny_model, *flags) as server:
        expected, victim = Audience(server).results(), victim_of(cluster)
        assert Audience(server).interrupt(victim.kill).results() == expected
        _, manifest = check_incident(server, victim, "its connection broke")
        assert manifest["requests"]
        assert all(node.workers() for node in cluster.nodes if node is not victim)
        assert cluster.token not in server.log + str(manifest)


@pytest.mark.full
@pytest.mark.parametrize("layout", ["-tp", "-pp"])
def test_a_cut_link_changes_no_token(cluster, tiny_model, local, layout):
    cluster.grow(3, SLOW_HEALTH_CHECK)
    flags = [*cluster.flags, *SMALL, layout, 2, "--step-timeout", STEP_TIMEOUT]
    with cluster.head.serve(tiny_model, *flags) as server:
        victim = victim_of(cluster)
        results = Audience(server).interrupt(lambda: cluster.cut(victim)).results()
        dump, _ = check_incident(server, victim, f"no answer for {STEP_TIMEOUT} s")
        wait_until(lambda: not victim.workers(), "the cut-off workers to end")
        assert victim.processes("raylet")
    assert results == local(layout, 2)

    replay = subprocess.run([*LLMKIT, "replay", dump], capture_output=True, text=True)
    said = " ".join(replay.stdout.split())
    assert replay.returncode == 0, said + replay.stderr
    assert "Check that node" in said


@pytest.mark.full
def test_without_room_it_waits_for_a_node_and_then_gives_up(cluster, tiny_model):
    head, other = cluster.grow(2, SLOW_HEALTH_CHECK)
    flags = [*cluster.flags, *SMALL, "-pp", 2, "--step-timeout", STEP_TIMEOUT]
    with head.serve(tiny_model, *flags, "--ray-placement-timeout", 45) as server:
        expected = Audience(server).results()
        cluster.cut(other)  # while the server is idle
        room = (
            f"llmkit needs 2 ranks of 1 CPU; {head.address} has 1 CPU, "
            f"{other.address} cannot be reached"
        )
        server.wait_for_log(rf"Waiting up to \d+ s for room in the Ray cluster: {re.escape(room)}")
        check_incident(server, other, f"no answer for {STEP_TIMEOUT} s")
        assert server.http.get("/ready").status_code == 503
        waiting = Audience(server)
        cluster.reconnect(other)
        assert waiting.results() == expected

        with pytest.raises(StreamFailed, match="The engine has stopped"):
            Audience(server).interrupt(other.kill).results()
        assert server.process.wait(60) != 0
        assert room in server.log.partition("no room within 45 s")[2]
    wait_until(lambda: not head.processes("llmkit"), "the workers and the driver to end")


@pytest.mark.full
def test_an_unusable_node_is_skipped_for_one_that_joins_later(cluster, tiny_model):
    head, victim = cluster.grow(2)
    with head.serve(tiny_model, *cluster.flags, *SMALL, "-pp", 2) as server:
        expected, empty = Audience(server).results(), cluster.add_machine()
        empty.run("mount", "-t", "tmpfs", "tmpfs", tiny_model)
        cluster.start_ray(empty)
        audience = Audience(server).interrupt(victim.kill)
        server.wait_for_log(f"Node {empty.name} .* The model is not in {tiny_model}")
        server.wait_for_log(f"Waiting .* {empty.address} cannot run the model")
        (late,) = cluster.grow(1)
        assert audience.results() == expected
        assert late.workers()
        assert not empty.workers()
