"""Replicas share the load, take over each other's requests, and isolate a faulty request."""

import os
import random
import signal

import pytest
from msgspec.structs import replace

from llmkit.engine.limits import Limits
from llmkit.engine.recovery.blocklist import Blocklist
from llmkit.engine.recovery.incident import UNREACHABLE
from llmkit.engine.request import Request, TokenParams
from tests.support.fake_worker import TOKENS, run_alone
from tests.support.rig import JOBS, MARKERS, Rig, marked
from tests.support.servers import serve, wait_until
from tests.support.simulation import CRASH, CRASHED, KILLED, STARVED, Fleet, Simulation

LIMITS = Limits(
    num_blocks=400, block_size=4, max_model_len=700, max_seqs=16, max_tokens=800, max_span=800
)


def fleet_of(count, seed=0, cause=CRASHED):
    def fails(inputs):
        return cause if any(CRASH in span for span in inputs) else None

    options = {"fails": fails, "max_restarts": 40, "blocklist": Blocklist(ttl=1e9)}
    return Fleet([Simulation(LIMITS, seed=seed + index, **options) for index in range(count)])


def request(name, prompt, max_tokens=12):
    return Request(str(name), prompt, TokenParams(max_tokens=max_tokens))


def loads(fleet):
    return [replica.scheduler.load for replica in fleet.replicas]


def test_requests_go_to_their_prefix_until_the_load_outweighs_it():
    fleet, prefix = fleet_of(2), random.Random(0).choices(TOKENS, k=600)
    for index in range(6):
        fleet.router.add(request(index, [index + 1]), 0)
    assert loads(fleet) == [3, 3]
    fleet.run([request("first", [1, 2]), request("long", prefix)])
    for index in range(5):
        fleet.router.add(request(index, [*prefix, index + 1]), 0)
    assert loads(fleet) == [0, 5]
    fleet.router.add(request("one more", [*prefix, 7]), 0)
    assert loads(fleet) == [1, 5]


def test_a_failed_replicas_requests_leave_at_once():
    fleet = fleet_of(3)
    for index in range(9):
        fleet.router.add(request(index, [index + 1]), 0)
    fleet.replicas[0].fail(KILLED)
    assert sorted(loads(fleet)) == [0, 4, 5]
    assert fleet.router.state == "ready"


@pytest.mark.parametrize("how", ["restart", "slow restart", "lost node", "retired"])
def test_a_long_context_waits_briefly_for_the_replica_that_has_kept_it(how):
    fleet, prompt = fleet_of(2), random.Random(0).choices(TOKENS, k=600)
    failing, fleet.outputs["long"] = fleet.replicas[0], []
    fleet.router.add(long := request("long", prompt), 0)
    failing.supervisor.pump(0)
    while not long.output_len:
        failing.turn()
    failing.fail(replace(KILLED, signature=UNREACHABLE) if how == "lost node" else KILLED)
    if how == "retired":
        fleet.router.retire(failing.supervisor, failing.now)
    fleet.router.rebalance(failing.now + (6 if how == "slow restart" else 1))
    assert loads(fleet) == ([1, 0] if how == "restart" else [0, 1])
    fleet.run([])
    assert [each.token_id for each in fleet.outputs["long"]] == run_alone(prompt, long.params)[0]


@pytest.mark.parametrize("cause", [CRASHED, STARVED])
@pytest.mark.parametrize("seed", range(20))
def test_a_faulty_request_takes_down_two_replicas_and_no_more(seed, cause):
    fleet, draw = fleet_of(4, seed, cause), random.Random(seed)
    requests = [request(index, draw.choices(TOKENS, k=9), 30) for index in range(24)]
    requests.insert(draw.randrange(24), request("faulty", [3, CRASH, 4]))
    fleet.run(requests, arrival=0.7)
    assert sorted(replica.failures for replica in fleet.replicas)[:3] == [0, 0, 1]
    assert "makes the worker fail" in str(fleet.outputs.pop("faulty")[0].error)
    for each in requests:
        if each.id != "faulty":
            tokens = [output.token_id for output in fleet.outputs[each.id]]
            assert tokens == run_alone(each.tokens[:9], each.params)[0]


@pytest.mark.parametrize("seed", range(10))
def test_retries_during_and_after_a_search_fail_no_further_replica(seed):
    fleet = fleet_of(4, seed)
    first, *retries = [request(f"try {index}", [3, CRASH, 4]) for index in range(6)]

    def retry_once_the_search_runs(rebalance=fleet.replicas[0].on_change):
        rebalance()
        if retries and any(each.supervisor.state == "bisecting" for each in fleet.replicas):
            fleet.outputs[retries[-1].id] = []
            fleet.router.add(retries.pop(), 0)

    for replica in fleet.replicas:
        replica.on_change = retry_once_the_search_runs
    fleet.run([first])
    failures = sorted(replica.failures for replica in fleet.replicas)
    assert failures[:3] == [0, 0, 1] and not retries
    fleet.run([request(f"later {index}", [3, CRASH, 4]) for index in range(4)])
    assert sorted(replica.failures for replica in fleet.replicas) == failures
    assert len({output.error.incident_id for (output,) in fleet.outputs.values()}) == 1


def test_streams_end_on_the_other_replica_with_the_same_tokens(tiny_model, undisturbed):
    with Rig(tiny_model, data_parallel_size=2, spare_workers=False, max_restarts=0) as rig:
        rig.decode_a_little(streams := rig.submit(JOBS))
        assert [rig.engine.stats(index).running for index in range(2)] == [2, 2]
        rig.signal(1, signal.SIGKILL)  # with no restart allowed, only a move can save them
        assert rig.finish(streams) == undisturbed()
        assert [(each.replica, each.kind) for each in rig.new_incidents()] == [(1, "crash")]
        assert rig.engine.state == "ready" and rig.run(JOBS) == undisturbed()

        rig.decode_a_little(streams := rig.submit(JOBS))
        rig.signal(0, signal.SIGKILL)
        rig.finish(streams)
        assert rig.engine.state == "failed"
        assert all("Giving up" in str(stream.error) for stream in streams)


@pytest.mark.full
def test_a_real_faulty_request_is_bisected_on_one_replica(tiny_model, undisturbed):
    fault = f"segfault:token={MARKERS[0]}"
    with Rig(tiny_model, data_parallel_size=3, inject_fault=fault) as rig:
        rig.decode_a_little(streams := rig.submit(JOBS))
        (faulty,) = rig.submit([marked(MARKERS[0])])
        assert rig.finish([*streams, faulty])[:-1] == undisturbed()
        assert "makes the worker fail" in str(faulty.error)
        first, *others = [incident.replica for incident in rig.new_incidents()]
        assert len(set(others)) == 1 and first not in others


@pytest.mark.full
def test_a_server_labels_each_replica_and_stays_ready_while_one_restarts(tiny_model):
    with serve(tiny_model, "-dp", 2, "--no-spare-workers", "--log-stats-interval", 0.1) as server:
        server.client.completions.create(model=str(tiny_model), prompt=["a", "b"], max_tokens=3)
        server.wait_for_log("Engine 001: Avg prompt")
        workers = server.http.get("/status").json()["workers"]
        assert [worker["replica"] for worker in workers] == [0, 1]
        os.kill(workers[1]["pid"], signal.SIGKILL)
        server.wait_for_log("in replica 1, rank 0 was killed")
        assert server.http.get("/ready").status_code == 200
        server.wait_for_log("Replica 1 restarted in")

        def series(name):
            lines = server.http.get("/metrics").text.splitlines()
            found = [line for line in lines if line.startswith(name + "{")]
            assert [line.partition("{")[2][:10] for line in found] == ['engine="0"', 'engine="1"']
            return [float(line.split()[-1]) for line in found]

        wait_until(lambda: series("llmkit:ready") == [1, 1], "both replicas")
        assert series("llmkit:restarts_total") == [0, 1]
        assert series("vllm:generation_tokens_total") == [3, 3]
        assert series("vllm:time_to_first_token_seconds_count") == [1, 1]
