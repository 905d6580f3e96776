"""The checks that every family in `tests/support/families.py` must pass."""

import json
import random
import signal
import subprocess

import pytest
import torch

from llmkit.checkpoint import footprint, open_checkpoint
from llmkit.checkpoint.sharding import shard_of
from llmkit.config.engine import ModelConfig
from llmkit.engine.request import Request, TokenParams
from llmkit.kernels.cpu import CpuKernels
from llmkit.kernels.reference import ReferenceKernels
from llmkit.models import load_model
from tests.models.accuracy.reference import load_transformers
from tests.support.checkpoints import TINY_LLAMA
from tests.support.families import FAMILIES
from tests.support.inline import InlineModel
from tests.support.rig import JOBS, Rig
from tests.support.servers import LLMKIT

VOCAB = TINY_LLAMA["vocab_size"]
PROMPT = random.Random(0).choices(range(VOCAB), k=70)
MOST_FEATURES = "qwen3_5_moe"
OWN_CACHES = ("gemma4", "gemma4_small", "deepseek_v3")


def full_except(*quick):
    """Every family as a parameter, marked `full` unless it is one of `quick`."""
    return [
        pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in FAMILIES
    ]


def all_logprobs(model, prompt, **sizes):
    request = Request("", prompt, TokenParams(max_tokens=1, prompt_logprobs=VOCAB))
    model.run([request], **sizes)
    table = torch.empty(len(prompt) - 1, VOCAB)
    for row, entry in zip(table, model.outputs[0].prompt_logprobs, strict=True):
        row[entry.top_ids] = torch.tensor(entry.top_logprobs)
    return table


def assert_as_transformers(saved, got, prompt=PROMPT):
    with torch.inference_mode():
        logits = load_transformers(saved, "float32")(torch.tensor([prompt[: len(got)]])).logits[0]
    torch.testing.assert_close(got, logits.log_softmax(-1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_are_those_of_transformers(built, name):
    for folder in built(name):
        for kernels in (CpuKernels(threads=2), ReferenceKernels(torch.device("cpu"))):
            model = InlineModel(folder, kernels, dtype="float32")
            assert_as_transformers(built(name)[0], all_logprobs(model, PROMPT, max_tokens=32))


@pytest.mark.parametrize("name", full_except("deepseek_v3", "gemma4_small"))
def test_a_prompt_past_every_window_and_original_rope_length(built, name):
    """Phi's long factors are tested apart, since the reference must be made to use them."""
    prompt = random.Random(1).choices(range(VOCAB), k=700)
    model = InlineModel(built(name)[1], CpuKernels(threads=2), dtype="float32")
    got = all_logprobs(model, prompt, max_tokens=200, max_model_len=1024)
    assert_as_transformers(built(name)[0], got, prompt)


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["glm4_moe", MOST_FEATURES, "gemma3", "granitemoehybrid", "gpt_oss", *OWN_CACHES]
)
def test_the_triton_kernels_are_right_and_invariant(built, name, pytestconfig):
    from llmkit.engine.worker.selftest import replace_failing_kernels
    from llmkit.kernels.triton import TritonKernels

    device = torch.device("cuda:0" if pytestconfig.getoption("--gpu") else "cpu")
    model = InlineModel(built(name)[1], TritonKernels(device, torch.float32), dtype="float32")
    got = all_logprobs(model, PROMPT[:8], max_tokens=5, max_model_len=64, max_seqs=2)
    assert_as_transformers(built(name)[0], got)
    replace_failing_kernels(model.model, model.kernels, 16, pieces=(4, 1, 1))
    assert model.kernels.invariant


def requests():
    params = [TokenParams(max_tokens=20, seed=n, temperature=n % 2) for n in range(4)]
    tails = [[], [7], list(range(30)), list(range(200))]
    return [Request(str(n), PROMPT[:40] + tails[n], params[n]) for n in range(4)]


def trace(batch):
    return [(list(request.tokens), list(request.checksums)) for request in batch]


@pytest.mark.parametrize("name", FAMILIES)
def test_batch_invariance(built, name):
    model, alone = InlineModel(built(name)[1], CpuKernels(threads=2)), requests()
    model.run(*([request] for request in alone), depth=1, prefix_caching=False)

    model.run(first := requests(), second := requests(), max_tokens=50)
    assert [request.cached_tokens for request in second] == [32, 32, 64, 224]
    assert trace(first) == trace(second) == trace(alone)

    preempted = requests()[:3]
    assert model.run(preempted, num_blocks=7, depth=3).counters.preemptions
    assert trace(preempted) == trace(alone[:3])

    InlineModel(built(name)[1], CpuKernels(threads=1)).run(single := requests(), max_span=7)
    assert trace(single) == trace(alone)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_footprint_is_what_gets_loaded(built, name):
    for options in ({}, {"load_format": "dummy"}):
        checkpoint = open_checkpoint(ModelConfig(model=str(built(name)[1]), **options))
        shard, sizes = shard_of(checkpoint.spec, 1, 3), []
        load_model(checkpoint, ReferenceKernels(torch.device("cpu")), shard, 0, sizes.append)
        assert sum(sizes) == footprint.parameter_count(checkpoint.spec, shard)


@pytest.mark.parametrize("name", full_except(MOST_FEATURES, "qwen2"))
def test_two_ranks_a_kill_and_a_replay(built, name):
    saved, published = built(name)
    scoring = (PROMPT, TokenParams(max_tokens=1, prompt_logprobs=VOCAB))
    with Rig(published, tensor_parallel_size=2, dtype="float32", spare_workers=False) as rig:
        entries = rig.run([scoring])[0][0][2]
        wanted, streams = rig.run(JOBS), rig.submit(JOBS)
        rig.until(lambda: len(streams[-1].outputs) > 5)
        rig.signal(1, signal.SIGKILL)
        assert rig.finish(streams) == wanted
        (incident,) = rig.new_incidents()
        rig.manifest(incident)
    by_id = [sorted(zip(entry.top_ids, entry.top_logprobs, strict=True)) for entry in entries]
    assert_as_transformers(saved, torch.tensor(by_id)[..., 1])

    command = [*LLMKIT, "replay", incident.dump, "--json", "--repeat", "2"]
    report = json.loads(subprocess.run(command, capture_output=True, text=True).stdout)
    assert (report["verdict"], report["checksums_compared"] > 0) == ("clean", True)


@pytest.mark.parametrize("name", ["mistral", "qwen2"])
def test_a_window_that_frees_its_blocks_changes_no_bit(built, name):
    """The pool is so small that every freed block is used again, by the same or another group."""
    model = InlineModel(built(name)[1], CpuKernels(threads=2))
    model.run(kept := requests(), windows=(0,))
    blocks = {"mistral": 4, "qwen2": 11}[name]  # full attention would need 17
    model.run(freed := requests(), num_blocks=blocks, max_span=20)
    assert trace(freed) == trace(kept)
