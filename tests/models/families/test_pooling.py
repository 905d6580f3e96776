"""Encoders and pooling decoders against transformers, and alone against in a batch."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from llmkit.engine.request import TokenParams
from llmkit.kernels.cpu import CpuKernels
from llmkit.kernels.reference import ReferenceKernels
from tests.support.checkpoints import build_checkpoint
from tests.support.encoders import ENCODER_FAMILIES, MAX_LENGTH, build_classifier, build_embedder
from tests.support.inline import InlineModel
from tests.support.pooling import bits, pool_inline, pooling_job

JOBS = [pooling_job(length) for length in (1, 2, 17, 40, MAX_LENGTH)]
# Token 1 is RoBERTa's padding, which takes no position.
JOBS += [([5, 1, 6, 1, 7], TokenParams(max_tokens=0, pooling="prompt"))]
POOL = {
    "cls": lambda states: states[0],
    "mean": lambda states: states.mean(0),
    "max": lambda states: states.amax(0),
    "lasttoken": lambda states: states[-1],
}


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=2)


@torch.inference_mode()
def outputs_of(model, jobs):
    for prompt, params in jobs:
        inputs = {"input_ids": torch.tensor([prompt])}
        if params.second_segment:
            is_second = torch.arange(len(prompt)) >= params.second_segment
            inputs["token_type_ids"] = is_second[None].long()
        yield model(**inputs)[0][0]


def check(inline, jobs, wanted, tolerance=2e-5):
    together = pool_inline(inline, jobs)
    for got, right in zip(together, wanted, strict=True):
        assert got.shape == right.shape
        np.testing.assert_allclose(got, right, atol=tolerance, rtol=tolerance)
    if inline.kernels.invariant:
        assert bits(pool_inline(inline, *([job] for job in jobs))) == bits(together)


@pytest.mark.parametrize(
    "model_type, mode, overrides",
    [
        ("bert", "mean", {}),
        ("bert", "lasttoken", {"hidden_act": "relu"}),
        ("roberta", "cls", {"hidden_act": "gelu_new"}),
        ("xlm-roberta", "max", {}),
        ("qwen3", "lasttoken", {}),
        ("llama", "mean", {}),
    ],
)
def test_embeddings_match_transformers(cpu, tmp_path, model_type, mode, overrides):
    build_embedder(tmp_path, model_type=model_type, mode=mode, dense=(50, 19), **overrides)
    jobs = [*JOBS, pooling_job(30, pooling="tokens"), pooling_job(1, pooling="tokens")]
    states = outputs_of(transformers.AutoModel.from_pretrained(tmp_path), jobs)
    wanted = [
        each if params.pooling == "tokens" else POOL[mode](each)
        for each, (_, params) in zip(states, jobs, strict=True)
    ]
    for module in ("2_Dense", "3_Dense"):
        dense = load_file(tmp_path / module / "model.safetensors")
        wanted = [(x @ dense["linear.weight"].T + dense["linear.bias"]).tanh() for x in wanted]
    for kernels in (cpu, ReferenceKernels(torch.device("cpu"))):
        check(InlineModel(tmp_path, kernels, dtype="float32"), jobs, wanted)


@pytest.mark.parametrize("model_type", [*ENCODER_FAMILIES, "qwen3"])
def test_classifiers_match_transformers(cpu, tmp_path, model_type):
    build_classifier(tmp_path, model_type=model_type)
    jobs = JOBS + [pooling_job(30, second_segment=11)] * (model_type == "bert")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    check(InlineModel(tmp_path, cpu, dtype="float32"), jobs, outputs_of(model, jobs))
    states = outputs_of(model.base_model, jobs)
    wanted = [each[-1 if model_type == "qwen3" else 0] for each in states]
    check(InlineModel(tmp_path, cpu, dtype="float32", convert="embed"), jobs, wanted)


@pytest.mark.parametrize("dtype, tolerance", [("float16", 1e-2), ("bfloat16", 8e-2)])
def test_an_encoder_runs_in_16_bits(cpu, tmp_path, dtype, tolerance):
    build_classifier(tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    check(InlineModel(tmp_path, cpu, dtype=dtype), JOBS, outputs_of(model, JOBS), tolerance)


def test_the_names_and_buffers_of_old_checkpoints_load(cpu, tmp_path):
    wanted = pool_inline(InlineModel(build_embedder(tmp_path), cpu), JOBS)
    weights = {"embeddings.position_ids": torch.arange(MAX_LENGTH)[None]}
    for name, weight in load_file(tmp_path / "model.safetensors").items():
        old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        weights[f"bert.{old}"] = weight
    save_file(weights | {"cls.predictions.bias": torch.zeros(3)}, tmp_path / "model.safetensors")
    assert bits(pool_inline(InlineModel(tmp_path, cpu), JOBS)) == bits(wanted)


@pytest.mark.parametrize("tied", [False, True])
def test_a_reranker_scores_with_the_logits_of_two_tokens(cpu, tmp_path, tied):
    build_checkpoint(tmp_path, model_type="qwen3", head_dim=16, tie_word_embeddings=tied)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path).convert_tokens_to_ids(["n", "y"])
    logits = [each[-1, ids] for each in outputs_of(model, JOBS)]
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["n", "y"],
    }
    for more, wanted in (
        ({"is_original_qwen3_reranker": True}, [each.diff() for each in logits]),
        ({"method": "no_post_processing"}, logits),
    ):
        inline = InlineModel(tmp_path, cpu, dtype="float32", hf_overrides=overrides | more)
        check(inline, JOBS, wanted)


def test_a_decoder_has_the_same_bits_in_chunks_and_after_a_prefix_hit(cpu, tmp_path):
    inline = InlineModel(build_embedder(tmp_path, model_type="qwen3", mode="lasttoken"), cpu)
    jobs = [pooling_job(65), pooling_job(70, pooling="tokens")]
    whole = pool_inline(inline, jobs)
    assert bits(pool_inline(inline, jobs, jobs, max_span=8)) == bits(whole * 2)
    assert sorted(output.cached_tokens for output in inline.outputs) == [0, 0, 0, 64]
