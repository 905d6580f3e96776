"""Every variant of the Llama family agrees with transformers, on every back end."""

import numpy as np
import pytest

from llmkit import LLM
from tests.models.accuracy.reference import (
    llmkit_greedy,
    llmkit_logprobs,
    load_transformers,
    transformers_greedy,
    transformers_logprobs,
)
from tests.support.checkpoints import TINY_LLAMA, build_checkpoint, edit_json

TOLERANCE = 1e-3
NEW_TOKENS = 20
SMALL_CACHE = {"max_model_len": 512, "num_gpu_blocks_override": 64}
PROMPTS = [
    np.random.default_rng(length).integers(TINY_LLAMA["vocab_size"], size=length).tolist()
    for length in (1, 16, 37, 300)
]

# The short original length puts frequencies in all three of its bands.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
FEATURES = {
    "plain": {},
    "sharded": {"shard": True},
    "float16": {"dtype": "float16"},
    "float32": {"dtype": "float32"},
    "llama3_rope": {"rope_parameters": LLAMA3_ROPE},
    "linear_rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}},
    "tied": {"tie_word_embeddings": True},
    "attention_bias": {"attention_bias": True},
    "mlp_bias": {"mlp_bias": True},
    "mha": {"num_key_value_heads": 6},
    "mqa": {"num_key_value_heads": 1},
    "head_dim_22": {"head_dim": 22},
    "head_dim_128": {"head_dim": 128},
    "odd_sizes": {"hidden_size": 102, "intermediate_size": 131, "head_dim": 18},
    "large_eps": {"rms_norm_eps": 0.1},
}
# Two engine starts cover every feature. The full matrix also tests them separately.
MIXES = [
    "sharded+float16+llama3_rope+attention_bias+mqa+head_dim_22",
    "float32+linear_rope+tied+mlp_bias+mha+odd_sizes+large_eps",
]
VARIANTS = [*MIXES, *(pytest.param(name, marks=pytest.mark.full) for name in FEATURES)]


def build(folder, variant):
    options = {key: value for name in variant.split("+") for key, value in FEATURES[name].items()}
    return build_checkpoint(folder, **options)


@pytest.mark.parametrize("kernels", ["cpu", pytest.param("reference", marks=pytest.mark.full)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_agrees(tmp_path, variant, kernels):
    reference = load_transformers(build(tmp_path, variant), "float32")
    with LLM(str(tmp_path), dtype="float32", kernels=kernels, **SMALL_CACHE) as llm:
        tokens = llmkit_greedy(llm, PROMPTS, NEW_TOKENS)
        errors = np.abs(llmkit_logprobs(llm, PROMPTS) - transformers_logprobs(reference, PROMPTS))
    print(f"largest error {errors.max():.1e}")
    assert errors.max() <= TOLERANCE
    assert tokens == transformers_greedy(reference, PROMPTS, NEW_TOKENS)


@pytest.mark.parametrize("kernels", ["cpu", pytest.param("reference", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("variant", "option", "runs_as"),
    [
        (MIXES[0], "auto", "float16"),
        (MIXES[1], "bfloat16", "bfloat16"),
        pytest.param("plain", "auto", "bfloat16", marks=pytest.mark.full),
        pytest.param("plain", "float16", "float16", marks=pytest.mark.full),
        pytest.param("float32", "auto", "bfloat16", marks=pytest.mark.full),
    ],
)
def test_16_bits_are_as_close_as_in_transformers(tmp_path, variant, option, runs_as, kernels):
    exact = transformers_logprobs(load_transformers(build(tmp_path, variant), "float32"), PROMPTS)
    theirs = np.abs(transformers_logprobs(load_transformers(tmp_path, runs_as), PROMPTS) - exact)
    with LLM(str(tmp_path), dtype=option, kernels=kernels, **SMALL_CACHE) as llm:
        ours = np.abs(llmkit_logprobs(llm, PROMPTS) - exact)
    print(f"mean error: llmkit {ours.mean():.1e}, transformers {theirs.mean():.1e}")
    assert ours.mean() <= theirs.mean()


@pytest.mark.parametrize(
    ("feature", "without"),
    [
        ("llama3_rope", {"rope_parameters": {"rope_type": "default", "rope_theta": 50_000.0}}),
        ("linear_rope", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
        ("attention_bias", {"attention_bias": False}),
        ("mlp_bias", {"mlp_bias": False}),
        ("large_eps", {"rms_norm_eps": 1e-5}),
    ],
)
def test_control_ignoring_a_feature_would_be_seen(tmp_path, feature, without):
    right = transformers_logprobs(load_transformers(build(tmp_path, feature), "float32"), PROMPTS)
    edit_json(tmp_path / "config.json", **without)
    wrong = transformers_logprobs(load_transformers(tmp_path, "float32"), PROMPTS)
    assert np.abs(right - wrong).max() > 100 * TOLERANCE
