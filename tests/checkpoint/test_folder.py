"""Models in a folder: complete ones open, and each kind of damage gets its own error."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmkit.checkpoint.weights import INDEX_FILE, check_weight_file
from llmkit.errors import ConfigError, ModelError
from tests.checkpoint.opening import opened, refusal
from tests.support.checkpoints import EOS_ID, edit_json

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"


def test_a_relative_path_gives_an_absolute_folder(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    checkpoint = opened(folder.name)
    assert checkpoint.folder == str(folder)
    assert list(checkpoint.weights) == ["model.safetensors"]
    assert checkpoint.eos_token_ids == (EOS_ID,)


def test_a_tilde_is_the_home_folder(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert opened(f"~/{folder.name}").folder == str(folder)


def test_every_shard_is_listed_and_no_other_file(sharded):
    shards = sorted(path.name for path in sharded.glob("*.safetensors"))
    (sharded / "consolidated.safetensors").write_text("never read")
    assert len(shards) > 1
    assert list(opened(sharded).weights) == shards


def test_opening_a_folder_imports_nothing_heavy(tiny_model):
    script = (
        "import sys; from llmkit.checkpoint import open_checkpoint;"
        "from llmkit.config.engine import ModelConfig;"
        "open_checkpoint(ModelConfig(model=sys.argv[1])); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, tiny_model], text=True).split()
    assert "llmkit.checkpoint" in loaded
    assert not {"torch", "transformers", "huggingface_hub"} & set(loaded)


def test_a_path_that_is_no_model_is_refused(folder, tmp_path):
    assert "There is no folder" in refusal(tmp_path / "absent")
    assert "There is no folder" in refusal("./absent")
    assert "is a file" in refusal(folder / "model.safetensors")
    assert "has no config.json" in refusal(tmp_path)
    assert "cannot be read" in refusal(tmp_path / ("long" * 100))
    for name in ("", " ", "a\nb", "a\0b"):
        assert "names no model" in refusal(name)


def test_a_folder_has_no_revision(folder):
    assert "--revision is for hub models" in refusal(folder, ConfigError, revision="main")


def test_only_dummy_weights_need_no_file(folder):
    (folder / "model.safetensors").unlink()
    (folder / "training_args.bin").touch()
    assert "--load-format dummy" in refusal(folder)
    assert opened(folder, load_format="dummy").weights == {}


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "only pickled weights (pytorch_model.bin)" in refusal(folder)


def test_a_missing_shard_is_named(sharded):
    (shard,) = sharded.glob("model-00002-*")
    shard.unlink()
    assert f"{shard} is missing" in refusal(sharded)


def test_shards_need_their_index(sharded):
    (sharded / INDEX_FILE).unlink()
    assert "add the index" in refusal(sharded)


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        ({"w": "../model/model.safetensors"}, "outside the model's folder"),
        ({"w": "/model.safetensors"}, "outside the model's folder"),
        ({"w": "..\\model.safetensors"}, "outside the model's folder"),
        ({"w": "pytorch_model.bin"}, "not a safetensors file"),
        ({"w": "a\0.safetensors"}, "not a safetensors file"),
        ({"w": 1}, "weight_map"),
        ({}, "is empty"),
    ],
)
def test_a_bad_index_is_refused(sharded, weight_map, cause):
    edit_json(sharded / INDEX_FILE, weight_map=weight_map)
    assert cause in refusal(sharded)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
def test_a_git_lfs_pointer_is_named(folder, name):
    (folder / name).write_text(LFS_POINTER)
    assert f"{name} is a git-lfs pointer" in refusal(folder)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data[:100], id="cut in the header"),
        pytest.param(lambda data: data[:-1], id="a byte short"),
        pytest.param(lambda data: data + b"\0", id="a byte over"),
        pytest.param(lambda data: bytes(len(data)), id="zeros"),
        pytest.param(lambda data: b"<html>\nSign in\n</html>", id="a web page"),
    ],
)
def test_a_damaged_weight_file_is_named(folder, damage):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert f"{path} is truncated or damaged" in refusal(folder)


@given(data=st.data())
def test_a_file_cut_anywhere_is_refused(tiny_model, tmp_path_factory, data):
    whole = (tiny_model / "model.safetensors").read_bytes()
    path = tmp_path_factory.getbasetemp() / "cut.safetensors"
    path.write_bytes(whole[: data.draw(st.integers(0, len(whole) - 1))])
    with pytest.raises(ModelError, match="truncated"):
        check_weight_file(path)


def test_integer_weights_are_refused(folder):
    import numpy as np
    from safetensors.numpy import save_file

    save_file({"lm_head.weight": np.zeros((2, 2), np.int8)}, folder / "model.safetensors")
    assert "the type I8, which 'lm_head.weight' has" in refusal(folder)


@pytest.mark.parametrize("head", ["absent", "copy", "last value differs", "other type"])
def test_a_head_is_tied_unless_it_differs_from_the_embedding(folder, head):
    import numpy as np
    from safetensors.numpy import save_file

    table = np.ones((600, 1000), np.float16)  # more than one chunk of the comparison
    tensors = {"model.embed_tokens.weight": table}
    if head != "absent":
        tensors["lm_head.weight"] = table.astype(np.float32 if head == "other type" else np.float16)
        tensors["lm_head.weight"][-1, -1] += head == "last value differs"
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert opened(folder).spec.tied_embeddings == (head in ("absent", "copy"))
