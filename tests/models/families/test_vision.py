"""Each vision model against transformers, and the same bits however a request is scheduled."""

import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from llmkit.config.engine import CacheConfig
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.sizing import image_limits
from llmkit.errors import ModelError
from llmkit.kernels.cpu import CpuKernels
from llmkit.kernels.reference import ReferenceKernels
from tests.support.draft_heads import AlwaysDrafts, build_with_mtp
from tests.support.inline import InlineModel
from tests.support.vision import (
    IMAGE,
    VISION_MODELS,
    image_prompt,
    random_crop,
    reference_logprobs,
    two_images,
)

SPECIAL = dict.fromkeys(range(IMAGE, IMAGE + 5), -1e4)  # transformers takes these for images


def request(prompt, name="r", **params):
    params = TokenParams(**{"max_tokens": 6, "logit_bias": SPECIAL} | params)
    return Request(name, prompt, params, crops=getattr(prompt, "crops", ()))


def assert_matches_transformers(folder, name, model, prompt, new_tokens, **sizes):
    asked = request(prompt, max_tokens=new_tokens, logprobs=5, prompt_logprobs=5)
    model.run([asked], **sizes)
    found = model.outputs[0].prompt_logprobs + [each.logprobs for each in model.outputs]
    wanted = reference_logprobs(folder, name, list(asked.tokens), [c.crop for c in prompt.crops])
    assert len(found) == len(asked.tokens) - 1
    got = torch.tensor([each.top_logprobs for each in found])
    ids = torch.tensor([each.top_ids for each in found])
    torch.testing.assert_close(got, wanted.gather(1, ids), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", VISION_MODELS)
def test_logprobs_are_those_of_transformers(vision_model, name):
    folder = vision_model(name)
    for kernels in (CpuKernels(threads=2), ReferenceKernels(torch.device("cpu"))):
        model = InlineModel(folder, kernels, dtype="float32")
        prompt = two_images(name, model.model.spec.vision)
        assert_matches_transformers(folder, name, model, prompt, 6, max_span=56)


def test_experts_load_transposed_as_qwen_publishes_them(vision_model, tmp_path):
    saved = vision_model("qwen3_vl_moe")
    file = shutil.copytree(saved, tmp_path / "published") / "model.safetensors"
    tensors = {n: t.mT.contiguous() if ".experts." in n else t for n, t in load_file(file).items()}
    save_file(tensors, file)
    model = InlineModel(file.parent, CpuKernels(threads=2), dtype="float32")
    prompt = two_images("qwen3_vl_moe", model.model.spec.vision)
    assert_matches_transformers(saved, "qwen3_vl_moe", model, prompt, 1)


@pytest.mark.full
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3_vl"])
def test_logprobs_on_the_triton_kernels(vision_model, name, pytestconfig):
    from llmkit.kernels.triton import TritonKernels

    device = torch.device("cuda:0" if pytestconfig.getoption("--gpu") else "cpu")
    model = InlineModel(vision_model(name), TritonKernels(device, torch.float32), dtype="float32")
    size = {"gemma3": (48, 48), "gemma4": (24, 36), "qwen3_vl": (16, 24)}[name]
    prompt = image_prompt(model.model.spec.vision, 1, random_crop(*size, 0), 1)
    sizes = {"max_tokens": 48, "max_model_len": 64, "max_seqs": 1, "eager": True}
    assert_matches_transformers(vision_model(name), name, model, prompt, 2, **sizes)


def test_a_checkpoint_with_part_of_an_encoder_serves_text_or_names_the_flag(
    vision_model, tmp_path, caplog
):
    file = shutil.copytree(vision_model("gemma3"), tmp_path / "copy") / "model.safetensors"
    tensors, kernels = (
        {name: t.clone() for name, t in load_file(file).items()},
        CpuKernels(threads=1),
    )
    save_file({n: t for n, t in tensors.items() if "vision_tower" not in n}, file)
    assert InlineModel(file.parent, kernels).model.spec.vision is None
    assert "lacks the weights of its vision encoder" in caplog.text
    save_file({n: t for n, t in tensors.items() if "post_layernorm" not in n}, file)
    with pytest.raises(ModelError, match="which --language-model-only skips"):
        InlineModel(file.parent, kernels)
    assert InlineModel(file.parent, kernels, language_model_only=True).model.vision is None


def test_qwen3_5_has_no_deepstack_whatever_its_config_lists(vision_model):
    overrides = {"vision_config": {"deepstack_visual_indexes": [0]}}
    model = InlineModel(vision_model("qwen3_5"), CpuKernels(threads=1), hf_overrides=overrides)
    assert model.model.spec.vision.deepstack == ()


def test_an_mtp_head_drafts_after_an_image_and_changes_no_bit(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("qwen3_5"), tmp_path / "both")
    with_head = load_file(build_with_mtp(tmp_path, "qwen3_5")[0] / "model.safetensors")
    head = {name: tensor for name, tensor in with_head.items() if name.startswith("mtp.")}
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
    options = {
        "hf_overrides": {"mtp_num_hidden_layers": 1},
        "speculative_config": {"method": "mtp"},
    }
    model = InlineModel(folder, CpuKernels(threads=2), **options)
    prompt = two_images("qwen3_5", model.model.spec.vision)
    params = {"max_tokens": 30, "temperature": 1.0, "logit_bias": dict.fromkeys([18, 24], 30.0)}
    InlineModel(folder, model.kernels).run([plain := request(prompt, **params)])
    slow = replace(image_limits(CacheConfig(), model.model.spec), token_cost=1.0)
    sizes = {"max_tokens": 32, "max_model_len": 136, "images": slow, "depth": 1}
    scheduler = model.run([drafted := request(prompt, **params)], proposer=AlwaysDrafts(3), **sizes)
    assert (drafted.tokens, drafted.checksums) == (plain.tokens, plain.checksums)
    assert sum(scheduler.counters.accepted_by_position) > 3
    assert any(not step.lengths.any() for step in model.steps)


@pytest.mark.parametrize("name", VISION_MODELS)
def test_no_bit_depends_on_the_batch_the_chunks_or_the_caches(vision_model, name):
    model = InlineModel(vision_model(name), CpuKernels(threads=2))
    spec = model.model.spec
    prompts = [two_images(name, spec.vision, seed) for seed in range(2)] + [list(range(3, 40))]

    def fresh(suffix=""):
        return [request(p, f"{n}{suffix}", max_tokens=40) for n, p in enumerate(prompts)]

    def trace(requests):
        return [(list(each.tokens), list(each.checksums)) for each in requests]

    alone = fresh()
    model.run(*[[each] for each in alone], prefix_caching=False)
    wanted = trace(alone)
    assert wanted[0][1][0] != wanted[1][1][0]  # the same tokens, with other pixels

    model.run(first := fresh(), again := fresh("again"), max_tokens=64, max_span=53)
    assert trace(first) == trace(again) == wanted
    assert [each.cached_tokens for each in first] == [0, 0, 0]
    assert again[0].cached_tokens > prompts[0].crops[0].end

    no_room = replace(image_limits(CacheConfig(), spec), cache_tokens=0, token_cost=1.0)
    scheduler = model.run(tight := fresh(), num_blocks=14, max_tokens=55, images=no_room)
    assert trace(tight) == wanted
    assert any(not step.lengths.all() for step in model.steps)  # some only ran the encoder
    assert scheduler.counters.preemptions or len(scheduler.limits.windows) > 1
