"""--kv-cache-dtype fp8, from each back end's rounding to a recovery and a replay."""

import json
import shutil
import signal

import pytest
import torch

from llmkit.checkpoint import footprint
from llmkit.checkpoint.config_json import read_spec
from llmkit.checkpoint.sharding import shard_of
from llmkit.config.engine import ModelConfig
from llmkit.engine.worker import launched
from llmkit.engine.worker.tracing import TracingKernels
from llmkit.errors import ConfigError, ModelError
from llmkit.kernels.cpu import CpuKernels
from llmkit.kernels.operands import Batch
from llmkit.kernels.reference import ReferenceKernels
from tests.models.accuracy.test_loading import edit_weights
from tests.models.families.test_every_family import PROMPT, all_logprobs, requests, trace
from tests.models.quantization.packers import compressed, modelopt
from tests.models.quantization.test_config import MODEL
from tests.models.quantization.test_models import assert_replays_cleanly
from tests.support.checksums import check_partial_blocks
from tests.support.inline import InlineModel
from tests.support.kernels import AttentionCase, ints, new_cache
from tests.support.rig import JOBS, Rig

FP8 = {"kv_cache_dtype": "fp8"}
SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=2)


@pytest.fixture(params=["cpu", "triton"])
def kernels(request, cpu):
    if request.param == "cpu":
        yield cpu
        return
    pytest.importorskip("triton")
    from llmkit.kernels.triton import TritonKernels

    with torch.device("cuda:0" if request.config.getoption("--gpu") else "cpu") as device:
        yield TritonKernels(device, torch.float16)


@pytest.mark.parametrize("largest", [448, 1e4])
def test_every_value_is_rounded_as_pytorch_rounds_it(kernels, largest):
    numbers = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (numbers[1:] + numbers[:-1]) / 2
    row = torch.cat([numbers, ties, ties * 0.999, ties * 1.001, torch.tensor([largest] * 7)])
    qkv = torch.cat([row, row, -row]).to(kernels.activation_dtype)[None]
    cache, zero = new_cache(kernels, 1, 16, 1, len(row), torch.uint8), ints([0])
    batch = Batch(zero, zero, zero, zero, zero[None], ints([0, 1]))

    kernels.rope_and_cache(qkv, torch.tensor([[1.0, 0.0]]), batch, cache, None)

    got = torch.cat([part[0, 0, 0] for part in kernels.unpack_cache(cache, zero)])
    wanted = qkv[0, len(row) :].clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(got.view(torch.float8_e4m3fn).float(), wanted.float())
    assert cache.clipped.item() == (largest > 448)


def test_attention_applies_the_scales_and_is_the_same_in_any_chunks(kernels):
    extras = {"scales": (0.03, 7.0), "activations": kernels.activation_dtype}
    real = kernels.device.type == "cuda"
    shape = ([700, 40] if real else [270, 3], 1, 2, 128 if real else 18, 16, torch.uint8, extras)
    scene = AttentionCase(kernels, *shape)
    whole = scene.at_once()
    wanted = AttentionCase(ReferenceKernels(kernels.device), *shape).at_once()
    assert (whole - wanted).float().norm() < 0.01 * wanted.float().norm()
    assert torch.equal(scene.step([(0, range(269, 270))]), whole[269:270])
    assert torch.equal(scene.step([(0, range(250, 260))]), whole[250:260])


def test_the_checksums_of_a_partial_block(kernels):
    check_partial_blocks(kernels, torch.uint8, 10, 16)


@pytest.mark.parametrize(
    ("declared", "option", "is_fp8"),
    [
        (None, "auto", False),
        (None, "fp8_e4m3", True),
        (modelopt("FP8", "FP8"), "auto", True),
        (modelopt(None, "FP8"), "auto", True),
        (modelopt("FP8", "FP8"), "bfloat16", False),
        (modelopt("NVFP4", "none"), "auto", False),
        (modelopt("NVFP4", "NVFP4"), "bfloat16", False),
        ({"quant_method": "fp8", "kv_cache_scheme": "static"}, "auto", False),
        ({"quant_method": "fp8", "kv_cache_scheme": "static"}, "fp8", True),
        (compressed() | {"kv_cache_scheme": SCHEME}, "auto", True),
        (
            compressed() | {"kv_cache_scheme": SCHEME, "config_groups": {"attention": {}}},
            "auto",
            True,
        ),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": SCHEME}, "auto", True),
    ],
)
def test_the_option_or_else_the_checkpoint_decides(tmp_path, declared, option, is_fp8):
    (tmp_path / "config.json").write_text(json.dumps(MODEL | {"quantization_config": declared}))
    spec = read_spec(tmp_path, ModelConfig(model="", kv_cache_dtype=option))
    values = 2 * spec.num_layers * spec.num_kv_heads * spec.head_dim
    assert footprint.token_bytes(spec, shard_of(spec, 0, 1)) == values * (1 if is_fp8 else 2)


def test_a_16_bit_cache_has_the_models_type(tiny_model):
    with pytest.raises(ConfigError, match="is float16, and the model runs in bfloat16"):
        read_spec(tiny_model, ModelConfig(model="", kv_cache_dtype="float16"))


def test_float32_can_turn_a_declared_fp8_cache_off(tmp_path):
    declared = {"quantization_config": modelopt("FP8", "FP8")}
    (tmp_path / "config.json").write_text(json.dumps(MODEL | declared))
    options = ModelConfig(model="", dtype="float32", kv_cache_dtype="float32")
    assert read_spec(tmp_path, options).precision == "fp8"
    assert read_spec(tmp_path, ModelConfig(model="")).precision == "fp8 with an FP8 KV cache"


def with_large_values(source, folder, scales):
    """Make the first layer's values 2,048 times as large, with no effect on the logits."""
    layer = "model.layers.0.self_attn"
    shutil.copytree(source, folder)
    edit_weights(
        folder,
        lambda weights: {
            f"{layer}.v_proj.weight": weights[f"{layer}.v_proj.weight"] * 2048,
            f"{layer}.o_proj.weight": weights[f"{layer}.o_proj.weight"] / 2048,
            **{f"{layer}.{name}": torch.tensor(scale) for name, scale in scales.items()},
        },
    )
    return folder


@pytest.mark.parametrize(
    "scales",
    [{"k_scale": [1.0], "v_scale": [2048.0]}, {"v_proj.v_scale": 2048.0, "q_scale": 3.0}, {}],
    ids=["compressed-tensors", "modelopt", "none"],
)
def test_scales_are_used_and_clipping_is_reported_once(tiny_model, tmp_path, cpu, caplog, scales):
    launched._warn_of_clipping.cache_clear()
    folder = with_large_values(tiny_model, tmp_path / "model", scales)
    wanted, got = (
        all_logprobs(InlineModel(f, cpu, **FP8), PROMPT[:20]) for f in (tiny_model, folder)
    )
    assert torch.equal(got, wanted) == bool(scales)
    assert caplog.text.count("too large for the FP8 KV cache") == (not scales)
    plain = (all_logprobs(InlineModel(f, cpu), PROMPT[:20]) for f in (tiny_model, folder))
    assert torch.equal(*plain), "a 16-bit cache has no use for the scales"


@pytest.mark.parametrize(("scale", "cause"), [(0.0, "is 0.0"), ([1.0, 2.0], "is 2 numbers")])
def test_a_bad_scale_is_named(tiny_model, tmp_path, cpu, scale, cause):
    folder = with_large_values(tiny_model, tmp_path / "model", {"k_scale": scale})
    with pytest.raises(ModelError, match=f"k_scale' must be one positive number, and {cause}"):
        InlineModel(folder, cpu, **FP8)
    assert all_logprobs(InlineModel(folder, cpu), PROMPT[:3]).isfinite().all()


def test_batch_invariance_and_a_trace(published, cpu):
    folder, alone = published("qwen3_5_moe"), requests()
    InlineModel(folder, CpuKernels(threads=1), **FP8).run(*([r] for r in alone), depth=1)
    (model := InlineModel(folder, cpu, **FP8)).run(together := requests(), max_tokens=50)
    assert trace(together) == trace(alone)
    wanted = all_logprobs(model, PROMPT[:9])
    assert not torch.equal(wanted, all_logprobs(InlineModel(folder, cpu), PROMPT[:9]))
    model.kernels = TracingKernels(cpu)
    assert torch.equal(all_logprobs(model, PROMPT[:9], eager=True), wanted)


@pytest.mark.full
def test_a_tier_a_kill_and_a_replay(tiny_model, tmp_path, caplog):
    folder = with_large_values(tiny_model, tmp_path / "model", {"v_scale": 2048.0})
    with Rig(folder, spare_workers=False) as rig:
        root = rig.engine.replicas[0].hash_root
    with Rig(folder, kv_offloading_size=0.1, **FP8) as rig:
        assert rig.engine.replicas[0].hash_root != root
        wanted = rig.run(JOBS, "shared")
        rig.flush()
        rig.forget()
        assert rig.run(JOBS, "shared") == wanted
        assert rig.counters.tier_hits
        streams = rig.submit(JOBS)
        rig.until(lambda: len(streams[-1].outputs) > 5)
        rig.signal(0, signal.SIGKILL)
        assert rig.finish(streams) == wanted
        (incident,) = rig.new_incidents()
        rig.manifest(incident)
    assert "not kept" not in caplog.text and "damaged" not in caplog.text
    assert_replays_cleanly(incident.dump)
