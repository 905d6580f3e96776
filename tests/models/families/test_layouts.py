"""Checkpoints that transformers loads, although it would save them differently."""

import shutil

import pytest

from llmkit.kernels.cpu import CpuKernels
from tests.models.families.test_every_family import PROMPT, all_logprobs, assert_as_transformers
from tests.support.checkpoints import edit_json
from tests.support.inline import InlineModel


def assert_runs_as_saved(saved, folder):
    model = InlineModel(folder, CpuKernels(2), dtype="float32", model_impl="llmkit")
    assert_as_transformers(saved, all_logprobs(model, PROMPT))


@pytest.mark.parametrize(("old", "new"), [("model.embed_tokens.", "lm_head."), ("model.", "")])
def test_other_tensor_names(built, tmp_path, old, new):
    from safetensors.torch import load_file, save_file

    saved = built("granite")[0]
    folder, tensors = (
        shutil.copytree(saved, tmp_path / "model"),
        load_file(saved / "model.safetensors"),
    )
    save_file({n.replace(old, new): t for n, t in tensors.items()}, folder / "model.safetensors")
    assert_runs_as_saved(saved, folder)


UNREAD = {"attention_bias": True, "mlp_bias": True, "layer_types": ["full_attention"] * 2}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("phi3", UNREAD),
        ("mixtral", UNREAD),
        ("gemma3", {"mlp_bias": True}),
        ("granitemoehybrid", {"mlp_bias": True}),
    ],
)
def test_keys_that_the_family_does_not_read(built, tmp_path, name, keys):
    folder = shutil.copytree(built(name)[0], tmp_path / "model")
    edit_json(folder / "config.json", **keys)
    assert_runs_as_saved(built(name)[0], folder)
