"""Weights that do not match config.json are refused, and dummy weights need no file."""

import shutil

import numpy as np
import pytest

from llmkit import LLM
from llmkit.errors import ModelError
from tests.models.accuracy.reference import (
    llmkit_logprobs,
    load_transformers,
    transformers_logprobs,
)
from tests.support.checkpoints import build_checkpoint, edit_json

SMALL_CACHE = {"max_model_len": 128, "num_gpu_blocks_override": 16}
PROMPTS = [list(range(10, 60))]
UP = "model.layers.1.mlp.up_proj.weight"
BIAS = "model.layers.0.self_attn.k_proj.bias"
NORM = "model.norm.weight"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit_weights(folder, edit):
    """`edit` maps the tensors to their replacements, where None removes one."""
    from safetensors.torch import load, save_file

    path = folder / "model.safetensors"
    weights = load(path.read_bytes())
    edited = (weights | edit(weights)).items()
    save_file({name: w.contiguous().clone() for name, w in edited if w is not None}, path)


@pytest.mark.parametrize(
    ("name", "replace"),
    [
        pytest.param(UP, lambda weights: None, id="missing"),
        pytest.param(BIAS, lambda weights: weights[NORM][:48], id="unexpected"),
        pytest.param(UP, lambda weights: weights[UP].T, id="transposed"),
        pytest.param(
            NORM, lambda weights: weights[NORM][:1], id="broadcastable", marks=pytest.mark.full
        ),
        pytest.param("lm_head.weight", lambda weights: None, id="no head", marks=pytest.mark.full),
    ],
)
def test_a_wrong_weight_is_named_in_one_line(folder, capfd, name, replace):
    edit_weights(folder, lambda weights: {name: replace(weights)})
    with pytest.raises(ModelError) as caught, LLM(str(folder), **SMALL_CACHE):
        pass
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)
    assert "Traceback" not in capfd.readouterr().err


def test_redundant_tensors_of_older_checkpoints_are_accepted(tmp_path):
    """Those saved RoPE's frequencies, and a head that is tied to the embeddings."""
    build_checkpoint(tmp_path, tie_word_embeddings=True)
    reference = load_transformers(tmp_path, "float32")
    expected = transformers_logprobs(reference, PROMPTS)
    edit_weights(
        tmp_path,
        lambda weights: {
            "lm_head.weight": weights["model.embed_tokens.weight"],
            "model.layers.0.self_attn.rotary_emb.inv_freq": reference.model.rotary_emb.inv_freq,
        },
    )
    with LLM(str(tmp_path), dtype="float32", **SMALL_CACHE) as llm:
        assert np.abs(llmkit_logprobs(llm, PROMPTS) - expected).max() <= 1e-3


def test_a_stored_head_is_used_though_the_config_calls_it_tied(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    reference = load_transformers(folder, "float32")
    assert not reference.lm_head.weight.equal(reference.model.embed_tokens.weight)
    expected = transformers_logprobs(reference, PROMPTS)
    with LLM(str(folder), dtype="float32", **SMALL_CACHE) as llm:
        assert np.abs(llmkit_logprobs(llm, PROMPTS) - expected).max() <= 1e-3


def dummy_logprobs(folder, **options):
    with LLM(str(folder), load_format="dummy", **SMALL_CACHE, **options) as llm:
        return llmkit_logprobs(llm, PROMPTS)


def test_dummy_weights_need_no_file(folder):
    (folder / "model.safetensors").unlink()
    logprobs = dummy_logprobs(folder)
    assert np.isfinite(logprobs).all()
    assert len(set(logprobs)) > 1


@pytest.mark.full
def test_dummy_weights_follow_the_seed(tiny_model):
    first, again, other = (dummy_logprobs(tiny_model, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
