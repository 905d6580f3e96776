"""A quantized model gives the same results as a model with its dequantized weights."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from llmkit import LLM
from llmkit.checkpoint import footprint, open_checkpoint
from llmkit.checkpoint.sharding import shard_of
from llmkit.config.engine import ModelConfig
from llmkit.engine.request import TokenParams
from llmkit.engine.worker.tracing import TracingKernels
from llmkit.errors import ModelError
from llmkit.kernels.cpu import CpuKernels
from llmkit.kernels.operands import Matrix
from llmkit.kernels.reference import ReferenceKernels
from llmkit.kernels.reference.linear import widen
from llmkit.models import load_model
from tests.models.accuracy.reference import llmkit_logprobs
from tests.models.accuracy.test_loading import edit_weights
from tests.models.families.test_every_family import PROMPT, all_logprobs, requests, trace
from tests.models.quantization.packers import FORMATS, quantize_checkpoint
from tests.support.checkpoints import build_checkpoint, edit_json
from tests.support.inline import InlineModel
from tests.support.rig import JOBS, Rig
from tests.support.servers import LLMKIT

full = pytest.mark.full
REFERENCE = ReferenceKernels(torch.device("cpu"))
# GLM has biases, a dense layer and experts one by one. Qwen3.5 has a delta net and fused experts.
CASES = [*(("glm4_moe", name) for name in FORMATS), ("qwen3_5_moe", "fp8"), ("qwen2", "awq")]
CASES += [("qwen3_5_moe", "fp8 by tensor"), ("qwen3_5_moe", "modelopt fp8")]
CASES += [("qwen2", "gptq sym 8"), ("qwen2", "gptq sym 7")]
# Phi and Granite 4 have fused projections.
CASES += [("phi3", "awq"), ("phi3", "gptq"), ("phi3", "fp8"), ("phi3", "fp8 by tensor")]
CASES += [("granitemoehybrid", "fp8"), ("gemma3", "gptq")]
REORDERED = ["gptq desc_act", "compressed actorder"]
QUICK = [("glm4_moe", "awq"), ("glm4_moe", "gptq"), ("qwen3_5_moe", "fp8")]
QUICK += [("glm4_moe", "gptq desc_act"), ("glm4_moe", "gptq sym 8"), ("glm4_moe", "modelopt fp4")]


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=2)


def logprobs(folder, kernels, **options):
    return all_logprobs(InlineModel(folder, kernels, dtype="float32", **options), PROMPT[:20])


def matrices(folder, rank=0, ranks=1, **options):
    """Each matrix of a rank, by its name; and the rank's footprint."""
    checkpoint, found = open_checkpoint(ModelConfig(model=str(folder), **options)), []
    shard = shard_of(checkpoint.spec, rank, ranks)
    pending = [load_model(checkpoint, REFERENCE, shard)]
    while pending:
        item = pending.pop()
        if isinstance(item, Matrix):
            found.append(item)
        elif isinstance(item, list) or type(item).__module__.startswith("llmkit"):
            pending += item if isinstance(item, list) else getattr(item, "__dict__", {}).values()
    return {matrix.name: matrix for matrix in found}, footprint.weight_bytes(checkpoint.spec, shard)


@pytest.mark.parametrize(
    ("family", "name"),
    [pytest.param(*c, marks=() if c in QUICK else full) for c in [*CASES, ("mixtral", "awq")]],
)
def test_logits_are_those_of_the_dequantized_weights(quantized, cpu, family, name):
    packed, plain = quantized(family, name)
    wanted = logprobs(plain, cpu)
    # The CPU scales a group of int8 codes after it has summed them, and sorts reordered inputs.
    is_exact = name != "gptq 8 bits" and not name.endswith(("desc_act", "actorder"))
    torch.testing.assert_close(logprobs(packed, cpu), wanted, atol=0 if is_exact else 1e-3, rtol=0)
    torch.testing.assert_close(logprobs(packed, REFERENCE), wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", REORDERED)
def test_reordered_inputs_stay_quantized_on_any_rank(quantized, name):
    got, wanted = (matrices(f, 1, 3, dtype="float32")[0] for f in quantized("glm4_moe", name))
    layer = "model.layers.0.self_attn"
    assert got[f"{layer}.q_proj, {layer}.k_proj"].groups and got[f"{layer}.v_proj"].groups
    for key in (f"{layer}.o_proj", "model.layers.0.mlp.down_proj"):
        unit = torch.eye(wanted[key].inputs)
        REFERENCE.linear(unit, got[key], out := torch.empty(len(unit), got[key].outputs))
        assert got[key].groups and torch.equal(out.T, wanted[key].data)


@pytest.mark.parametrize(("family", "name"), [c for c in CASES if c[1] not in REORDERED])
def test_a_shard_may_cut_words_groups_and_blocks(quantized, family, name):
    got, wanted = (matrices(f, 1, 3, dtype="float32")[0] for f in quantized(family, name))
    assert any(matrix.groups and matrix.groups.coding.lead for matrix in got.values())
    for key, matrix in got.items():
        assert bool(matrix.groups) == ("_proj" in key and "in_proj_b" not in key), key
        assert torch.equal(widen(matrix, slice(None)), wanted[key].data), key


def test_the_tensors_decide_which_layers_are_quantized(quantized, cpu):
    """The embedding, the head and `k_proj` are quantized here. An FP8 embedding is dequantized."""
    packed, plain = quantized("glm4_moe", "fp8", layers=r"(embed_tokens|lm_head|k_proj)\.weight")
    found = {name.split(".")[-1] for name, matrix in matrices(packed)[0].items() if matrix.groups}
    assert found == {"lm_head", "k_proj"}
    assert torch.equal(logprobs(packed, cpu), logprobs(plain, cpu))


def test_gptq_s_rules_match_the_stored_names(quantized):
    folders = quantized("exaone", "gptq sym but some")
    got, wanted = (matrices(folder, dtype="float32")[0] for folder in folders)
    assert got["model.layers.1.mlp.down_proj"].groups.zeros.unique().numel() > 1
    for key, matrix in got.items():
        assert torch.equal(widen(matrix, slice(None)), wanted[key].data), key


def test_a_symmetric_gptq_head(tmp_path):
    source = build_checkpoint(tmp_path / "source", vocab_size=504)
    packed, plain = quantize_checkpoint(source, tmp_path, "gptq sym 8", layers="lm_head|_proj")
    got, wanted = (matrices(f, 1, 2, dtype="float32")[0]["lm_head"] for f in (packed, plain))
    assert got.groups and torch.equal(widen(got, slice(None)), wanted.data)


@pytest.mark.parametrize(("name", "file"), [("gptq sym 8", "quantize"), ("awq", "quant")])
def test_older_tools_declare_their_format_beside_config_json(quantized, tmp_path, cpu, name, file):
    packed, plain = quantized("qwen2", name)
    folder, settings = shutil.copytree(packed, tmp_path / "model"), dict(FORMATS[name][1])
    if settings.pop("quant_method") == "awq":
        settings = {"w_bit": 4, "q_group_size": settings["group_size"], "version": "GEMM"}
    edit_json(folder / "config.json", quantization_config=None)
    (folder / f"{file}_config.json").write_text(json.dumps(settings))
    assert torch.equal(logprobs(folder, cpu), logprobs(plain, cpu))


def test_an_extra_bias_must_be_zeros(quantized, tmp_path):
    folder = shutil.copytree(quantized("glm4_moe", "gptq")[0], tmp_path / "model")
    name = "model.layers.0.mlp.up_proj.bias"
    edit_weights(folder, lambda weights: {name: weights[name] + 1})
    with pytest.raises(ModelError, match=name):
        matrices(folder)


def test_int8_rounds_all_but_routers_and_rates_alike_on_any_ranks(published):
    folder = published("qwen3_5_moe")
    got, wanted = (matrices(folder, 1, 3, quantization=name)[0] for name in ("int8", None))
    for key, matrix in got.items():
        assert bool(matrix.groups) != ("mlp.gate," in key or "in_proj_b" in key), key
        error = (widen(matrix, slice(None)) - wanted[key].data).abs().max()
        assert error <= wanted[key].data.float().abs().max() / 200
    key = "model.layers.0.linear_attn.out_proj"
    whole = widen(matrices(folder, quantization="int8")[0][key], slice(None))
    assert torch.equal(widen(got[key], slice(None)), whole[:, 40:80])


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("name", ["awq", "fp8", "modelopt fp4"])
def test_the_footprint_counts_packed_bytes(quantized, cpu, name, load_format):
    folder = quantized("qwen2", name)[0]
    found, counted = matrices(folder, load_format=load_format)
    tensors = [matrix.data for matrix in found.values()]
    tensors += [t for m in found.values() if m.groups for t in (m.groups.scales, m.groups.zeros)]
    assert sum(t.nbytes for t in tensors if t is not None) == pytest.approx(counted, rel=0.02)
    assert logprobs(folder, cpu, load_format=load_format).isfinite().all()


@pytest.mark.parametrize(("option", "share"), [("int4", 0.075), ("fp8", 0.036)])
def test_int4_and_fp8_round_the_layers_alike_on_any_ranks(published, option, share):
    folder = published("glm4_moe")
    got, wanted = (matrices(folder, 1, 3, quantization=name)[0] for name in (option, None))
    for key, matrix in got.items():
        assert bool(matrix.groups) == ("_proj" in key), key
        error = (widen(matrix, slice(None)) - wanted[key].data).abs().max()
        assert error <= share * wanted[key].data.float().abs().max(), key
    key = "model.layers.0.mlp.down_proj"
    whole, part = (
        widen(m[key], slice(None)) for m in (matrices(folder, quantization=option)[0], got)
    )
    assert any(torch.equal(each, part) for each in whole.unfold(1, part.shape[1], 1).unbind(1))


@pytest.mark.parametrize(
    "name", ["awq", "compressed with zeros", "compressed actorder", "modelopt fp4"]
)
def test_batch_invariance(quantized, cpu, name):
    folder, alone = quantized("glm4_moe", name)[0], requests()
    InlineModel(folder, CpuKernels(threads=1)).run(*([r] for r in alone), depth=1)
    InlineModel(folder, cpu).run(together := requests(), max_tokens=50)
    assert trace(together) == trace(alone)


def test_a_trace_finds_nothing_wrong(quantized, published, cpu):
    awq, online = quantized("glm4_moe", "awq")[0], published("glm4_moe")
    reordered = quantized("glm4_moe", "compressed actorder")[0]
    for folder, option in (
        (awq, None),
        (reordered, None),
        (published("qwen2"), "int8"),
        (online, "int4"),
    ):
        model = InlineModel(folder, cpu, quantization=option)
        wanted = all_logprobs(model, PROMPT[:9])
        model.kernels = TracingKernels(cpu)
        assert torch.equal(all_logprobs(model, PROMPT[:9], eager=True), wanted)


@full
@pytest.mark.parametrize("name", ["awq", "fp8", "modelopt fp4", "gptq desc_act"])
def test_the_triton_kernels_and_their_self_test(quantized, cpu, name, pytestconfig):
    from llmkit.engine.worker.selftest import replace_failing_kernels
    from llmkit.kernels.triton import TritonKernels

    packed, plain = quantized("glm4_moe", name)
    device = torch.device("cuda:0" if pytestconfig.getoption("--gpu") else "cpu")
    model = InlineModel(packed, TritonKernels(device, torch.float32), dtype="float32")
    got = all_logprobs(model, PROMPT[:4], max_tokens=5, max_model_len=64, max_seqs=2)
    torch.testing.assert_close(got, logprobs(plain, cpu)[:3], atol=1e-3, rtol=0)
    replace_failing_kernels(model.model, model.kernels, 16, pieces=(2, 1))
    assert model.kernels.invariant and not model.kernels.matmuls.one_tile


@full
@pytest.mark.parametrize("name", ["int8", "gptq sym 8", "gptq desc_act", "modelopt fp4"])
def test_two_ranks_a_kill_and_a_replay(published, quantized, cpu, name):
    option = "int8" if name == "int8" else None
    folder, plain = [published("glm4_moe")] * 2 if option else quantized("glm4_moe", name)
    options = {"quantization": option, "dtype": "float32"}
    with Rig(folder, tensor_parallel_size=2, spare_workers=False, **options) as rig:
        entries = rig.run([(PROMPT[:20], TokenParams(max_tokens=1, prompt_logprobs=503))])[0][0][2]
        wanted, streams = rig.run(JOBS), rig.submit(JOBS)
        rig.until(lambda: len(streams[-1].outputs) > 5)
        rig.signal(1, signal.SIGKILL)
        assert rig.finish(streams) == wanted
        (incident,) = rig.new_incidents()
        rig.manifest(incident)
    by_id = [sorted(zip(entry.top_ids, entry.top_logprobs, strict=True)) for entry in entries]
    one_rank = logprobs(plain, cpu, quantization=option)
    torch.testing.assert_close(torch.tensor(by_id)[..., 1], one_rank, atol=1e-3, rtol=0)
    assert_replays_cleanly(incident.dump)


@full
def test_integer_products_survive_a_kill_and_replay(published):
    assert_survives_a_kill_and_replays(published("glm4_moe"), quantization="int4")


def assert_survives_a_kill_and_replays(model, **options):
    with Rig(model, **options) as rig:
        wanted, streams = rig.run(JOBS), rig.submit(JOBS)
        rig.until(lambda: len(streams[-1].outputs) > 5)
        rig.signal(0, signal.SIGKILL)
        assert rig.finish(streams) == wanted
        (incident,) = rig.new_incidents()
        rig.manifest(incident)
    assert_replays_cleanly(incident.dump)


def assert_replays_cleanly(dump):
    command = [*LLMKIT, "replay", dump, "--json", "--repeat", "1"]
    report = json.loads(subprocess.run(command, capture_output=True, text=True).stdout)
    assert (report["verdict"], report["checksums_compared"] > 0) == ("clean", True)


@full
def test_quantizing_keeps_the_perplexity_of_a_trained_model(real_model):
    from transformers import AutoTokenizer

    pages = sorted((Path(__file__).parents[3] / "docs").glob("*.md"))[:8]
    texts = AutoTokenizer.from_pretrained(real_model)([page.read_text() for page in pages])
    prompts, perplexities = [ids[:768] for ids in texts["input_ids"]], []
    choices = [{"quantization": name} for name in (None, "int8", "fp8", "int4")]
    for options in [*choices, {"kv_cache_dtype": "fp8"}]:
        with LLM(real_model, max_model_len=1024, spare_workers=False, **options) as llm:
            perplexities.append(np.exp(-llmkit_logprobs(llm, prompts).mean()))
    print("perplexity in 16 bits, int8, FP8, int4 and with an FP8 cache:", *perplexities)
    for perplexity, bound in zip(perplexities[1:], (0.01, 0.03, 0.4, 0.03), strict=True):
        assert perplexity == pytest.approx(perplexities[0], rel=bound)
