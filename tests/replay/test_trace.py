import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from llmkit.engine.request import Request, TokenParams
from llmkit.engine.worker.tracing import TraceStop, TracingKernels
from llmkit.kernels.cpu import CpuKernels
from tests.support.crashes import GUILTY_ID, innocent_requests
from tests.support.inline import InlineModel
from tests.support.rig import HANG_AFTER, JOBS, MARKERS, Rig, marked

EMBEDDING = "model.embed_tokens"


def with_nan_row(model, folder, token):
    shutil.copytree(model, folder)
    weights = load_file(model / "model.safetensors")
    name = f"{EMBEDDING}.weight"
    weights[name] = weights[name].index_fill(0, torch.tensor([token]), torch.nan)
    save_file(weights, folder / "model.safetensors")
    return folder


def test_a_nan_row_fails_one_request_and_is_traced_to_the_embedding(
    replay_here, tiny_model, tmp_path
):
    model = with_nan_row(tiny_model, tmp_path / "model", MARKERS[0])
    with Rig(model, spare_workers=False, dump_dir=str(tmp_path / "dumps")) as rig:
        streams = rig.submit([*JOBS, marked(MARKERS[0])])
        rig.finish(streams)
        incident = rig.new_incidents()[0]
        rig.until(lambda: incident.dump)
    assert [bool(stream.error) for stream in streams] == [False] * len(JOBS) + [True]

    result = replay_here(incident.dump, "--trace")
    assert result.returncode == 1
    assert (
        f"Trace: the embedding ({EMBEDDING}) on rank 0 turns non-finite, as does the reference, "
        f"for request {streams[-1].id} at position 2.\n"
    ) in result.stdout
    assert f"look for a NaN or an infinity in {EMBEDDING}" in result.stdout
    assert "--kernels reference" not in result.stdout


def test_a_value_from_an_earlier_step_is_found_there(
    replay_here, segfault_dump, tiny_model, tmp_path
):
    prompt = innocent_requests(1)[0].tokens
    model = with_nan_row(tiny_model, tmp_path / "model", prompt[0])
    flags = ["--model", model, "--allow-other-weights", "--trace", "--json"]
    report = replay_here(segfault_dump, *flags).data
    assert (report["verdict"], report["kind"]) == ("reproduced", "non-finite")
    found = {"weight": EMBEDDING, "requests": ["cmpl-0"], "position": 0, "earlier_step": True}
    assert report["trace"].items() >= found.items()
    assert report["differences"] == ["weights: not the recorded ones"]
    assert f"--model {model} --allow-other-weights --minimize" in report["advice"][-1]


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "rank", "what"),
    [
        ((), 0, "faults"),
        (("--inject-fault", "hang:token=7,layer=1", "--step-timeout", HANG_AFTER), 0, "hangs"),
        (("--inject-fault", "nan:token=7,layer=1,rank=1", "-tp", 2), 1, "turns non-finite, unlike"),
    ],
)
def test_a_fault_is_traced_to_its_kernel_and_request(replay_here, segfault_dump, flags, rank, what):
    trace = replay_here(segfault_dump, "--trace", *flags, "--json").data["trace"]
    found = {"kernel": "attention", "layer": 1, "rank": rank, "requests": [GUILTY_ID]}
    assert trace.items() >= found.items()
    assert trace["what"].startswith(what) and not trace["earlier_step"]


@pytest.mark.full
def test_a_correct_step_agrees_with_the_reference_kernels(replay_here, segfault_dump):
    result = replay_here(segfault_dump, "--trace", "--inject-fault", "none")
    assert result.returncode == 0
    assert "every kernel call agrees" in result.stdout and "checksums matched" in result.stdout


def test_a_kernel_that_is_slightly_wrong_in_one_row_is_named(tiny_model):
    class WrongKernels(CpuKernels):
        def silu_mul(self, gate_up, out):
            super().silu_mul(gate_up, out)
            out[3] *= 1.01

    model = InlineModel(tiny_model, TracingKernels(WrongKernels(threads=1)))
    with pytest.raises(TraceStop, match="silu_mul disagrees with the reference") as stop:
        model.run([Request("a", range(10, 20), TokenParams(max_tokens=1))], eager=True)
    assert stop.value.finding.position == 3
