"""Finding and checking a GGUF model, on a disk or a hub."""

import json
import random
import shutil
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import constants
from msgspec.structs import replace

from llmkit.checkpoint import open_models
from llmkit.checkpoint.download import fetch_config, fetch_tokenizer
from llmkit.checkpoint.gguf import model as gguf_model
from llmkit.checkpoint.gguf.header import header_bytes
from llmkit.checkpoint.gguf.names import choose_file, describe_choices, refuse_unsupported_tag
from llmkit.checkpoint.location import generation_folder
from llmkit.checkpoint.shapes import SHAPES
from llmkit.checkpoint.spec import RopeSpec
from llmkit.config.engine import EngineConfig, ModelConfig
from llmkit.errors import ConfigError, ModelError
from tests.checkpoint.fake_hub import MODEL
from tests.checkpoint.opening import opened, refusal
from tests.support.gguf_files import GgufFile

GPT_OSS = {"expert_count": 8, "expert_used_count": 2, "attention.sliding_window": 8}


@pytest.fixture
def model(tiny_model):
    return GgufFile(tiny_model)


@pytest.fixture
def path(model, tmp_path):
    return model.write(tmp_path / "tiny.gguf")


def test_the_spec_is_that_of_the_original_model(path, tiny_model):
    got, wanted = opened(path), opened(tiny_model)
    assert (got.spec, got.eos_token_ids) == (wanted.spec, wanted.eos_token_ids)
    assert (got.location, list(got.weights)) == (path, [path.name])


def test_the_files_beside_it_are_not_read(path):
    wanted = opened(path).spec
    path.with_name("quantize_config.json").write_text('{"bits": 3}')
    path.with_name("config.json").write_text("{}")
    assert opened(path.rename(path.with_name("TINY.GGUF"))).spec == wanted


@pytest.mark.parametrize(
    ("kind", "dtype", "bits"), [("F16", "float16", None), ("Q5_0", "bfloat16", 5.5)]
)
def test_the_tensors_decide_the_precision(tiny_model, tmp_path, kind, dtype, bits):
    model = GgufFile(tiny_model).quantize(lambda name: "F32" if "down" in name else kind)
    spec = opened(model.write(tmp_path / "a.gguf"), quantization="gguf", load_format="gguf").spec
    assert spec.dtype == dtype
    assert spec.quantization is None if bits is None else bits < spec.quantization.average_bits < 8


def test_sampling_defaults_and_overrides(model, tmp_path):
    model.metadata |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    path = model.write(tmp_path / "a.gguf")
    written = json.loads((generation_folder(path) / "generation_config.json").read_text())
    assert written == {"temperature": 0.6, "top_k": 20, "eos_token_id": [2]}
    assert opened(path, hf_overrides={"max_position_embeddings": 99}).spec.max_positions == 99


def test_a_draft_model_may_have_another_format(path, tiny_model):
    speculation = {"model": str(tiny_model), "num_speculative_tokens": 2}
    options = {"model": str(path), "load_format": "gguf", "speculative_config": speculation}
    assert open_models(EngineConfig.from_options(options)).draft.location == tiny_model


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"load_format": "dummy"}, ConfigError, "cannot have dummy weights"),
        ({"load_format": "safetensors"}, ConfigError, "is a GGUF model"),
        ({"revision": "main"}, ConfigError, "is a file"),
        ({"model_impl": "transformers"}, ModelError, "it is a GGUF file"),
    ],
)
def test_options_that_do_not_apply(path, options, kind, cause):
    assert cause in refusal(path, kind, **options)


def test_other_names(path, tiny_model):
    assert "is not a GGUF model" in refusal(tiny_model, ConfigError, load_format="gguf")
    assert f"as in {path}" in refusal(path.parent)
    path.with_name("config.json").write_text('{"model_type": "llama"}')
    assert f"as in {path}" in refusal(path.parent)
    shutil.copy(tiny_model / "config.json", path.parent)
    assert opened(path.parent, load_format="dummy").weights == {}
    assert "There is no file other.gguf" in refusal("other.gguf")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "falcon"}, "architecture 'falcon'"),
        ({"general.type": "adapter"}, "of the type 'adapter'"),
        ({"llama.final_logit_softcapping": 9.0}, "the key 'llama.final_logit_softcapping'"),
        ({"llama.rope.scaling.attn_factor": 1.2}, "the key 'llama.rope.scaling.attn_factor'"),
        ({"llama.logit_scale": 0.5}, "the key 'llama.logit_scale'"),
        ({"llama.attention.causal": False}, "is_causal False"),
        ({"llama.rope.scaling.type": "longrope", "llama.rope.scaling.factor": 2.0}, "longrope"),
        ({"llama.attention.head_count": [6, 6]}, "attention.head_count"),
        ({"llama.block_count": 0}, "block_count"),
    ],
)
def test_metadata_that_cannot_be_run_is_refused_by_name(model, tmp_path, changes, cause):
    model.metadata |= changes
    assert cause in refusal(model.write(tmp_path / "a.gguf"))


@pytest.fixture
def written_as(model, tmp_path):
    """Write the tiny Llama as another architecture. Only its metadata is then meaningful."""

    def write(architecture, keys):
        own = {key.removeprefix("llama."): v for key, v in model.metadata.items() if key[0] == "l"}
        model.metadata |= {f"{architecture}.{key}": value for key, value in (own | keys).items()}
        model.architecture = architecture
        return model.write(tmp_path / "other.gguf")

    return write


@pytest.mark.full
@pytest.mark.parametrize(
    ("architecture", "keys", "cause"),
    [
        ("granite", {"expert_count": 8}, "experts in 'granite'"),
        ("granite", {"rope.scaling.finetuned": False}, "rope.scaling.finetuned"),
        ("granite", {"attention.head_count_kv": [2, 0]}, "attention.head_count_kv"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "the key 'gemma3.attn_logit_softcapping'"),
        ("gemma3", {"logit_scale": 2.0}, "the key 'gemma3.logit_scale'"),
        ("phi3", {"rope.scaling.attn_factor": 1.2}, "rope.scaling.attn_factor"),
        ("llama", {"expert_count": 8, "expert_gating_func": 2}, "expert_gating_func 2"),
        ("llama", {"expert_count": 8, "expert_weights_scale": 2.0}, "expert_weights_scale"),
        ("gpt-oss", GPT_OSS | {"expert_weights_scale": 2.0}, "expert_weights_scale"),
        ("gpt-oss", GPT_OSS | {"expert_group_count": 2}, "expert_group_count"),
        ("gpt-oss", GPT_OSS | {"expert_gating_func": 2}, "expert_gating_func 2"),
        ("gpt-oss", GPT_OSS | {"rope.freq_base_swa": 5.0}, "rope.freq_base_swa"),
        ("gpt-oss", GPT_OSS | {"swiglu_clamp_exp": 5.0}, "the key 'gpt-oss.swiglu_clamp_exp'"),
        ("gpt-oss", GPT_OSS | {"attention.sliding_window_pattern": "odd"}, "window_pattern"),
    ],
)
def test_a_variant_of_a_family_is_refused_by_name(written_as, architecture, keys, cause):
    assert cause in refusal(written_as(architecture, keys))


@pytest.mark.full
@pytest.mark.parametrize(
    ("keys", "windowed"),
    [
        ({}, ()),
        ({"attention.sliding_window": 8, "block_count": 7}, (0, 1, 2, 3, 4, 6)),
        ({"attention.sliding_window": 8, "attention.sliding_window_pattern": 2}, (0,)),
        ({"attention.sliding_window": 8, "attention.sliding_window_pattern": [False, True]}, (1,)),
    ],
)
def test_gemma_s_windowed_layers(written_as, keys, windowed):
    spec = opened(written_as("gemma3", keys)).spec
    assert (spec.windowed_layers, spec.window_rope) == (windowed, RopeSpec(theta=1e4))


@pytest.mark.full
@pytest.mark.parametrize("layers", [48, 62])
def test_gemma_s_query_scale_and_dtype(model, written_as, layers):
    model.quantize(lambda name: "F16")
    keys = {"block_count": layers, "attention.key_length": 64, "rope.dimension_count": 64}
    spec = opened(written_as("gemma3", keys)).spec
    width = spec.hidden_size // spec.num_heads if layers == 62 else 64
    assert (spec.attention_scale, spec.dtype) == (width**-0.5, "bfloat16")


@pytest.mark.full
def test_keys_that_granite_and_phi_may_lack(written_as):
    spec = opened(written_as("granite", {"logit_scale": 4.0})).spec
    assert (spec.attention_scale, spec.logit_scale) == (spec.head_dim**-0.5, 0.25)
    spec = opened(written_as("phi3", {"attention.sliding_window": 0})).spec
    assert (spec.windowed_layers, spec.rope.scaling) == ((), "default")


@pytest.mark.full
def test_the_metadata_of_the_published_gpt_oss(model, written_as):
    keys = {"block_count": 36, "context_length": 131072, "embedding_length": 2880}
    keys |= {"feed_forward_length": 2880, "expert_feed_forward_length": 2880}
    keys |= {"attention.head_count": 64, "attention.head_count_kv": 8}
    keys |= {"attention.key_length": 64, "attention.value_length": 64, "rope.dimension_count": 64}
    keys |= {"attention.sliding_window": 128, "attention.layer_norm_rms_epsilon": 1e-5}
    keys |= {"expert_count": 128, "expert_used_count": 4, "rope.freq_base": 150000.0}
    keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0}
    keys |= {"rope.scaling.original_context_length": 4096}
    model.quantize(lambda name: "F16").tensors["blk.0.attn_q.bias"] = np.zeros(1, "f")
    spec, wanted = opened(written_as("gpt-oss", keys)).spec, SHAPES["gpt-oss-120b"]
    assert (spec.rope.scaling, spec.rope.factor, spec.rope.whole_bounds) == ("yarn", 32, False)
    assert replace(spec, rope=RopeSpec(), vocab_size=wanted.vocab_size) == wanted


@pytest.mark.full
def test_gpt_oss_has_the_rope_and_the_expert_size_of_its_file(written_as):
    spec = opened(written_as("gpt-oss", GPT_OSS | {"expert_feed_forward_length": 32})).spec
    assert (spec.rope.scaling, spec.moe.intermediate_size) == ("default", 32)
    yarn = {"type": "yarn", "factor": 4.0, "yarn_truncate": True}
    keys = {f"rope.scaling.{key}": value for key, value in yarn.items()}
    assert opened(written_as("gpt-oss", GPT_OSS | keys)).spec.rope.whole_bounds


@pytest.mark.full
@pytest.mark.parametrize(
    ("pattern", "windowed"),
    [(0, (0, 1, 2, 3)), (1, ()), (3, (0, 1, 3)), ([False, True, True, False], (1, 2))],
)
def test_gpt_oss_s_windowed_layers(written_as, pattern, windowed):
    keys = GPT_OSS | {"block_count": 4, "attention.sliding_window_pattern": pattern}
    assert opened(written_as("gpt-oss", keys)).spec.windowed_layers == windowed


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "IQ3_XXS", "TQ1_0", "NVFP4"])
def test_another_type_is_refused_by_name(model, tmp_path, kind):
    own = gguf.GGMLQuantizationType[kind]
    model.blocks["output.weight"] = own, np.zeros((2, gguf.GGML_QUANT_SIZES[own][1]), np.uint8)
    assert f"type {kind}, which 'output.weight' has" in refusal(model.write(tmp_path / "a.gguf"))


def test_a_file_that_is_cut_anywhere_is_refused(path):
    whole, header = path.read_bytes(), len(header_bytes(path))
    lengths = [
        4,
        23,
        header - 1,
        header,
        len(whole) - 1,
        *random.Random(0).sample(range(4, header), 30),
    ]
    for length in lengths:
        path.write_bytes(whole[:length])
        assert "truncated or damaged" in refusal(path)


def test_a_damaged_header_is_accepted_or_refused_in_one_line(path):
    whole, draw = path.read_bytes(), random.Random(0)
    tensors = whole.index(b"tokenizer.chat_template")  # the vocabulary lies before it
    for at in [*range(0, 140, 5), *draw.sample(range(tensors, len(header_bytes(path))), 40)]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :])
        try:
            assert opened(path).spec.family == "llama"
        except ModelError as error:
            assert str(error).isprintable()


def test_an_array_that_claims_to_be_endless_is_refused(path):
    whole = path.read_bytes()
    at = whole.index(b"token_type") + len("token_type") + 8
    path.write_bytes(whole[:at] + struct.pack("<Q", 2**60) + whole[at + 8 :])
    assert "its header goes past its end" in refusal(path)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"<html>", "is not a GGUF file"),
        (b"version https://git-lfs", "git-lfs pointer"),
        (b"GGUF\1\0\0\0", "GGUF version 1"),
        (b"GGUF\0\0\0\3", "big-endian"),
    ],
)
def test_other_content(path, start, cause):
    path.write_bytes(start + bytes(64))
    assert cause in refusal(path)


def test_split_files(model, path, tmp_path):
    first = model.write(tmp_path / "split.gguf", split_max_tensors=8)
    parts = sorted(tmp_path.glob("split-*"))
    assert opened(parts[1]).location == first
    assert (opened(first).spec, list(opened(first).weights)) == (
        opened(path).spec,
        [p.name for p in parts],
    )

    parts[2].write_bytes(parts[1].read_bytes())
    assert "has split.no 1" in refusal(first)
    parts[2].unlink()
    assert f"{parts[2]} is missing" in refusal(first)
    assert "give the parts their own names" in refusal(first.rename(tmp_path / "alone.gguf"))


def test_the_header_is_parsed_once_unless_the_cache_is_damaged(path, private_cache, monkeypatch):
    parsed, read = [], gguf_model.read_header
    monkeypatch.setattr(gguf_model, "read_header", lambda *a: parsed.append(a) or read(*a))
    wanted = opened(path)
    assert opened(path) == wanted and len(parsed) == 1
    next(private_cache.rglob("summary.msgpack")).write_bytes(b"\x00")
    assert opened(path) == wanted and len(parsed) == 2
    next(private_cache.rglob("tokenizer.json")).unlink()
    assert opened(path) == wanted and len(parsed) == 3


def test_no_cache_is_needed(path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # a file, so no folder can be made there
    assert (fetch_tokenizer(ModelConfig(model=str(path))) / "tokenizer.json").is_file()


FILES = [
    *(f"Tiny-{tag}.gguf" for tag in ("BF16", "F16", "Q4_K_M", "Q6_K", "Q6_K_L", "UD-Q4_K_XL")),
    *("mmproj-F16.gguf", "tiny.q4_0.gguf", "Tiny-Q4_0_4_4.gguf", "README.md"),
    *(f"Q8_0/Tiny-Q8_0-0000{part}-of-00002.gguf" for part in (2, 1)),
]


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ("q4_k_m", "Tiny-Q4_K_M.gguf"),
        ("F16", "Tiny-F16.gguf"),
        ("Q6_K", "Tiny-Q6_K.gguf"),
        ("Q4_0", "tiny.q4_0.gguf"),
        ("Q4_K_XL", "Tiny-UD-Q4_K_XL.gguf"),
        ("UD-Q4_K_XL", "Tiny-UD-Q4_K_XL.gguf"),
        ("Q8_0", FILES[-1]),
        (FILES[-2], FILES[-1]),
        ("Q4_K", None),
        ("absent.gguf", None),
    ],
)
def test_a_tag_selects_one_model(wanted, found):
    assert choose_file(MODEL, wanted, FILES) == found


@pytest.mark.parametrize(
    ("wanted", "files", "index"),
    [
        ("Q4_0", ["m-q4_0-00001-of-00002.gguf", "m-q4_0-00002-of-00002.gguf", "m-q4_0.gguf"], 0),
        ("Q4_0", ["imatrix.gguf", "m-Q4_0-imatrix.gguf"], 1),
        ("F16", ["m-f16-Q4_K_M.gguf", "m-fp16.gguf"], 1),
        ("F16", ["m-f16-Q4_K_M.gguf"], None),
    ],
)
def test_names_as_publishers_write_them(wanted, files, index):
    assert choose_file(MODEL, wanted, files) == (None if index is None else files[index])


def test_keys_that_llama_cpp_ignores_change_nothing(model, tmp_path):
    model.metadata |= {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}
    wanted = opened(model.write(tmp_path / "a.gguf")).spec
    model.metadata |= {
        "llama.rope.scaling.yarn_attn_factor": 0.8,
        "llama.use_parallel_residual": True,
    }
    assert opened(model.write(tmp_path / "b.gguf")).spec == wanted


@pytest.mark.full
def test_mxfp4_is_a_tag_and_nvfp4_is_refused():
    files = ["m-mxfp4.gguf", "m-MXFP4_MOE.gguf"]
    refuse_unsupported_tag(MODEL, "MXFP4")
    assert choose_file(MODEL, "MXFP4", files) == files[0]
    assert "one of MXFP4, MXFP4_MOE," in describe_choices(MODEL, files)
    with pytest.raises(ModelError, match="type NVFP4"):
        refuse_unsupported_tag(MODEL, "NVFP4")


def test_an_ambiguous_tag_is_refused():
    with pytest.raises(ModelError, match=f"2 models.*as in {MODEL}/a-Q4_0.gguf"):
        choose_file(MODEL, "Q4_0", ["a-Q4_0.gguf", "b-Q4_0.gguf"])


@pytest.fixture
def commit(hub, model, tmp_path):
    (folder := tmp_path / "repository" / "F32").mkdir(parents=True)
    model.write(folder / "tiny-F32.gguf", split_max_tensors=12)
    for tag in ("Q4_K_M", "Q2_K"):
        (folder.parent / f"tiny-{tag}.gguf").write_text("not read")
    return hub.publish(folder.parent)


def test_a_hub_model_downloads_its_own_parts_and_then_works_offline(hub, commit, monkeypatch):
    name = f"{MODEL}:f32"
    with pytest.raises(ModelError, match="not downloaded"):
        fetch_config(ModelConfig(model=name))
    checkpoint = opened(name)
    assert sorted(hub.downloads) == [f"F32/tiny-F32-0000{part}-of-00002.gguf" for part in (1, 2)]
    assert checkpoint.hub_commit(name) == commit
    assert opened(f"{MODEL}/{hub.downloads[0]}") == opened(checkpoint.location) == checkpoint

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened(name) == checkpoint
    assert Path(fetch_config(ModelConfig(model=name))) == checkpoint.location
    assert "HF_HUB_OFFLINE" in refusal(f"{MODEL}:Q4_K_M")


def test_a_hub_name_that_cannot_be_run_downloads_nothing(hub, commit):
    choices = f"name one of F32, Q4_K_M, as in {MODEL}:Q4_K_M"
    assert choices in refusal(MODEL)
    assert choices in refusal(f"{MODEL}:Q5_0")
    assert "the GGUF type Q2_K" in refusal(f"{MODEL}:Q2_K")
    assert not hub.downloads
