"""A GGUF model gives the logits of the checkpoint that it was converted from."""

import functools
import itertools
import re
import subprocess
import zlib

import gguf
import numpy as np
import pytest
import torch

from llmkit.checkpoint import footprint
from llmkit.checkpoint.gguf.names import QUANTIZED_BITS
from llmkit.checkpoint.sharding import shard_of
from llmkit.engine.request import TokenParams
from llmkit.engine.worker.tracing import TracingKernels
from llmkit.errors import ModelError
from llmkit.kernels.cpu import CpuKernels
from llmkit.kernels.reference.linear import widen
from llmkit.models.loader.gguf_blocks import coding_of, unpack_blocks
from tests.checkpoint.opening import opened
from tests.models.families.test_every_family import (
    PROMPT,
    VOCAB,
    all_logprobs,
    assert_as_transformers,
    requests,
    trace,
)
from tests.models.quantization.test_models import (
    REFERENCE,
    assert_survives_a_kill_and_replays,
    logprobs,
    matrices,
)
from tests.support.families import LATENT, build_family
from tests.support.gguf_files import ARCHITECTURES, GgufFile, encode_blocks
from tests.support.inline import InlineModel
from tests.support.rig import Rig
from tests.support.servers import LLMKIT

full = pytest.mark.full
# GGUF has no key for `mscale`, for RoPE that is not interleaved, or for the biases of a latent.
ONE_MSCALE = {"rope_parameters": LATENT["rope_parameters"] | {"mscale": 0.7}}
# llama.cpp gives these families no window and no dense layer, and always normalises the routing.
AS_IN_GGUF = {
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "mixtral": {"sliding_window": None},
    "gemma3": {  # the converter stores neither the layer types nor the query scale
        "num_hidden_layers": 7,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention", "sliding_attention"],
        "query_pre_attn_scalar": 24,
    },
    "gpt_oss": {"swiglu_limit": 7.0},  # a constant in llama.cpp
    "deepseek_v3": ONE_MSCALE,
    "kimi_k2": ONE_MSCALE | {"rope_interleave": True, "attention_bias": False},
}
SLOW = ("mixtral", "granite", "granitemoehybrid", "phi3", "gpt_oss", "gemma4_small", "kimi_k2")
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 32}
WIDE |= {"num_key_value_heads": 4, "moe_intermediate_size": 256}
WIDE_HYBRID = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_value_head_dim": 64}
WIDE_HYBRID |= {"shared_expert_intermediate_size": 256}
WIDE_PHI = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
WIDE_PHI |= {"short_factor": [1.5] * 12, "long_factor": [4.0] * 12}
WIDE_LATENT = {"num_key_value_heads": 8, "kv_lora_rank": 256, "qk_nope_head_dim": 256}
WIDE_LATENT |= {"qk_rope_head_dim": 32, "v_head_dim": 32}
WIDE_GEMMA_4 = {"global_head_dim": 64}
WIDER = {
    "deepseek_v3": WIDE_LATENT | {"q_lora_rank": 256},
    "kimi_k2": WIDE_LATENT,
    "gemma4": WIDE_GEMMA_4,
    "gemma4_small": WIDE_GEMMA_4 | {"hidden_size_per_layer_input": 256},
    "qwen3_5": WIDE_HYBRID,
    "qwen3_5_moe": WIDE_HYBRID,
    "granitemoehybrid": {"shared_intermediate_size": 256},
    "phi3": {"rope_parameters": WIDE_PHI},
    "gemma3": {"query_pre_attn_scalar": 32},
}
TYPES = [*QUANTIZED_BITS, "F16", "BF16"]


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def build(family, wide=False):
        sizes = WIDE | WIDER.get(family, {}) if wide else {}
        folder = tmp_path_factory.mktemp(family)
        return build_family(folder, family, **AS_IN_GGUF.get(family, {}) | sizes)[0]

    return build


@pytest.fixture(scope="module")
def quantized_file(saved, tmp_path_factory):
    """A quantized file, and one with its dequantized weights. By default its types are mixed."""

    @functools.cache
    def build(family, kind=None):
        folder, model = tmp_path_factory.mktemp("gguf"), GgufFile(saved(family, True), family)
        mixed = itertools.cycle(TYPES)
        model.quantize(lambda name: kind or ("Q6_K" if "ssm_out" in name else next(mixed)))
        return model.write(folder / "q.gguf"), model.write(folder / "f32.gguf", dequantized=True)

    return build


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=full if name in SLOW else ()) for name in ARCHITECTURES]
)
def test_logits_are_those_of_transformers(saved, cpu, tmp_path, family):
    path = GgufFile(saved(family), family).write(tmp_path / "model.gguf")
    model = InlineModel(path, cpu, dtype="float32")
    assert_as_transformers(saved(family), all_logprobs(model, PROMPT[:40]))  # past any window


@full
@pytest.mark.parametrize(("length", "scaling"), [(32, "longrope_short"), (64, "longrope_long")])
def test_max_model_len_chooses_longrope_s_factors(tmp_path, cpu, length, scaling):
    folder = build_family(tmp_path, "phi3", original_max_position_embeddings=32)[0]
    path = GgufFile(folder, "phi3").write(tmp_path / "model.gguf", split_max_tensors=9)
    model = InlineModel(path, cpu, dtype="float32", max_model_len=length)
    assert model.model.spec.rope.scaling == scaling
    got = all_logprobs(model, PROMPT[: length - 1], max_model_len=length)
    assert_as_transformers(folder, got)


@full
def test_experts_that_are_not_stacked(saved, tmp_path, cpu):
    model = GgufFile(saved("mixtral"), "mixtral")
    for name in [name for name in model.tensors if "_exps" in name]:
        for index, expert in enumerate(model.tensors.pop(name)):
            model.tensors[name.replace("_exps", f".{index}")] = expert
    assert_as_transformers(saved("mixtral"), logprobs(model.write(tmp_path / "model.gguf"), cpu))


def logprobs_on_two_ranks(path):
    scoring = (PROMPT[:20], TokenParams(max_tokens=1, prompt_logprobs=VOCAB))
    with Rig(path, dtype="float32", tensor_parallel_size=2, spare_workers=False) as rig:
        entries = rig.run([scoring])[0][0][2]
    by_id = [sorted(zip(entry.top_ids, entry.top_logprobs, strict=True)) for entry in entries]
    return torch.tensor(by_id)[..., 1]


@full
def test_two_ranks_each_take_their_part_of_fused_tensors(quantized_file, cpu):
    packed, plain = quantized_file("phi3")
    wanted = logprobs(plain, cpu)
    torch.testing.assert_close(logprobs_on_two_ranks(packed), wanted, atol=1e-3, rtol=0)


@full
@pytest.mark.parametrize("family", ["gemma4", "gemma4_small", "deepseek_v3", "kimi_k2"])
def test_two_ranks_give_the_logits_of_transformers(saved, tmp_path, family):
    path = GgufFile(saved(family), family).write(tmp_path / "model.gguf")
    assert_as_transformers(saved(family), logprobs_on_two_ranks(path))


@full
def test_older_deepseek_files_keep_kv_b_whole(saved, tmp_path, cpu):
    model = GgufFile(saved("deepseek_v3"), "deepseek_v3")
    for layer in ("blk.0", "blk.1"):
        keys, values = (model.tensors.pop(f"{layer}.attn_{part}_b.weight") for part in "kv")
        by_head = np.concatenate([keys.swapaxes(1, 2), values], axis=1)
        model.tensors[f"{layer}.attn_kv_b.weight"] = np.concatenate(by_head)
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        model.metadata[key] = model.metadata.pop(f"{key}_mla")
    model.metadata["deepseek2.attention.head_count_kv"] = 6
    assert_as_transformers(saved("deepseek_v3"), logprobs(model.write(tmp_path / "a.gguf"), cpu))


@full
def test_gemma_4_with_joined_projections_and_separate_experts(saved, tmp_path, cpu):
    small, sparse = (GgufFile(saved(family), family) for family in ("gemma4_small", "gemma4"))
    for layer in ("blk.1", "blk.2"):  # a windowed one, and a global one
        parts = [small.tensors.pop(f"{layer}.attn_{part}.weight") for part in "qkv"]
        small.tensors[f"{layer}.attn_qkv.weight"] = np.concatenate(parts)
    gate, up = np.split(sparse.tensors.pop("blk.1.ffn_gate_up_exps.weight"), 2, axis=1)
    sparse.tensors |= {"blk.1.ffn_gate_exps.weight": gate, "blk.1.ffn_up_exps.weight": up}
    for family, model in (("gemma4_small", small), ("gemma4", sparse)):
        assert_as_transformers(
            saved(family), logprobs(model.write(tmp_path / f"{family}.gguf"), cpu)
        )


@full
@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3"])
def test_a_layer_for_multi_token_prediction_is_skipped(saved, tmp_path, cpu, family):
    model = GgufFile(saved(family), family)
    last = {name: t for name, t in model.tensors.items() if name.startswith("blk.1.")}
    model.tensors |= {name.replace("blk.1.", "blk.2."): t for name, t in last.items()}
    for name in ("eh_proj", "embed_tokens", "enorm", "hnorm", "shared_head_head"):
        model.tensors[f"blk.2.nextn.{name}.weight"] = np.ones(4, np.float32)
    keys = {"block_count": 3, "nextn_predict_layers": 1}
    model.metadata |= {f"{model.architecture}.{key}": value for key, value in keys.items()}
    assert_as_transformers(saved(family), logprobs(model.write(tmp_path / "a.gguf"), cpu))


@pytest.mark.parametrize("kind", QUANTIZED_BITS)
def test_blocks_are_unpacked_as_the_gguf_package_does(kind):
    generator = np.random.default_rng(zlib.crc32(kind.encode()))
    values = generator.normal(size=(5, 768)).astype(np.float32)
    blocks = encode_blocks(values, gguf.GGMLQuantizationType[kind], generator)
    got = unpack_blocks(torch.from_numpy(blocks), kind).decode(coding_of(kind))
    assert np.array_equal(got, gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]))


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("qwen3_5_moe", None),
        ("llama", "Q4_K"),
        *(pytest.param(family, None, marks=full) for family in ("llama", "qwen2", "glm4_moe")),
        *(pytest.param(family, None, marks=full) for family in (*SLOW, "gemma3")),
        *(pytest.param(family, None, marks=full) for family in ("gemma4", "deepseek_v3")),
        pytest.param("gpt_oss", "MXFP4", marks=full),
        *(pytest.param("qwen3_5_moe", kind, marks=full) for kind in TYPES),
    ],
)
def test_logits_are_those_of_the_dequantized_weights(quantized_file, cpu, family, kind):
    packed, plain = quantized_file(family, kind)
    wanted = logprobs(plain, cpu)
    assert torch.equal(logprobs(packed, cpu), wanted)
    torch.testing.assert_close(logprobs(packed, REFERENCE), wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "llama"])
@pytest.mark.parametrize("kind", ["Q5_K", "Q6_K", "Q4_1"])
def test_weights_stay_packed_on_a_rank_that_cuts_their_blocks(quantized_file, family, kind):
    files = quantized_file(family, kind)
    (got, counted), (wanted, _) = (matrices(path, 1, 3, dtype="float32") for path in files)
    assert any(matrix.groups and matrix.groups.coding.lead % 32 for matrix in got.values())
    for key, matrix in got.items():
        assert bool(matrix.groups) != ("mlp.gate," in key), key
        assert torch.equal(widen(matrix, slice(None)), wanted[key].data), key
    tables = [table for m in got.values() if m.groups for table in m.groups.tables]
    tensors = [*(matrix.data for matrix in got.values()), *tables]
    assert sum(t.nbytes for t in tensors if t is not None) == pytest.approx(counted, rel=0.05)


@full
@pytest.mark.parametrize("family", ["qwen3_5_moe", "llama", "gpt_oss"])
def test_mxfp4_stays_packed_on_a_rank_that_cuts_its_blocks(quantized_file, family):
    files = quantized_file(family, "MXFP4")
    (got, _), (wanted, _) = (matrices(path, 1, 3, dtype="float32") for path in files)
    assert family == "gpt_oss" or any(m.groups and m.groups.coding.lead for m in got.values())
    for key, matrix in got.items():
        assert bool(matrix.groups) != bool(re.search(r"mlp\.gate(,|$)|embed_tokens", key)), key
        assert torch.equal(widen(matrix, slice(None)), wanted[key].data), key


@pytest.fixture
def as_published(saved):
    """A gpt-oss with the types of the published files."""
    model = GgufFile(saved("gpt_oss", True), "gpt_oss")
    return model.quantize(lambda name: "MXFP4" if "_exps" in name else "Q8_0")


@full
def test_an_mxfp4_exponent_that_means_nan_stops_the_load(as_published, tmp_path):
    as_published.blocks["blk.1.ffn_up_exps.weight"][1][3, 5, 17] = 255
    with pytest.raises(ModelError, match=r"damaged.*'blk\.1\.ffn_up_exps\.weight'"):
        matrices(as_published.write(tmp_path / "model.gguf"))


@full
@pytest.mark.parametrize("packs_gguf", [True, False])
@pytest.mark.parametrize("others", ["Q8_0", "BF16", "MXFP4"])
def test_mxfp4_stays_fp4_and_is_counted(saved, tmp_path, monkeypatch, caplog, packs_gguf, others):
    monkeypatch.setattr(REFERENCE, "packs_gguf", packs_gguf)
    model = GgufFile(saved("gpt_oss", True), "gpt_oss")
    path = model.quantize(lambda n: "MXFP4" if "_exps" in n else others).write(tmp_path / "a.gguf")
    found, spec = matrices(path)[0], opened(path).spec
    assert {m.groups.coding.type for key, m in found.items() if ".experts." in key} == {"fp4"}
    assert ("lack GGUF's Q8_0," in caplog.text) == (others == "Q8_0" and not packs_gguf)
    assert others == "Q8_0" or "int8" not in caplog.text
    tables = [table for m in found.values() if m.groups for table in m.groups.tables]
    held = sum(t.nbytes for t in [*(m.data for m in found.values()), *tables] if t is not None)
    counted = footprint.weight_bytes(spec, shard_of(spec, 0, 1), packs_gguf=packs_gguf)
    assert held == pytest.approx(counted, rel=0.05)


@full
def test_the_triton_kernels_keep_mxfp4(tmp_path, cpu, pytestconfig):
    from llmkit.kernels.triton import TritonKernels

    model = GgufFile(build_family(tmp_path, "gpt_oss")[0], "gpt_oss")
    path = model.quantize(lambda n: "MXFP4" if "_exps" in n else "F32").write(tmp_path / "q.gguf")
    device = torch.device("cuda:0" if pytestconfig.getoption("--gpu") else "cpu")
    inline = InlineModel(path, TritonKernels(device, torch.float32), dtype="float32")
    got = all_logprobs(inline, PROMPT[:4], max_tokens=5, max_model_len=64, max_seqs=2)
    torch.testing.assert_close(got, logprobs(path, cpu)[:3], atol=1e-3, rtol=0)


@full
def test_gpt_oss_on_two_ranks_survives_a_kill_and_replays(as_published, tmp_path):
    path = as_published.write(tmp_path / "model.gguf")
    assert_survives_a_kill_and_replays(path, spare_workers=False, tensor_parallel_size=2)


def test_layers_of_different_types_each_stay_packed(saved, tmp_path, cpu):
    model = GgufFile(saved("llama", True)).quantize(lambda name: "Q6_K" if "_v" in name else "Q4_K")
    found, _ = matrices(model.write(tmp_path / "model.gguf"))
    types = {key: matrix.groups.coding.type for key, matrix in found.items() if ".0.self" in key}
    layer = "model.layers.0.self_attn"
    assert types == {
        f"{layer}.q_proj, {layer}.k_proj": "q4_k",
        f"{layer}.v_proj": "q6_k",
        f"{layer}.o_proj": "q4_k",
    }


def test_value_heads_that_cut_blocks_are_dequantized(tmp_path, cpu):
    sizes = WIDE | WIDE_HYBRID | {"linear_value_head_dim": 12}
    model = GgufFile(build_family(tmp_path, "qwen3_5", **sizes)[0], "qwen3_5")
    packed = model.quantize(lambda name: "Q5_1").write(tmp_path / "q.gguf")
    plain = model.write(tmp_path / "f32.gguf", dequantized=True)
    assert not matrices(packed)[0]["model.layers.0.linear_attn.out_proj"].groups
    assert torch.equal(logprobs(packed, cpu), logprobs(plain, cpu))


def test_joined_tensors_split_files_and_prediction_layers(saved, quantized_file, tmp_path, cpu):
    model = GgufFile(saved("qwen3_5_moe", True), "qwen3_5_moe").quantize(lambda name: "Q4_K")
    for joined, parts in {
        "blk.0.attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "blk.0.ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        "blk.1.attn_qkv": ("attn_q", "attn_k", "attn_v"),
        "blk.1.ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    }.items():
        names = [f"{joined[:6]}{part}.weight" for part in parts]
        blocks = np.concatenate([model.blocks[name][1] for name in names], axis=-2)
        model.blocks[f"{joined}.weight"] = gguf.GGMLQuantizationType.Q4_K, blocks
        model.tensors[f"{joined}.weight"] = np.concatenate(list(map(model.tensors.pop, names)), -2)
    model.tensors["blk.2.nextn.eh_proj.weight"] = np.zeros((2, 2), np.float64)
    model.metadata |= {"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1}
    model.metadata["qwen35moe.attention.recurrent_layers"] += [False]

    model.write(tmp_path / "model.gguf", split_max_tensors=9, small_first_shard=True)

    last = max(tmp_path.glob("model-0*.gguf"))
    assert torch.equal(logprobs(last, cpu), logprobs(quantized_file("qwen3_5_moe", "Q4_K")[0], cpu))


def test_llama_3_s_rope_factors_apply_past_the_original_length(tmp_path, cpu):
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    folder = build_family(tmp_path, "llama", rope_parameters=rope)[0]
    model, scaled = (
        GgufFile(folder),
        ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(folder), "cpu")[0],
    )
    model.tensors["rope_freqs.weight"] = (1e4 ** -(torch.arange(8) / 8) / scaled).numpy()
    path = model.write(tmp_path / "model.gguf")
    assert_as_transformers(folder, all_logprobs(InlineModel(path, cpu, dtype="float32"), PROMPT))


def test_a_file_of_floats_can_be_quantized_at_load(saved, tmp_path, cpu):
    path = GgufFile(saved("llama")).quantize(lambda name: "BF16").write(tmp_path / "model.gguf")
    got, wanted = (logprobs(each, cpu, quantization="int4") for each in (path, saved("llama")))
    assert torch.equal(got, wanted)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.tensors.pop("blk.1.attn_k.weight"), "lacks the weight.*1.self_attn.k_proj"),
        (lambda m: m.tensors.update({"blk.0.attn_q.scale": np.ones(1, "f")}), "attn_q.scale"),
        (lambda m: m.metadata.update({"llama.block_count": 1}), "no use for.*blk.1."),
        (lambda m: m.metadata.update({"llama.feed_forward_length": 64}), "metadata implies"),
        (lambda m: m.blocks["output.weight"][1][7, :2].fill(255), "damaged.*'output.weight'"),
    ],
)
def test_tensors_that_do_not_fit_stop_the_load(saved, tmp_path, edit, message):
    edit(model := GgufFile(saved("llama", True)).quantize(lambda name: "Q8_0"))
    with pytest.raises(ModelError, match=message):
        matrices(model.write(tmp_path / "model.gguf"))


def test_batch_invariance_and_a_trace(quantized_file, cpu):
    path, alone = quantized_file("qwen3_5_moe")[0], requests()
    InlineModel(path, CpuKernels(threads=1)).run(*([r] for r in alone), depth=1)
    (model := InlineModel(path, cpu)).run(together := requests(), max_tokens=50)
    assert trace(together) == trace(alone)

    wanted = all_logprobs(model, PROMPT[:9])
    model.kernels = TracingKernels(cpu)
    assert torch.equal(all_logprobs(model, PROMPT[:9], eager=True), wanted)


@full
def test_the_triton_kernels_get_int8(saved, tmp_path, cpu, pytestconfig, caplog):
    from llmkit.kernels.triton import TritonKernels

    model = GgufFile(saved("qwen2", True), "qwen2")
    path = model.quantize(lambda name: "F16" if "_v" in name else "Q8_0").write(tmp_path / "q.gguf")
    device = torch.device("cuda:0" if pytestconfig.getoption("--gpu") else "cpu")
    inline = InlineModel(path, TritonKernels(device, torch.float32), dtype="float32")
    got = all_logprobs(inline, PROMPT[:4], max_tokens=5, max_model_len=64, max_seqs=2)
    torch.testing.assert_close(got, logprobs(path, cpu)[:3], atol=1e-3, rtol=0)
    assert "converted to int8" in caplog.text


@pytest.mark.parametrize(
    "layout",
    [{}, *(pytest.param({f"{k}_parallel_size": 2}, marks=full) for k in ("tensor", "pipeline"))],
    ids=str,
)
def test_a_kill_changes_no_token_and_replays(quantized_file, layout):
    assert_survives_a_kill_and_replays(
        quantized_file("qwen3_5_moe")[0], spare_workers=False, **layout
    )


@full
def test_the_command_gives_the_text_of_the_original_model(saved, tmp_path):
    path = GgufFile(saved("llama")).write(tmp_path / "model.gguf")
    printed = [
        subprocess.run(
            [*LLMKIT, "run", model, "-p", "the sea", "--temperature", "0", "--max-tokens", "12"],
            capture_output=True,
            check=True,
        ).stdout
        for model in (path, saved("llama"))
    ]
    assert printed[0] == printed[1] != b""
