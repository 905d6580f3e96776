"""One new file in `llmkit/checkpoint/families/` is enough to add a family."""

import sys

import msgspec
import pytest
import torch

from llmkit.checkpoint import families, footprint, open_checkpoint
from llmkit.checkpoint.shapes import SHAPES
from llmkit.checkpoint.sharding import shard_of
from llmkit.config.engine import ModelConfig
from llmkit.errors import ModelError
from llmkit.kernels.reference import ReferenceKernels
from llmkit.models import load_model, source_digest
from tests.models.families.test_every_family import PROMPT, all_logprobs, assert_as_transformers
from tests.support.checkpoints import build_checkpoint
from tests.support.encoders import ENCODER_FAMILIES
from tests.support.families import FAMILIES
from tests.support.inline import InlineModel
from tests.support.vision import VISION_MODELS

# llmkit does not ship this family. Its config has its own key for the bias of `o_proj`.
SEED = """
from llmkit.checkpoint.family import Family
from llmkit.checkpoint.fields import Fields
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, SelfAttention


class SeedConfig(Fields, kw_only=True):
    attention_out_bias: bool = False


def read_config(config):
    return {"qkv_bias": config.attention_bias, "attention_bias": config.attention_out_bias}


FAMILY = Family(
    name="seed_oss",
    architectures=("SeedOssForCausalLM",),
    config=SeedConfig,
    read_config=read_config,
    layer=lambda spec, index: LayerSpec(SelfAttention(), DenseMLP()),
)
"""


@pytest.fixture
def add_family(tmp_path, monkeypatch):
    """Adds a module to the families' package, in a folder outside the source tree."""
    folder = tmp_path / "families"

    def add(source):
        folder.mkdir()
        (folder / "added.py").write_text(source)
        monkeypatch.setattr(families, "__path__", [*families.__path__, str(folder)])
        families.all_families.cache_clear()

    yield add
    sys.modules.pop(f"{families.__name__}.added", None)
    families.all_families.cache_clear()


def test_one_file_adds_a_family(tmp_path, add_family):
    folder = build_checkpoint(tmp_path / "model", model_type="seed_oss", head_dim=24)
    config, digest = ModelConfig(model=str(folder), model_impl="llmkit"), source_digest()
    with pytest.raises(ModelError, match="the architecture 'SeedOssForCausalLM'"):
        open_checkpoint(config)

    add_family(SEED)
    checkpoint, kernels = open_checkpoint(config), ReferenceKernels(torch.device("cpu"))
    assert checkpoint.spec.family == "seed_oss"
    assert source_digest() != digest
    model = InlineModel(folder, kernels, dtype="float32")
    assert_as_transformers(folder, all_logprobs(model, PROMPT, max_tokens=32))

    shard, loaded = shard_of(checkpoint.spec, 1, 3), []
    load_model(checkpoint, kernels, shard, 0, loaded.append)
    assert sum(loaded) == footprint.parameter_count(checkpoint.spec, shard)
    assert footprint.most_ranks(checkpoint.spec) == 6


@pytest.mark.parametrize(
    ("own", "taken"), [("seed_oss", "llama"), ("SeedOssForCausalLM", "LlamaForCausalLM")]
)
def test_two_families_cannot_share_a_name_or_an_architecture(add_family, own, taken):
    add_family(SEED.replace(own, taken))
    with pytest.raises(RuntimeError, match="repeats the name or an architecture of 'llama'"):
        families.all_families()


def test_every_family_has_a_tiny_checkpoint():
    decoders = {name for name, family in families.all_families().items() if family.layer}
    variants = {"gemma4_small", "kimi_k2"}
    assert decoders - {"eagle3"} == {*FAMILIES, *VISION_MODELS} - variants
    assert set(families.all_families()) - decoders == set(ENCODER_FAMILIES)


def test_an_unknown_family_in_a_stored_spec_is_named():
    spec = msgspec.structs.replace(SHAPES["llama-3.1-8b"], family="llama9")
    with pytest.raises(ModelError, match="no model family 'llama9'"):
        footprint.token_bytes(spec, shard_of(spec, 0, 1))
