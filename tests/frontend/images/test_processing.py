"""Crops and prompts are those of transformers' processors."""

import functools
import importlib
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from llmkit.checkpoint import open_models
from llmkit.config.engine import EngineConfig
from llmkit.errors import RequestError
from llmkit.frontend.images.cache import ImageCache
from llmkit.frontend.images.child.resize import Resizer
from llmkit.frontend.images.messages import ProcessedImage
from llmkit.frontend.images.placeholders import Placeholders
from llmkit.frontend.images.settings import model_settings, read_overrides
from llmkit.frontend.tokenization.tokenizer import Tokenizer
from tests.support.pictures import image_tokenizer, noise
from tests.support.vision import image_processor, random_crop

PAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 8,
    "pan_and_scan_max_num_crops": 3,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
CASES = [
    ("idefics3", {}),
    ("idefics3", {"size": {"longest_edge": 140}}),
    ("idefics3", {"do_image_splitting": False}),
    ("gemma3", {}),
    ("gemma3", PAN),
    ("qwen3_vl", {}),
    ("qwen3_vl", {"size": {"shortest_edge": 1024, "longest_edge": 2048}}),
    ("gemma4", {"max_soft_tokens": 140}),
]


@pytest.fixture(scope="module")
def family(vision_model):
    @functools.cache
    def load(name):
        folder = vision_model(name)
        vision = open_models(EngineConfig.from_options({"model": str(folder)})).spec.vision
        placeholders = Placeholders(vision, Tokenizer(image_tokenizer(name)))
        return vision, model_settings(vision.kind, folder), placeholders

    return load


def test_pixels_past_the_last_patch_are_dropped(vision_model):
    """SmolVLM's 2B models take 384 pixels, in patches of 14."""
    folder, overrides = vision_model("idefics3"), {"vision_config": {"image_size": 50}}
    config = EngineConfig.from_options({"model": str(folder), "hf_overrides": overrides})
    vision, image = open_models(config).spec.vision, noise(50, 50)
    sizes = {"size": {"longest_edge": 50}, "max_image_size": {"longest_edge": 50}}
    (crop,) = Resizer(vision, model_settings(vision.kind, folder) | sizes).resize(image).crops
    assert vision.accepts(crop.height, crop.width)
    assert crop.pixels == image.crop((0, 0, 48, 48)).tobytes()


def reference_expansion(name, output):
    """Calls the processor's method without a processor, since some of those need torchvision."""
    stem = {"qwen3_vl": "Qwen3VL"}.get(name, name.capitalize())
    module = importlib.import_module(f"transformers.models.{name}.processing_{name}")
    tokens = {"idefics3": "<image>", "qwen3_vl": "<|image_pad|>", "gemma4": "<|image|>"}
    processor = SimpleNamespace(
        image_token=tokens.get(name),
        image_processor=image_processor(name),
        image_seq_len=36,
        fake_image_token="<fake_token_around_image>",
        global_image_tag="<global-img>",
        full_image_sequence=f"\n\n<start_of_image>{'<image_soft_token>' * 36}<end_of_image>\n\n",
        boi_token="<|image>",
        eoi_token="<image|>",
    )
    return getattr(module, f"{stem}Processor").replace_image_token(processor, output, 0)


@pytest.mark.parametrize(("name", "overrides"), CASES)
@settings(max_examples=12)
@given(width=st.integers(4, 150), height=st.integers(4, 150))
@example(width=3, height=3)
@example(width=20, height=1)
@example(width=120, height=30)
def test_crops_and_tokens_are_the_processors(family, name, overrides, width, height):
    vision, base, placeholders = family(name)
    image, resizer = noise(width, height), Resizer(vision, base | read_overrides(name, overrides))
    processed, processor = resizer.resize(image), image_processor(name)
    splits = name == "idefics3"
    expected = processor([[image]], **overrides | ({"return_row_col_info": True} if splits else {}))

    crops = [
        np.frombuffer(c.pixels, np.uint8).reshape(c.height, c.width, 3) for c in processed.crops
    ]
    again = {"do_image_splitting": False} if splits else overrides if name == "gemma4" else {}
    ours = processor([crops], do_resize=False, input_data_format="channels_last", **again)
    assert np.array_equal(ours["pixel_values"], expected["pixel_values"])
    assert all(vision.accepts(crop.height, crop.width) for crop in processed.crops)
    assert resizer.least_tokens(width, height) <= processed.count_tokens(vision)
    assert resizer.least_tokens(height, width) <= processed.count_tokens(vision)
    text = placeholders.expand_text(placeholders.syntax.placeholder, [processed])
    assert text == reference_expansion(name, expected)


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("idefics3", {"image_mean": [0, 0, 0]}),
        ("idefics3", {"size": {"longest_edge": 10**6}}),
        ("idefics3", {"max_pixels": 1000}),
        ("qwen3_vl", {"min_pixels": 2**30}),
        ("qwen3_vl", {"images_kwargs": 5}),
        ("gemma3", {"pan_and_scan_max_num_crops": 1000}),
        ("gemma4", {"max_soft_tokens": 71}),
    ],
)
def test_bad_settings_are_refused(kind, overrides):
    with pytest.raises(RequestError, match="mm_processor_kwargs"):
        read_overrides(kind, overrides)


def test_settings_for_video_change_nothing():
    given = {"videos_kwargs": {"size": {"longest_edge": 2**30}}, "images_kwargs": {"max_pixels": 9}}
    assert read_overrides("qwen3_vl", given) == {"max_pixels": 9}


def test_the_cache_drops_the_least_recently_used():
    cache, image = ImageCache(70_000), ProcessedImage((random_crop(100, 100, 0),))
    for key in (b"a", b"b"):
        cache.put(key, image)
    cache.get(b"a")
    cache.put(b"c", image)
    cache.put(b"large", ProcessedImage(image.crops * 3))
    assert [key for key in (b"a", b"b", b"c", b"large") if cache.get(key)] == [b"a", b"c"]
