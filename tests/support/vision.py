"""Tiny vision models that transformers builds, prompts with images, and transformers' results."""

import importlib
import json
import random
from typing import NamedTuple

import numpy as np

from llmkit.engine.crops import Crop, place_crops
from tests.support.checkpoints import BOS_ID, EOS_ID, TINY_LLAMA, _build_tokenizer, randomise
from tests.support.families import EXPERTS, FAMILIES, GEMMA, GEMMA_4, SMALL_GEMMA_4

IMAGE, BEGIN, END, VIDEO, AUDIO = range(480, 485)
TEXT_TOKENS = range(3, IMAGE)

_SIGLIP = {
    "hidden_size": 40,
    "intermediate_size": 70,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 48,
    "patch_size": 4,
}
_QWEN_VISION = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": TINY_LLAMA["hidden_size"],
    "num_position_embeddings": 49,
}
_QWEN_IDS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": BEGIN,
    "vision_end_token_id": END,
}
_GEMMA_4_VISION = {
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "patch_size": 4,
    "position_embedding_size": 256,
}
_GEMMA_4_IDS = {
    "image_token_id": IMAGE,
    "boi_token_id": BEGIN,
    "eoi_token_id": END,
    "video_token_id": VIDEO,
    "audio_token_id": AUDIO,
}


class TinyVisionModel(NamedTuple):
    model_type: str
    text: dict
    vision: dict
    outer: dict
    processor: str  # its module and class in transformers
    settings: dict  # of the processor
    sizes: list  # of some crops, in pixels


def _qwen(model_type, text, vision, sections, rotary=1.0):
    rope = {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": rotary}
    rope |= {"mrope_section": sections, "mrope_interleaved": True}
    settings = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2}
    settings |= {"size": {"shortest_edge": 256, "longest_edge": 4096}}
    settings |= {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
    text = text | {"head_dim": 24, "rope_parameters": rope}
    sizes, processor = [(24, 72), (56, 40)], "qwen2_vl.Qwen2VL"
    return TinyVisionModel(
        model_type, text, _QWEN_VISION | vision, _QWEN_IDS, processor, settings, sizes
    )


def _gemma_4(text, vision):
    text, vision = text | {"pad_token_id": 0}, _GEMMA_4_VISION | vision
    settings, sizes = {"patch_size": 4, "max_soft_tokens": 70}, [(36, 108), (84, 60)]
    return TinyVisionModel("gemma4", text, vision, _GEMMA_4_IDS, "gemma4.Gemma4", settings, sizes)


_DEEPSTACK = {"deepstack_visual_indexes": [0, 1]}
VISION_MODELS = {
    "idefics3": TinyVisionModel(
        "idefics3",
        {"model_type": "llama"},
        _SIGLIP,
        {"image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": 0},
        "idefics3.Idefics3",
        {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}},
        [(48, 48)] * 2,
    ),
    "gemma3": TinyVisionModel(
        "gemma3",
        GEMMA | {"final_logit_softcapping": None},
        _SIGLIP | {"vision_use_head": False},
        {
            "image_token_index": IMAGE,
            "boi_token_index": BEGIN,
            "eoi_token_index": END,
            "mm_tokens_per_image": 36,
        },
        "gemma3.Gemma3",
        {"size": {"height": 48, "width": 48}},
        [(48, 48)] * 2,
    ),
    "gemma4": _gemma_4(GEMMA_4 | {"use_bidirectional_attention": "vision"}, {"standardize": True}),
    "gemma4_small": _gemma_4(SMALL_GEMMA_4, {"use_clipped_linears": True}),
    "qwen3_vl": _qwen("qwen3_vl", {"num_hidden_layers": 4}, _DEEPSTACK, [6, 3, 3]),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", EXPERTS, _DEEPSTACK, [6, 3, 3]),
    "qwen3_5": _qwen("qwen3_5", FAMILIES["qwen3_5"].overrides, {}, [2, 2, 2], 0.5),
    "qwen3_5_moe": _qwen("qwen3_5_moe", FAMILIES["qwen3_5_moe"].overrides, {}, [2, 2, 2], 0.5),
}


def image_processor(name):
    tiny = VISION_MODELS[name]
    package, stem = tiny.processor.split(".")
    module = f"transformers.models.{package}.image_processing_pil_{package}"
    return getattr(importlib.import_module(module), f"{stem}ImageProcessorPil")(**tiny.settings)


def build_vision_model(folder, name):
    """Save a random model with its tokenizer and its image processor's settings."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText
    from transformers.utils import logging

    logging.disable_progress_bar()
    tiny, ids = VISION_MODELS[name], {"bos_token_id": BOS_ID, "eos_token_id": EOS_ID}
    text = TINY_LLAMA | ids | {"pad_token_id": None} | tiny.text
    parts = json.loads(json.dumps({"text_config": text, "vision_config": tiny.vision}))
    tied = {"tie_word_embeddings": text["tie_word_embeddings"]}
    config = AutoConfig.for_model(tiny.model_type, **parts | tiny.outer | tied)
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForImageTextToText.from_config(config)
    randomise(model, 0)
    generator = torch.Generator().manual_seed(1)
    for key, buffer in model.named_buffers():
        if key.endswith(("std_scale", "std_bias", "put_max", "put_min")):
            buffer.uniform_(0.8, 1.6, generator=generator).mul_(-1 if "_min" in key else 1)
    for key, weight in model.named_parameters():
        if "patch_embed" in key and weight.dim() > 2:  # a convolution
            weight.data.normal_(0, weight[0].numel() ** -0.5, generator=generator)
    model.to(torch.bfloat16).save_pretrained(folder)
    _build_tokenizer(TINY_LLAMA["vocab_size"]).save_pretrained(folder)
    image_processor(name).save_pretrained(folder)
    return folder


class TokensWithCrops(list):
    """Token ids, with the `crops` that their image tokens stand for."""

    crops = ()


def random_crop(height, width, seed):
    return Crop.of(height, width, random.Random(seed).randbytes(3 * height * width))


def image_prompt(vision, *parts):
    """Each part is a crop, a list of tokens, or a number of random tokens."""
    prompt, crops = TokensWithCrops(), [part for part in parts if isinstance(part, Crop)]
    for index, part in enumerate(parts):
        if isinstance(part, Crop):
            rows, columns = vision.grid(part.height, part.width)
            prompt += [BEGIN, *[IMAGE] * (rows * columns), END]
        elif isinstance(part, int):
            prompt += random.Random(index).choices(TEXT_TOKENS, k=part)
        else:
            prompt += part
    prompt.crops = place_crops(vision, prompt, crops)
    return prompt


def two_images(name, vision, seed=0):
    first, second = (
        random_crop(*size, 2 * seed + n) for n, size in enumerate(VISION_MODELS[name].sizes)
    )
    return image_prompt(vision, 7, first, 23, second, 9)


def reference_logprobs(folder, name, tokens, crops):
    """transformers' log probabilities at every position, in float32."""
    import torch
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    images = [np.frombuffer(c.pixels, np.uint8).reshape(c.height, c.width, 3).copy() for c in crops]
    options = {"do_image_splitting": False} if name == "idefics3" else {}
    inputs = image_processor(name)([images], do_resize=False, return_tensors="pt", **options)
    inputs = {k: v for k, v in inputs.items() if not k.startswith("num_")}
    ids = torch.tensor([tokens])
    if name != "idefics3":
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE).int()
    with torch.no_grad():
        return model(input_ids=ids, use_cache=False, **inputs).logits[0].log_softmax(-1)
