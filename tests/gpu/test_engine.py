"""The whole engine on the Triton kernels, with real workers."""

import json
import signal
import subprocess

import pytest
import torch

from llmkit.engine.speculation.draft import DraftModelProposer
from tests.support.checkpoints import build_checkpoint
from tests.support.rig import Rig, job
from tests.support.servers import LLMKIT

JOBS = [
    job([5, 6, 7], max_tokens=6),
    job(
        list(range(20, 38)), max_tokens=6, temperature=1.0, seed=1, top_k=40, frequency_penalty=0.5
    ),
    job([9], max_tokens=6, temperature=0.7, seed=2, top_p=0.9),
]


def tokens(contents):
    return [[output[0] for output in content] for content in contents]


@pytest.fixture
def options(device):
    sizes = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 64}
    return {"device": device.type, "kernels": "triton", "dtype": "float32", **sizes}


@pytest.fixture(scope="module")
def wanted(tiny_model):
    with Rig(
        tiny_model, device="cpu", kernels="reference", dtype="float32", spare_workers=False
    ) as rig:
        return tokens(rig.run(JOBS))


def need_devices(device, ranks):
    if device.type == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")


def kill_at_the_first_token(rig, rank):
    """Kill from the output callback: a GPU could finish every job between polls of `rig.until`."""
    (replica,) = rig.engine.replicas
    emit = replica.emit

    def kill_then_emit(output):
        replica.emit = emit
        rig.signal(rank, signal.SIGKILL)
        emit(output)

    replica.emit = kill_then_emit


def replay(dump, *flags):
    done = subprocess.run(
        [*LLMKIT, "replay", dump, "--json", *flags], capture_output=True, text=True
    )
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def test_an_illegal_access_is_survived_dumped_and_replayed(tiny_model, options, wanted):
    with Rig(tiny_model, inject_fault="illegal-access:step=3", **options) as rig:
        assert tokens(rig.run(JOBS)) == wanted
        (incident,) = rig.new_incidents()
        ready = rig.manifest(incident)["ranks"][0]["ready"]
    assert (ready["kernels"], ready["assured"]) == ("triton", True)
    assert ready["padded_sizes"][:4] == [1, 2, 4, 8]
    assert replay(incident.dump)["verdict"] == "reproduced"
    without = replay(incident.dump, "--inject-fault", "none")
    assert (without["verdict"], without["checksums_compared"] > 0) == ("clean", True)


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("deterministic", [True, False])
def test_a_kill_loses_and_repeats_no_token(
    tiny_model, device, options, wanted, ranks, deterministic
):
    need_devices(device, ranks)
    with Rig(tiny_model, tensor_parallel_size=ranks, deterministic=deterministic, **options) as rig:
        kill_at_the_first_token(rig, ranks - 1)
        assert tokens(rig.run(JOBS)) == wanted
        (incident,) = rig.new_incidents()
        manifest = rig.manifest(incident)
    assert manifest["config"]["device"]["deterministic"] == deterministic
    assert manifest["ranks"][0]["ready"]["assured"] == deterministic


@pytest.mark.full
def test_a_wild_write_changes_no_token(tiny_model, options, wanted, caplog):
    with Rig(tiny_model, inject_fault="wild-write:step=2;wild-write:step=5", **options) as rig:
        assert tokens(rig.run(JOBS)) == wanted
        assert len(rig.new_incidents()) == 2
    assert "not kept" not in caplog.text and "cannot outlive" not in caplog.text


@pytest.mark.full
def test_an_audit_finds_a_flipped_bit_in_the_weights(tiny_model, options):
    with Rig(tiny_model, inject_fault="bit-flip:step=0,at=weights", audit_rate=1, **options) as rig:
        rig.run(JOBS[:1])
        rig.until(rig.engine.auditor.results.total)
        assert "have changed since they were loaded" in rig.new_incidents()[0].cause


@pytest.mark.full
def test_a_rank_dies_inside_a_collective(tiny_model, device, options, wanted):
    need_devices(device, 2)
    fault = "segfault:step=2,rank=1,at=collective"
    with Rig(tiny_model, tensor_parallel_size=2, inject_fault=fault, **options) as rig:
        assert tokens(rig.run(JOBS)) == wanted
        (incident,) = rig.new_incidents()
    assert incident.rank == 1
    assert "collective" in incident.cause


@pytest.mark.full
def test_two_stages_give_the_references_tokens(tmp_path, device, options):
    need_devices(device, 2)
    model = build_checkpoint(tmp_path, hidden_size=48, intermediate_size=32)
    with Rig(model, device="cpu", kernels="reference", dtype="float32", spare_workers=False) as rig:
        wanted = tokens(rig.run(JOBS))
    with Rig(model, pipeline_parallel_size=2, spare_workers=False, **options) as rig:
        assert tokens(rig.run(JOBS)) == wanted


@pytest.mark.full
def test_blocks_come_back_from_a_tier(tiny_model, options, wanted):
    with Rig(tiny_model, kv_offloading_size=0.1, **options) as rig:
        for _ in range(2):
            assert tokens(rig.run(JOBS, "shared")) == wanted
            rig.flush()
            rig.forget()
        assert rig.counters.tier_hits == 16


@pytest.mark.full
def test_a_draft_models_tokens_are_verified(tiny_model, options, wanted, monkeypatch):
    monkeypatch.setattr(
        DraftModelProposer, "_draft", lambda proposer, placement, room, _: [0] * room
    )
    monkeypatch.setattr(DraftModelProposer, "is_worthwhile", lambda proposer, requests: True)
    with Rig(tiny_model, spec_model=str(tiny_model), spec_tokens=2, **options) as rig:
        assert tokens(rig.run(JOBS)) == wanted
        assert sum(rig.counters.accepted_by_position) == rig.counters.draft_tokens > 0


@pytest.mark.gpu
def test_the_cache_takes_what_the_worst_step_leaves(tiny_model, options):
    free, total = torch.cuda.mem_get_info()
    sizing = {"num_gpu_blocks_override": None, "gpu_memory_utilization": 0.2}
    with Rig(tiny_model, **options | sizing) as rig:
        rig.run(JOBS)
        taken = free - torch.cuda.mem_get_info()[0]
    assert abs(taken - 0.2 * total) < 1.5 * 2**30  # the CUDA context is not counted
