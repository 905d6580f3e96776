"""Quantized weights and the FP8 KV cache, in DeepSeek's latent attention and in Gemma 4."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from llmkit.kernels.cpu import CpuKernels
from tests.models.accuracy.test_loading import edit_weights
from tests.models.quantization.packers import quantize_checkpoint
from tests.models.quantization.test_models import REFERENCE, logprobs, matrices
from tests.support.families import build_family

full = pytest.mark.full
FP8 = {"kv_cache_dtype": "fp8"}
LINEAR = r"_proj(_with_mqa)?(\.weight)?$"
# AWQ needs multiples of eight outputs, and of a group's inputs.
SIZES = {
    "deepseek_v3": {
        "moe_intermediate_size": 48,
        "q_lora_rank": 48,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,
    },
    "gemma4": {"moe_intermediate_size": 48},
}
GEMMA_LAYERS = "model.language_model.layers"


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=2)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def build(family):
        return build_family(tmp_path_factory.mktemp(family), family, **SIZES.get(family, {}))[1]

    return build


def assert_as_dequantized(packed, plain, cpu):
    wanted = logprobs(plain, cpu)
    for kernels in (cpu, REFERENCE):
        torch.testing.assert_close(logprobs(packed, kernels), wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["fp8", "awq", pytest.param("compressed", marks=full)])
def test_a_quantized_deepseek(built, tmp_path, cpu, name):
    packed, plain = quantize_checkpoint(built("deepseek_v3"), tmp_path, name, LINEAR)
    stored = load_file(packed / "model.safetensors")
    assert any("kv_b_proj" in key and "scale" in key for key in stored)
    assert_as_dequantized(packed, plain, cpu)
    got, wanted = (matrices(folder, 1, 2, dtype="float32")[0] for folder in (packed, plain))
    key = "model.layers.0.self_attn.kv_b_proj"
    assert torch.equal(got[key].data, wanted[key].data)
    assert got["model.layers.0.self_attn.kv_a_proj_with_mqa"].groups


def with_separate_experts(source, folder, prefix):
    """Quantizers replace Gemma 4's two stacks with three linear layers for each expert."""
    path = shutil.copytree(source, folder) / "model.safetensors"
    tensors = load_file(path)
    for layer in (f"{GEMMA_LAYERS}.0", f"{GEMMA_LAYERS}.1"):
        gate, up = tensors.pop(f"{layer}.experts.gate_up_proj").chunk(2, dim=1)
        stacks = {"gate": gate, "up": up, "down": tensors.pop(f"{layer}.experts.down_proj")}
        for part, stack in stacks.items():
            for index, weight in enumerate(stack):
                tensors[f"{layer}.{prefix}.{index}.{part}_proj.weight"] = weight.clone()
    save_file(tensors, path)
    return folder


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("fp8", None),
        ("compressed", "experts"),
        pytest.param("awq", "moe.experts", marks=full),
        pytest.param("modelopt fp4", "experts", marks=full),
    ],
)
def test_a_quantized_gemma_4(built, tmp_path, cpu, name, prefix):
    source = built("gemma4")
    if prefix:
        source = with_separate_experts(source, tmp_path / "separate", prefix)
    packed, plain = quantize_checkpoint(source, tmp_path, name, LINEAR)
    assert_as_dequantized(packed, plain, cpu)
    assert matrices(packed)[0]["model.layers.1.mlp.experts.gate_up_proj"].groups


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4", "gemma4_small"])
def test_an_fp8_cache_changes_the_logprobs_a_little(built, cpu, family):
    exact, got = logprobs(built(family), cpu), logprobs(built(family), cpu, **FP8)
    assert 0 < (got - exact).abs().mean() < 0.3 * exact.std()
    assert (logprobs(built(family), REFERENCE, **FP8) - got).abs().mean() < 0.01


def with_scales(source, folder, scales):
    shutil.copytree(source, folder)
    edit_weights(folder, lambda weights: {name: torch.tensor(s) for name, s in scales.items()})
    return folder


def test_a_layer_that_shares_a_cache_has_the_writer_s_scales(built, tmp_path, cpu):
    """A power of two changes the rounding only of the smallest values."""
    source, scales = built("gemma4_small"), {}
    for layer, scale in enumerate([1.0, 0.25, 0.25, 8.0]):  # layers 3 and 4 read those of 1 and 2
        scales |= {f"{GEMMA_LAYERS}.{layer}.self_attn.{part}_scale": scale for part in "kv"}
    got = logprobs(with_scales(source, tmp_path / "scaled", scales), cpu, **FP8)
    assert 0 < (got - logprobs(source, cpu, **FP8)).abs().mean() < 0.05


def test_a_latent_has_only_the_scale_of_keys(built, tmp_path, cpu):
    def run(keys, values):
        layer = "model.layers.0.self_attn"
        scales = {f"{layer}.k_scale": keys, f"{layer}.v_scale": values}
        folder = with_scales(built("deepseek_v3"), tmp_path / f"{keys}-{values}", scales)
        return logprobs(folder, cpu, **FP8)

    got, exact = run(0.3, 7.0), logprobs(built("deepseek_v3"), cpu)
    assert torch.equal(got, run(0.3, 0.3)) and not torch.equal(got, run(7.0, 7.0))
    assert (got - exact).abs().mean() < 0.3 * exact.std()
