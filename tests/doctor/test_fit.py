"""`llmkit doctor --model` predicts whether a server would start, and the size of its cache."""

import json
import subprocess

import pytest

from llmkit.checkpoint.footprint import parameter_count
from llmkit.checkpoint.shapes import SHAPES
from llmkit.checkpoint.sharding import shard_of
from llmkit.config.engine import EngineConfig
from llmkit.doctor.fit import check_fit
from llmkit.errors import ConfigError
from tests.support.families import build_family
from tests.support.rig import Rig
from tests.support.servers import LLMKIT

GIB = 2**30
LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def large(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    return tmp_path


def plan(model, memory=None, **options):
    return check_fit(EngineConfig.from_options({"model": str(model), **options}), memory)


def doctor(*flags):
    return subprocess.run([*LLMKIT, "doctor", *map(str, flags)], capture_output=True, text=True)


def test_adapter_slots_count_with_the_weights(large):
    lora = {"enable_lora": True, "max_loras": 4, "lora_target_modules": ["o_proj"]}
    (base, _), (fit, checks) = (plan(large, 200 * GIB, **options) for options in ({}, lora))
    assert fit.weight_bytes - base.weight_bytes == 4 * 80 * 16 * (8192 + 8192) * 2
    assert fit.cache_bytes < base.cache_bytes
    assert "--max-loras 4" in str(checks[0])


@pytest.mark.parametrize(
    ("ranks", "statuses"), [(1, ["failed"]), (2, ["ok", "warning"]), (4, ["ok", "ok"])]
)
def test_a_large_model_is_planned_for_a_given_device_memory(large, ranks, statuses):
    fit, checks = plan(large, 80 * GIB, tensor_parallel_size=ranks)
    assert [check.status for check in checks] == statuses
    assert fit.weight_bytes == pytest.approx(2 * 70.55e9 / ranks, rel=1e-3)
    assert fit.cache_bytes == fit.cache_tokens * 320 * 1024 // ranks
    if fit.fits:
        assert 0.88 < (fit.weight_bytes + fit.cache_bytes) / (80 * GIB) < 0.92


def test_a_length_that_a_start_would_refuse_fails(large):
    fit, checks = plan(large, 80 * GIB, tensor_parallel_size=2, max_model_len=131072)
    assert not fit.fits and "fewer than --max-model-len" in checks[1].remedy


def write_draft(folder, **changes):
    (draft := folder / "draft").mkdir(exist_ok=True)
    (draft / "config.json").write_text(json.dumps(LLAMA_70B | {"num_hidden_layers": 8} | changes))
    return str(draft)


def test_a_draft_model_takes_weights_and_cache(large):
    draft = write_draft(large)
    alone, small = (plan(model, 80 * GIB, tensor_parallel_size=4)[0] for model in (large, draft))
    both, _ = plan(large, 80 * GIB, tensor_parallel_size=4, spec_model=draft)
    assert both.weight_bytes == alone.weight_bytes + small.weight_bytes
    assert both.cache_bytes == both.cache_tokens * (320 + 32) * 1024 // 4
    assert both.cache_bytes < alone.cache_bytes - small.weight_bytes
    assert plan(large, 80 * GIB, tensor_parallel_size=4, spec_method="ngram")[0] == alone


def test_a_draft_model_that_a_start_would_refuse(large):
    with pytest.raises(ConfigError, match="needs one stage"):
        plan(large, 80 * GIB, pipeline_parallel_size=4, spec_model=write_draft(large))
    with pytest.raises(ConfigError, match="same vocabulary"):
        plan(large, 80 * GIB, spec_model=write_draft(large, vocab_size=32000))


def test_the_visible_gpus_are_measured(large, monkeypatch):
    lines = ["0, GPU-aa, 1000, 81559, H100", "1, GPU-bb, 81000, 81559, H100"]
    lines += ["2, GPU-cc, 80000, 81559, H100"]
    (large / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo {x}\n" for x in lines))
    (large / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(large))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-c,1")
    fit, _ = plan(large, device="cuda", tensor_parallel_size=2)
    assert (fit.fits, fit.free_bytes, fit.device) == (True, 80000 * 2**20, "H100")
    with pytest.raises(ConfigError, match=r"shows 2\. .* --device-memory"):
        plan(large, device="cuda", tensor_parallel_size=4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert not plan(large, device="cuda", tensor_parallel_size=2)[0].fits
    assert plan(large, device="cuda:1", tensor_parallel_size=2)[0].fits


def test_the_command(large):
    result = doctor("--model", large, "--spec-model", large, "--device-memory", "80G", "--json")
    assert (result.returncode, json.loads(result.stdout)["model"]["fits"]) == (1, False)
    assert "--max-model-len needs --model" in doctor("--max-model-len", 9).stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"spec_method": "draft_model", "kv_cache_memory_bytes": "2M"}),
        ("qwen3_5_moe", {"tensor_parallel_size": 2, "kv_cache_memory_bytes": "2M"}),
    ],
)
def test_the_prediction_agrees_with_a_real_start(tmp_path, family, options):
    folder = build_family(tmp_path, family)[1]
    if "spec_method" in options:
        options = options | {"spec_model": str(folder)}
    fit, _ = plan(folder, **options)
    with Rig(folder, max_model_len=None, num_gpu_blocks_override=None, **options) as rig:
        limits = rig.engine.replicas[0].launcher.limits
    real = (limits.num_blocks * limits.block_size, limits.max_model_len, limits.max_seqs)
    assert (fit.cache_tokens, fit.max_model_len, fit.max_num_seqs) == real


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("llama-3.1-8b", 8),
        ("exaone-3.5-32b", 32),
        ("glm-4.5", 355),
        ("qwen3-235b-a22b", 235),
        ("qwen3.5-122b-a10b", 122),
        ("gemma-3-27b", 27),
        ("gpt-oss-120b", 117),
    ],
)
def test_the_shapes_have_their_published_sizes(name, billions):
    spec = SHAPES[name]
    assert parameter_count(spec, shard_of(spec, 0, 1)) == pytest.approx(billions * 1e9, rel=0.01)


def test_stages_divide_the_weights_and_replicas_do_not(large):
    whole, staged, copied = (
        plan(large, 400 * GIB, **layout)[0]
        for layout in ({}, {"pipeline_parallel_size": 2}, {"data_parallel_size": 2})
    )
    assert staged.weight_bytes == whole.weight_bytes // 2 == copied.weight_bytes // 2
    assert (staged.ranks, copied.ranks) == (2, 2) and staged.cache_tokens > 2 * whole.cache_tokens
