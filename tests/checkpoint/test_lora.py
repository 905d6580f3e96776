"""Reading adapters: what is refused by name, and what changes an adapter's digest."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from llmkit.checkpoint.config_json import read_spec
from llmkit.checkpoint.download import fetch_adapter
from llmkit.checkpoint.lora.spec import plan_lora
from llmkit.checkpoint.lora.tensors import to_bytes
from llmkit.config.engine import ModelConfig
from llmkit.config.lora import LoraConfig, parse_lora_modules
from llmkit.errors import ConfigError, ModelError
from tests.checkpoint.fake_hub import MODEL
from tests.checkpoint.opening import opened
from tests.support.adapters import build_adapter, open_adapter
from tests.support.checkpoints import edit_json
from tests.support.encoders import build_embedder, build_reranker

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LAYER = "base_model.model.model.layers.0."
A, B = (f"{LAYER}self_attn.q_proj.lora_{factor}.weight" for factor in "AB")
HEAD_COPY = "base_model.model.lm_head.base_layer.weight"


@pytest.fixture
def adapter(tiny_model, tmp_path):
    return build_adapter(tmp_path / "adapter", tiny_model, modules=("q_proj", "lm_head"))


def edit_tensors(folder, change):
    """`change` returns the tensors to set. None removes one."""
    tensors = load_file(folder / WEIGHTS)
    tensors |= change(tensors)
    save_file({k: v.clone() for k, v in tensors.items() if v is not None}, folder / WEIGHTS)


def moved(module):
    return lambda t: {A.replace("self_attn.q_proj", module): t[A]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({name: value}, f"sets '{name}', which llmkit does not support")
            for name, value in {
                "use_dora": True,
                "lora_bias": True,
                "use_qalora": True,
                "modules_to_save": ["lm_head"],
                "trainable_token_indices": [5],
                "alora_invocation_tokens": [0],
                "layer_replication": [[0, 1]],
                "target_parameters": ["experts.down_proj"],
                "megatron_config": {"a": 1},
                "kasa_config": {},
                "an_option_of_a_later_peft": 1,
            }.items()
        ),
        *(
            ({"init_lora_weights": name}, f"init_lora_weights '{name}'")
            for name in ("pissa", "pissa_niter_4", "OLoRA", "corda", "loftq", "lora_ga")
        ),
        ({"peft_type": "IA3", "feedforward_modules": ["a"]}, "peft_type 'IA3'"),
        ({"r": 0}, r"\$\.r"),
        ({"r": 8}, r"has the shape \[4, 96\], where .* imply \[8, 96\]"),
        ({"lora_alpha": "high"}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "not finite"),
        ({"alpha_pattern": {"q_(": 1}}, "regular expression that cannot be used"),
        ({"exclude_modules": r"(?:(.)|(.)|.)*(?<=x)\1"}, "cannot be used .regex timed out"),
        (
            {
                "target_modules": ["q_proj", "lm_head"],
                "layers_to_transform": 0,
                "layers_pattern": "layers|h",
            },
            r"layers\.1.* is left out by layers_to_transform",
        ),
        ({"target_modules": ["q_proj"]}, "lm_head.* is left out by target_modules"),
        ({"exclude_modules": ".*1.*"}, r"layers\.1.* is left out by exclude_modules"),
        (
            {"target_modules": ["q_proj", "lm_head"], "layers_to_transform": 0},
            r"layers\.1.* is left out by layers_to_transform",
        ),
    ],
    ids=str,
)
def test_an_option_that_is_not_applied_is_refused(adapter, tiny_model, options, message):
    edit_json(adapter / CONFIG, **options)
    with pytest.raises(ModelError, match=message):
        open_adapter(adapter, tiny_model)


def test_every_option_of_peft_is_accepted_at_its_default(adapter, tiny_model):
    from peft import LoraConfig as PeftLoraConfig

    wanted = open_adapter(adapter, tiny_model).record
    PeftLoraConfig(r=4, lora_alpha=8, task_type="CAUSAL_LM").save_pretrained(adapter)
    assert len(json.loads((adapter / CONFIG).read_text())) > 35
    assert open_adapter(adapter, tiny_model).record == wanted


TENSORS = {
    "a bias": (lambda t: {f"{LAYER}mlp.up_proj.bias": t[A]}, "up_proj.bias.* not a LoRA matrix"),
    "a norm": (lambda t: {f"{LAYER}input_layernorm.weight": t[A]}, "not a LoRA matrix"),
    "a fused module": (moved("self_attn.qkv_proj"), "qkv_proj.* is for no module of this model"),
    "an expert": (moved("mlp.experts.0.up_proj"), "adapts routed experts"),
    "another prefix": (lambda t: {A.replace(".layers", ".text.layers"): t[A]}, "no module"),
    "a table's matrix": (lambda t: {A.replace("A.weight", "embedding_A"): t[A]}, "another kind"),
    "a raw state dict": (lambda t: {A.replace("A.", "A.default."): t[A]}, "an adapter's name"),
    "half a pair": (lambda t: {B: None}, "lacks its other matrix"),
    "a second name": (lambda t: {A.removeprefix("base_model.model."): t[A]}, "two names"),
    "an empty shard": (lambda t: {A: torch.zeros(0)}, r"has the shape \[0\]"),
    "integers": (lambda t: {A: t[A].int()}, "has the type I32"),
    "an infinity": (lambda t: {A: t[A] / 0}, "not finite in bfloat16: train it again"),
    "nothing": (dict.fromkeys, "has no LoRA matrices"),
    "a trained head": (lambda t: {HEAD_COPY: torch.ones(503, 96)}, "differs from the model's own"),
    "more tokens": (lambda t: {HEAD_COPY: torch.ones(505, 96)}, "this model and vocabulary"),
}


@pytest.mark.parametrize("case", TENSORS)
def test_a_tensor_that_is_not_applied_is_refused(adapter, tiny_model, case):
    edit_tensors(adapter, TENSORS[case][0])
    with pytest.raises(ModelError, match=TENSORS[case][1]):
        open_adapter(adapter, tiny_model)


def test_an_adapter_must_fit_the_options(adapter, tiny_model):
    with pytest.raises(ModelError, match="has rank 4: raise --max-lora-rank, which is 3"):
        open_adapter(adapter, tiny_model, max_lora_rank=3)
    with pytest.raises(ModelError, match=r"lm_head.* --lora-target-modules"):
        open_adapter(adapter, tiny_model, lora_target_modules=["qkv_proj"])
    assert open_adapter(adapter, tiny_model, lora_target_modules=["qkv_proj", "lm_head"]).modules
    with pytest.raises(ConfigError, match="names 'proj', and this model has embed_tokens, q_proj"):
        plan_lora(LoraConfig(enable_lora=True, lora_target_modules=["proj"]), read_spec(tiny_model))
    edit_json(adapter / CONFIG, lora_alpha=1e9)
    with pytest.raises(ModelError, match="--lora-dtype float32"):
        open_adapter(adapter, tiny_model, lora_dtype="float16")


def test_a_cut_file_is_refused(adapter, tiny_model):
    whole = (adapter / WEIGHTS).read_bytes()
    for size in (0, 5, 100, len(whole) - 1):
        (adapter / WEIGHTS).write_bytes(whole[:size])
        with pytest.raises(ModelError, match="truncated or damaged"):
            open_adapter(adapter, tiny_model)
    nested = b'{"a":' + b"[" * 10**5
    (adapter / WEIGHTS).write_bytes(len(nested).to_bytes(8, "little") + nested)
    with pytest.raises(ModelError, match="truncated or damaged"):
        open_adapter(adapter, tiny_model)
    (adapter / WEIGHTS).unlink()
    os.mkfifo(adapter / WEIGHTS)
    with pytest.raises(ModelError, match="There is no file"):
        open_adapter(adapter, tiny_model)


def test_a_pooler_is_skipped_only_if_the_model_does_not_run_it(tmp_path, caplog):
    def with_pooler(model):
        folder = build_adapter(model / "adapter", model, modules="query")
        edit_tensors(folder, lambda t: {"pooler.dense.lora_A.weight": torch.ones(4, 96)})
        return open_adapter(folder, model)

    assert len(with_pooler(build_embedder(tmp_path / "embedder")).modules) == 2
    assert "1 tensors for modules that are not run" in caplog.text
    with pytest.raises(ModelError, match=r"pooler.* is for no module"):
        with_pooler(build_reranker(tmp_path / "reranker"))


def test_the_digest_follows_what_is_computed(adapter, tiny_model, tmp_path):
    def digest(folder=adapter):
        return open_adapter(folder, tiny_model).record.digest

    first, copy = digest(), shutil.copytree(adapter, tmp_path / "copy")
    head = load_file(tiny_model / "model.safetensors")["lm_head.weight"]
    edit_tensors(copy, lambda t: {HEAD_COPY: head.half(), A: t[A].bfloat16()})
    config = json.loads((copy / CONFIG).read_text()) | {"lora_dropout": 0.1, "peft_type": "lora"}
    config |= {"unsloth_training_method": "qlora", "init_lora_weights": None}
    config |= {"target_modules": "(?i).*(Q_PROJ|head)"}
    (copy / CONFIG).write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    assert digest(copy) == first
    edit_json(adapter / CONFIG, alpha_pattern={"0.self_attn.q_proj": 9})
    edit_tensors(copy, lambda t: {B: -t[B]})
    assert len({first, digest(), digest(copy)}) == 3


@given(
    st.lists(st.floats(-6e4, 6e4, width=32), min_size=1), st.sampled_from(["bfloat16", "float16"])
)
def test_rounding_is_that_of_torch(values, dtype):
    wanted = torch.tensor(values).to(getattr(torch, dtype)).view(torch.uint8).numpy().tobytes()
    assert to_bytes(np.array(values, np.float32), dtype) == wanted


def test_only_the_two_files_are_downloaded(hub, adapter):
    (adapter / "optimizer.pt").write_text("")
    hub.publish(adapter)
    folder = fetch_adapter(MODEL, ModelConfig(model="other", revision="of-the-model"))
    assert (
        sorted(hub.downloads) == sorted(path.name for path in folder.iterdir()) == [CONFIG, WEIGHTS]
    )
    with pytest.raises(ModelError, match=r"is an adapter: .* --lora-modules"):
        opened(MODEL)


def test_a_folder_must_have_an_adapter_in_safetensors(adapter, tiny_model):
    config = ModelConfig(model=str(tiny_model))
    with pytest.raises(ModelError, match=f"has no {CONFIG}"):
        fetch_adapter(str(tiny_model), config)
    with pytest.raises(ModelError, match="is an adapter"):
        opened(adapter)
    with pytest.raises(ModelError, match="is a file: pass a folder with adapter_config"):
        fetch_adapter(str(adapter / WEIGHTS), config)
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(ModelError, match="never opens a pickle"):
        fetch_adapter(str(adapter), config)


def test_lora_modules_take_both_of_vllms_forms():
    found = parse_lora_modules(["a=/x/lr=1,b", "", '{"name": "b", "path": "o/r"}', "a=/x/lr=1,b"])
    assert [(each.name, each.path) for each in found] == [("a", "/x/lr=1,b"), ("b", "o/r")]
    for items in (["a"], ["=b"], ["{"], ['{"name": "a", "pth": "b"}'], ["a=b", "a=c"]):
        with pytest.raises(ConfigError, match="--lora-modules"):
            parse_lora_modules(items)
