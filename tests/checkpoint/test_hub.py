"""Hub models: what is downloaded, what is reused, and how each failure reads."""

import errno
import hashlib
import threading
import traceback
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download

from llmkit.checkpoint import digests
from llmkit.checkpoint.download import fetch_config, fetch_model, fetch_tokenizer
from llmkit.config.engine import ModelConfig
from llmkit.errors import ConfigError, ModelError
from tests.checkpoint.fake_hub import MODEL
from tests.checkpoint.opening import opened, refusal
from tests.support.checkpoints import edit_json

TOKEN = "hf_made_up_for_this_test"
TEXT_FILES = {
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
}


def add_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)


def fail_transfers(monkeypatch, error):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(file_download, "http_get", fail)


def test_only_what_serving_needs_is_downloaded(hub, folder):
    add_files(folder, "README.md", "pytorch_model.bin", "consolidated.safetensors", "custom.py")
    add_files(folder, "onnx/model.onnx", "onnx/config.json", "original/tokenizer.model")
    add_files(folder, "trainer_state.json", "additional_chat_templates/tool_use.jinja")
    hub.publish(folder)
    checkpoint = opened(MODEL)
    needed = {*TEXT_FILES, "model.safetensors", "additional_chat_templates/tool_use.jinja"}
    assert sorted(hub.downloads) == sorted(needed)
    assert checkpoint.spec == opened(folder).spec


def test_shards_are_those_that_the_index_names(hub, sharded):
    shards = {path.name for path in sharded.glob("*.safetensors")}
    add_files(sharded, "model-00001-of-00099.safetensors")
    hub.publish(sharded)
    assert set(opened(MODEL).weights) == shards
    assert set(hub.downloads) == TEXT_FILES | shards | {"model.safetensors.index.json"}


@pytest.mark.parametrize("trusted", [False, True])
def test_code_is_downloaded_only_if_trusted(hub, folder, trusted):
    add_files(folder, "tokenizer_custom.py")
    hub.publish(folder)
    opened(MODEL, trust_remote_code=trusted)
    assert ("tokenizer_custom.py" in hub.downloads) == trusted


def test_weights_are_left_unless_needed(hub, folder):
    hub.publish(folder)
    assert fetch_model(ModelConfig(model=MODEL), weights=False).is_absolute()
    assert opened(MODEL, load_format="dummy").weights == {}
    assert set(hub.downloads) == TEXT_FILES


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, folder):
    edit_json(folder / "config.json", architectures=["GPT2LMHeadModel"])
    hub.publish(folder)
    assert "GPT2LMHeadModel" in refusal(MODEL)
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    "name", ["hf_quant_config.json", "quantize_config.json", "quant_config.json"]
)
def test_what_describes_the_weights_comes_with_the_config(hub, sharded, name):
    (sharded / name).write_text("{}")
    hub.publish(sharded)
    fetch_config(ModelConfig(model=MODEL))
    assert set(hub.downloads) == {"config.json", "model.safetensors.index.json", name}


@pytest.mark.parametrize("fault", [503, "hang up"])
@pytest.mark.parametrize(
    "request_",
    [
        ("GET", "/api/models/"),
        ("GET", "/tree/"),
        ("HEAD", "config.json"),
        ("HEAD", "model-00002"),
        ("GET", "model-00002"),
    ],
    ids=" ".join,
)
def test_a_request_that_fails_twice_is_retried(hub, sharded, request_, fault):
    hub.publish(sharded)
    hub.faults[request_] = [fault, fault]
    assert_same_weights(opened(MODEL), sharded)
    if request_[1] == "/tree/" and not any("/tree/" in path for _, path in hub.requests):
        pytest.skip("this version of the client does not list the tree")
    assert hub.faults[request_] == []


def test_a_cut_transfer_is_retried_alone(hub, sharded):
    hub.publish(sharded)
    hub.faults["GET", "model-00002"] = ["cut", "cut"]
    assert_same_weights(opened(MODEL), sharded)
    repeated = [name[:11] for name in hub.downloads if hub.downloads.count(name) > 1]
    assert repeated == ["model-00002"] * 3


def test_a_transfer_that_is_always_cut_is_refused_and_a_later_start_completes_it(hub, sharded):
    hub.publish(sharded)
    hub.faults["GET", "model-00002"] = ["cut"] * 1000
    assert "check the network" in refusal(MODEL)
    hub.faults.clear()
    assert_same_weights(opened(MODEL), sharded)


def test_shards_are_downloaded_at_the_same_time(hub, sharded):
    hub.publish(sharded)
    hub.shard_barrier = threading.Barrier(len(list(sharded.glob("*.safetensors"))))
    assert_same_weights(opened(MODEL), sharded)
    assert hub.shard_barrier.parties > 1


def assert_same_weights(checkpoint, folder):
    def weights(folder):
        return {path.name: path.read_bytes() for path in Path(folder).glob("*.safetensors")}

    assert weights(checkpoint.folder) == weights(folder)


@pytest.mark.parametrize("config", [None, '{"model_type": "unheard_of"}'])
def test_a_tokenizer_needs_no_model_beside_it(hub, folder, config):
    (folder / "config.json").unlink()
    if config:
        (folder / "config.json").write_text(config)
    hub.publish(folder)
    fetched = fetch_tokenizer(ModelConfig(model=MODEL))
    unneeded = {"generation_config.json"} | (set() if config else {"config.json"})
    assert {path.name for path in fetched.iterdir()} == TEXT_FILES - unneeded
    hub.outage = "hang up"
    assert fetch_tokenizer(ModelConfig(model=MODEL)) == fetched


def test_pickled_weights_are_refused_and_not_downloaded(hub, folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    hub.publish(folder)
    assert "only pickled weights (pytorch_model.bin)" in refusal(MODEL)
    assert set(hub.downloads) == TEXT_FILES


def test_a_cached_model_costs_one_request_and_prints_nothing(hub, folder, capfd, caplog):
    hub.publish(folder)
    first = opened(MODEL)
    hub.requests.clear()
    assert "Downloading model.safetensors" in caplog.text
    caplog.clear()
    assert opened(MODEL) == first
    assert len(hub.requests) == 1
    assert capfd.readouterr() == ("", "")
    assert not caplog.text


def test_a_hub_file_is_not_read_for_its_digest(hub, folder, monkeypatch):
    hub.publish(folder)
    monkeypatch.setattr(digests, "_compute", lambda *args: pytest.fail("read the file"))
    expected = hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
    assert opened(MODEL).weights == {"model.safetensors": expected}


def test_a_revision_picks_its_commit_and_a_branch_is_followed(hub, folder):
    old = hub.publish(folder)
    assert opened(MODEL).spec.max_positions == 2048
    edit_json(folder / "config.json", max_position_embeddings=99)
    hub.publish(folder)
    edit_json(folder / "config.json", max_position_embeddings=77)
    hub.publish(folder, branch="refs/pr/1")
    assert opened(MODEL).spec.max_positions == 99
    assert opened(MODEL, revision=old).spec.max_positions == 2048
    assert opened(MODEL, revision="refs/pr/1").spec.max_positions == 77
    hub.outage = "hang up"
    assert opened(MODEL).spec.max_positions == 99
    assert opened(MODEL, revision=old).spec.max_positions == 2048
    assert opened(MODEL, revision="refs/pr/1").spec.max_positions == 77


def test_an_interrupted_update_leaves_the_old_commit_usable(hub, folder, sharded, monkeypatch):
    hub.publish(folder)
    old = opened(MODEL)
    hub.publish(sharded)
    fetch_model(ModelConfig(model=MODEL), weights=False)
    fail_transfers(monkeypatch, ConnectionResetError())
    assert "check the network" in refusal(MODEL)
    hub.outage = "hang up"
    assert opened(MODEL) == old


def test_download_dir_holds_the_model(hub, folder, tmp_path):
    hub.publish(folder)
    checkpoint = opened(MODEL, download_dir=str(tmp_path / "models"))
    assert Path(checkpoint.folder).is_relative_to(tmp_path / "models")
    assert not Path(constants.HF_HUB_CACHE).exists()


@pytest.mark.parametrize("outage", ["hang up", 401, 429, 503])
def test_a_cached_model_opens_without_the_hub(hub, sharded, outage):
    hub.publish(sharded)
    online = opened(MODEL)
    hub.outage = outage
    assert opened(MODEL) == online


def test_offline_mode_makes_no_request(hub, folder, monkeypatch):
    hub.publish(folder)
    online = opened(MODEL)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened(MODEL) == online
    assert "HF_HUB_OFFLINE is set" in refusal("acme/other")
    assert hub.requests == []


@pytest.mark.parametrize(("outage", "cause"), [("hang up", "check the network"), (503, "HTTP 503")])
@pytest.mark.parametrize("half_cached", [False, True])
def test_without_the_hub_an_uncached_model_is_refused(hub, folder, outage, cause, half_cached):
    hub.publish(folder)
    if half_cached:
        opened(MODEL, load_format="dummy")
    hub.outage = outage
    assert cause in refusal(MODEL)


def test_names_that_the_hub_lacks_are_refused(hub, folder):
    hub.publish(folder)
    assert "no folder or hub model acme/tinny" in refusal("acme/tinny")
    assert "neither a folder nor a model id" in refusal("models/acme/tiny")
    assert "no revision 'v9'" in refusal(MODEL, revision="v9")


@pytest.mark.parametrize("name", ["config.json", "model-00002-of-*"])
def test_a_file_that_the_hub_lacks_is_named(hub, sharded, name):
    (path,) = sharded.glob(name)
    path.unlink()
    hub.publish(sharded)
    assert f"has no {path.name} on the hub" in refusal(MODEL)


def test_a_gated_model_needs_its_token(hub, folder):
    hub.publish(folder)
    hub.gate_token = TOKEN
    assert "is gated" in refusal(MODEL)
    assert "is gated" in refusal(MODEL, hf_token="hf_another")
    assert list(opened(MODEL, hf_token=TOKEN).weights) == ["model.safetensors"]


@pytest.mark.parametrize("source", ["option", "environment"])
def test_the_token_is_in_no_message_or_traceback(hub, folder, monkeypatch, source):
    hub.publish(folder)
    fail_transfers(monkeypatch, RuntimeError(f"rejected\nBearer {TOKEN}"))
    if source == "environment":
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    with pytest.raises(ModelError, match="rejected Bearer") as caught:
        opened(MODEL, hf_token=TOKEN if source == "option" else None)
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("hf_token", ""),
        ("hf_token", TOKEN + "\r\n"),
        ("hf_token", TOKEN + "\N{HORIZONTAL ELLIPSIS}"),
        ("revision", ""),
        ("revision", "../other"),
        ("download_dir", ""),
    ],
)
def test_a_malformed_option_is_refused_before_any_request(hub, option, value):
    message = refusal(MODEL, ConfigError, **{option: value})
    assert message.startswith("--" + option.replace("_", "-"))
    assert TOKEN not in message
    assert hub.requests == []


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "full"),
        RuntimeError("IO Error: No space left on device (os error 28)"),
    ],
)
def test_a_full_disk_is_named(hub, folder, monkeypatch, error):
    hub.publish(folder)
    fail_transfers(monkeypatch, error)
    assert "has no room" in refusal(MODEL)


def test_a_download_dir_that_cannot_be_written_is_named(hub, folder):
    hub.publish(folder)
    assert "pass another --download-dir" in refusal(MODEL, download_dir=str(folder / "config.json"))


def test_the_remedy_for_a_damaged_blob_works(hub, folder):
    hub.publish(folder)
    whole = opened(MODEL)
    blob = Path(whole.folder, "model.safetensors").resolve()
    blob.write_bytes(blob.read_bytes()[:-1])
    assert f"delete {blob}," in refusal(MODEL)
    blob.unlink()
    assert opened(MODEL) == whole


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("hf_quant_config.json", '{"quantization": {"quant_algo": "MXFP8"}}', "'MXFP8'"),
        ("quantization_config.json", '{"quant_method": "auto-round"}', "'auto-round'"),
        ("params.json", '{"quantization": {"qformat_weight": "fp8_e4m3"}}', "'mistral'"),
        ("model.safetensors.index.json", '{"weight_map": {"w.qweight": "a"}}', "'w.qweight'"),
    ],
)
def test_a_quantization_outside_config_json_is_refused_early(hub, sharded, name, content, cause):
    (sharded / name).write_text(content)
    hub.publish(sharded)
    assert cause in refusal(MODEL)
    assert not [each for each in hub.downloads if each.endswith(".safetensors")]
