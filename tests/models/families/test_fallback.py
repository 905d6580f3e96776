"""Models that transformers runs give its logits, or are refused by name."""

import json
import random
import signal
import subprocess
import sys

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from llmkit import LLM
from llmkit.checkpoint import fallback, open_checkpoint
from llmkit.config.engine import EngineConfig, ModelConfig
from llmkit.config.replay import Overrides
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.sizing import check_layout
from llmkit.errors import ConfigError, ModelError
from llmkit.kernels.cpu import CpuKernels
from llmkit.models.fallback.builder import ModelBuilder
from llmkit.models.fallback.survey import survey
from llmkit.replay.dumps.setup import prepare_replay
from llmkit.replay.dumps.synthetic import make_dump, make_spans
from llmkit.replay.report import RequestShape
from tests.models.accuracy import reference
from tests.models.families.test_every_family import PROMPT, all_logprobs, assert_as_transformers
from tests.support.checkpoints import TINY_LLAMA, build_checkpoint, edit_json
from tests.support.families import FAMILIES, GEMMA, GRANITE_4
from tests.support.inline import InlineModel
from tests.support.rig import JOBS, Rig
from tests.support.servers import LLMKIT

WINDOWS = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
UNCHUNKED = {"attention_chunk_size": None, "layer_types": ["full_attention"] * 2}
OTHERS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma3_text": WINDOWS | {"head_dim": 24, "final_logit_softcapping": 3.0},
    "llama": {},
    "granite": {"attention_multiplier": 0.4, "logits_scaling": 3.0, "embedding_multiplier": 2.0},
    "phi": {},
    "phi3": {"sliding_window": 21},
    "cohere": {"logit_scale": 0.3},
    "opt": {"ffn_dim": 100, "word_embed_proj_dim": 64},
    "mixtral": {"sliding_window": 21},
    "gpt_neox": {"rotary_pct": 0.25},
    # Its code reads the values of its mask.
    "granitemoehybrid": GRANITE_4 | {"attention_multiplier": 0.1, "logits_scaling": 4.0},
    # These two read the values of their positions, and of their router's choices.
    "olmo2": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    "jetmoe": {"num_local_experts": 4, "kv_channels": 16},
    "starcoder2": {},
    "smollm3": {},
    "apertus": {},
}
QUICK = ("gpt2", "gemma3_text", "llama", "granitemoehybrid")
PUBLISHED = ("gpt_neox", "granitemoehybrid")  # the kinds of Pythia and Granite 4.0
# The largest error of a logprob in float32. Pythia's attention scores are so large that
# transformers' own eager and SDPA attention differ by 2.5e-3.
REAL_MODELS = {
    "distilbert/distilgpt2": 1e-3,
    "EleutherAI/pythia-70m": 1e-2,
    "ibm-granite/granite-4.0-350m": 1e-3,
}
REAL_OPTIONS = {"max_num_batched_tokens": 32, "max_model_len": 512, "spare_workers": False}
FORCED = {"model_impl": "transformers", "dtype": "float32"}


def build(folder, kind, **overrides):
    return build_checkpoint(folder, model_type=kind, **OTHERS.get(kind, {}) | overrides)


@pytest.fixture
def inline(monkeypatch):
    """Surveys in this process, which saves a child's import of torch."""

    def ask(request):
        builder = ModelBuilder(
            request.folder, json.loads(request.document), request.trust_remote_code
        )
        with builder.explaining_errors():
            return survey(builder)

    monkeypatch.setattr(fallback, "_survey_in_child", ask)
    return lambda folder, **options: InlineModel(folder, CpuKernels(2), **FORCED | options)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.full) for kind in OTHERS]
)
def test_logits_are_those_of_transformers(tmp_path, inline, kind):
    model = inline(build(tmp_path, kind))
    assert_as_transformers(tmp_path, all_logprobs(model, PROMPT, max_tokens=32))


def build_like_pythia(folder):
    """With the constants that older versions of transformers saved beside the weights."""
    build(folder, "gpt_neox")
    for layer in range(TINY_LLAMA["num_hidden_layers"]):
        buffers = {
            "bias": torch.ones(1, 1, 8, 8, dtype=torch.uint8).tril(),
            "masked_bias": torch.tensor(-1e9),
            "rotary_emb.inv_freq": torch.ones(2),
        }
        add_tensors(folder, {f"gpt_neox.layers.{layer}.attention.{k}": buffers[k] for k in buffers})
    return folder


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    kept = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(kept | tensors, path, metadata={"format": "pt"})


def test_a_checkpoint_with_old_buffers(tmp_path, inline):
    model = inline(build_like_pythia(tmp_path))
    assert_as_transformers(tmp_path, all_logprobs(model, PROMPT, max_tokens=32))


def test_attention_scores_beyond_the_range_of_float16(tmp_path, inline):
    """As in Pythia. A large constant in every query and key changes no attention weight."""
    name = "gpt_neox.layers.0.attention.query_key_value"
    stored = load_file(build(tmp_path, "gpt_neox") / "model.safetensors")
    weight, bias = stored[f"{name}.weight"].clone(), stored[f"{name}.bias"].clone()
    weight.view(6, 3, 16, -1)[:, :2, -1] = 0  # by head, then query, key or value, then dimension
    bias.view(6, 3, 16)[:, :2, -1] = 300
    add_tensors(tmp_path, {f"{name}.weight": weight, f"{name}.bias": bias})
    exact, rounded = (all_logprobs(inline(tmp_path, dtype=d), PROMPT) for d in ("float32", "half"))
    assert (exact - rounded).abs().max() < 0.1


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_an_old_buffer_may_have_any_type_and_a_weight_may_not(tmp_path, inline, dtype):
    wanted = all_logprobs(inline(build(tmp_path, "gpt2")), PROMPT)
    add_tensors(tmp_path, {"transformer.h.0.attn.masked_bias": torch.ones(1, dtype=dtype)})
    assert torch.equal(all_logprobs(inline(tmp_path), PROMPT), wanted)
    if not dtype.is_floating_point:
        add_tensors(tmp_path, {"transformer.ln_f.bias": torch.ones(96, dtype=dtype)})
        with pytest.raises(ModelError, match=r"ln_f\.bias' is stored as integers"):
            inline(tmp_path)


@pytest.mark.parametrize(
    "kind", ["gpt2", *(pytest.param(kind, marks=pytest.mark.full) for kind in PUBLISHED)]
)
def test_batches_prefix_hits_and_preemption(tmp_path, inline, kind):
    def requests():
        params = TokenParams(max_tokens=20, temperature=0)
        return [Request(str(n), PROMPT[:40] + [7] * n, params) for n in (0, 1, 30)]

    model, alone, preempted = inline(build(tmp_path, kind)), requests(), requests()
    model.run(*([request] for request in alone), prefix_caching=False)
    assert model.run(preempted, num_blocks=7, max_tokens=50).counters.preemptions
    assert any(request.cached_tokens for request in preempted)
    assert [each.tokens for each in preempted] == [each.tokens for each in alone]


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_and_dummy_weights(tmp_path, inline, dtype):
    build(tmp_path, "mixtral")
    exact, rounded = (all_logprobs(inline(tmp_path, dtype=d), PROMPT) for d in ("float32", dtype))
    assert (exact - rounded).abs().median() < 0.05
    first, again = (inline(tmp_path, dtype=dtype, load_format="dummy") for _ in range(2))
    assert torch.equal(all_logprobs(first, PROMPT), all_logprobs(again, PROMPT))


@pytest.mark.full
def test_the_triton_kernels_with_their_padding(tmp_path, inline, pytestconfig):
    from llmkit.kernels.triton import TritonKernels

    device = torch.device("cuda:0" if pytestconfig.getoption("--gpu") else "cpu")
    folder = build(tmp_path, "gemma3_text", sliding_window=3)
    model = InlineModel(folder, TritonKernels(device, torch.float32), **FORCED)
    got = all_logprobs(model, PROMPT[:8], max_tokens=5, max_model_len=64, max_seqs=2)
    assert_as_transformers(folder, got)


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        ("gemma2", {}, "attention has soft-capping"),
        ("gpt_oss", {}, "attention has sinks"),
        ("bloom", {}, "ALiBi"),
        ("xglm", {}, "does not use the attention interface"),
        ("mamba", {}, "layers of the type .(linear_attention|mamba)"),
        ("lfm2", {"full_attn_idxs": [1]}, "'conv'"),
        ("granitemoehybrid", {"mamba_n_heads": 8}, "layers of the type"),
        ("mamba2", {"num_heads": 3, "time_step_limit": [0.0, {"__float__": "Infinity"}]}, "layers"),
        ("pegasus", {"decoder_attention_heads": 6, "is_encoder_decoder": False}, "position_ids"),
        ("roberta", {"is_decoder": True}, "does not count its positions from 0"),
        ("llama4_text", UNCHUNKED | {"no_rope_layers": [1, 0]}, "temperature tuning"),
        ("t5", {"is_encoder_decoder": True}, "encoder-decoder"),
        (
            "deepseek_v2",
            {"num_key_value_heads": 6, "first_k_dense_replace": 2},
            "heads of differing shapes",
        ),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not plainly causal"),
        ("gpt2", {"quantization_config": {"quant_method": "awq"}}, "quantization 'awq'"),
        ("gpt2", {"architectures": ["GPT2Model"]}, "'GPT2Model'"),
        ("gpt2", {"hidden_size": 97}, "divisible"),
        ("unheard_of", {}, "no such causal model"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, inline, kind, fields, cause):
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA | {"model_type": kind} | fields))
    with pytest.raises(ModelError, match=cause) as caught:
        impl = "transformers" if kind == "gpt_oss" else "auto"  # it has a native family
        open_checkpoint(ModelConfig(model=str(tmp_path), load_format="dummy", model_impl=impl))
    assert "\n" not in str(caught.value)


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
SCALED_WINDOWS = dict.fromkeys(GEMMA["rope_parameters"], GEMMA["rope_parameters"]["full_attention"])


@pytest.mark.parametrize(
    ("family", "variant", "cause"),
    [
        ("granitemoehybrid", {"position_embedding_type": "nope"}, "position_embedding_type"),
        ("granitemoehybrid", {"num_local_experts": 3, "num_experts_per_tok": 2}, "no experts"),
        ("granite", DYNAMIC, "RoPE type 'dynamic'"),
        ("gemma3", {"rope_parameters": SCALED_WINDOWS}, "RoPE of sliding_attention"),
        ("phi3", {"hidden_act": "gelu"}, "activation 'gelu'"),
    ],
)
def test_a_variant_that_its_family_refuses_falls_back(tmp_path, inline, family, variant, cause):
    folder = build_checkpoint(
        tmp_path, model_type=FAMILIES[family].model_type, **FAMILIES[family].overrides | variant
    )
    with pytest.raises(ModelError, match=cause):
        open_checkpoint(ModelConfig(model=str(folder), model_impl="llmkit"))
    with pytest.raises(ModelError, match=f"{cause}.*--quantization int8 needs a native family"):
        open_checkpoint(ModelConfig(model=str(folder), quantization="int8"))
    model = inline(folder, model_impl="auto")
    assert model.model.spec.family == fallback.FALLBACK
    assert_as_transformers(folder, all_logprobs(model, PROMPT))


def test_a_dump_of_the_fallback_replays_through_it_though_its_family_is_native(
    tmp_path, inline, tiny_model
):
    folder = build(tmp_path, "granite")
    recorded = open_checkpoint(ModelConfig(model=str(folder), model_impl="transformers"))
    draft = open_checkpoint(ModelConfig(model=str(tiny_model), quantization="int8"))
    recorded = msgspec.structs.replace(recorded, draft=draft)  # which stays native
    spans = make_spans([RequestShape("0", 0, 5)], 500, TokenParams(max_tokens=1))
    assert prepare_replay(make_dump(spans, recorded, ""), Overrides()).checkpoint == recorded


def test_the_notice_and_the_single_rank(tmp_path, inline, caplog):
    options = {"model": str(build(tmp_path, "gpt2")), "tensor_parallel_size": 2}
    config = EngineConfig.from_options(options)
    with pytest.raises(ConfigError, match="one rank"):
        check_layout(config, open_checkpoint(config.model).spec)
    assert "batch invariance is not guaranteed" in caplog.text


def test_the_check_at_load_catches_what_the_survey_cannot(tmp_path, inline, monkeypatch):
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

    build(tmp_path, "gpt2")
    monkeypatch.setattr(GPT2MLP, "forward", lambda self, x: x.cumsum(dim=1))
    for dtype in ("float32", "bfloat16"):
        with pytest.raises(ModelError, match="away from transformers' own"):
            inline(tmp_path, dtype=dtype)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"n_layer": 3}, "is missing"), ({"n_layer": 1}, "has no use"), ({"n_inner": 8}, "shape")],
)
def test_weights_of_another_model_are_refused(tmp_path, inline, fields, cause):
    with pytest.raises(ModelError, match=cause):
        inline(build(tmp_path, "gpt2"), hf_overrides=fields)


SHIPPED = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class Own(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_if_trusted(tmp_path, inline, monkeypatch):
    modules = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)
    folder, mark = build(tmp_path / "own", "llama"), tmp_path / "ran"
    (folder / "modeling_own.py").write_text(SHIPPED.format(mark=str(mark)))
    names = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.Own"}
    edit_json(folder / "config.json", auto_map=names, _attn_implementation_internal="absent")
    wanted = all_logprobs(inline(folder), PROMPT)
    edit_json(folder / "config.json", model_type="own", architectures=["Own"])
    with pytest.raises(ModelError, match="--trust-remote-code"):
        inline(folder, hf_overrides={"trust_remote_code": True})
    assert not mark.exists()
    assert torch.equal(all_logprobs(inline(folder, trust_remote_code=True), PROMPT), wanted)
    assert mark.exists()


@pytest.mark.full
def test_the_host_imports_no_torch(tmp_path):
    script = (
        "import sys; from llmkit.checkpoint import ModelConfig, open_checkpoint; "
        "print(open_checkpoint(ModelConfig(model=sys.argv[1])).spec.family, 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, build(tmp_path, "gpt2")]
    assert subprocess.check_output(command, text=True).split() == ["transformers", "False"]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["llama", *PUBLISHED])
def test_a_kill_and_a_replay(tmp_path, kind):
    folder = build_like_pythia(tmp_path) if kind == "gpt_neox" else build(tmp_path, kind)
    greedy = [(prompt, msgspec.structs.replace(p, temperature=0)) for prompt, p in JOBS]
    with Rig(folder, spare_workers=False, **FORCED) as rig:
        wanted, streams = rig.run(greedy), rig.submit(greedy)
        rig.until(lambda: len(streams[-1].outputs) > 5)
        rig.signal(0, signal.SIGKILL)
        for got, before in zip(rig.finish(streams), wanted, strict=True):
            assert [token for token, *_ in got] == [token for token, *_ in before]
        (incident,) = rig.new_incidents()
        assert not rig.manifest(incident)["assured"]
    command = [*LLMKIT, "replay", incident.dump, "--json", "--trace"]
    report = json.loads(subprocess.run(command, capture_output=True, text=True).stdout)
    assert (report["verdict"], report["checksums_compared"]) == ("clean", 0)


@pytest.mark.full
@pytest.mark.parametrize("name", REAL_MODELS)
def test_published_weights(name):
    prompts = [[464, 3139, 286, 4881, 318], random.Random(0).choices(range(50257), k=70)]
    with LLM(name, **FORCED, **REAL_OPTIONS) as llm:
        logprobs = reference.llmkit_logprobs(llm, prompts)
        tokens = reference.llmkit_greedy(llm, prompts, 16)
    model = reference.load_transformers(name, "float32")
    error = np.abs(logprobs - reference.transformers_logprobs(model, prompts)).max()
    print(f"{name}: largest error {error:.1e}")
    assert error <= REAL_MODELS[name]
    assert tokens == reference.transformers_greedy(model, prompts, 16)


@pytest.mark.full
def test_pythia_in_its_own_float16_is_as_close_as_transformers():
    name, prompts = "EleutherAI/pythia-70m", [random.Random(0).choices(range(50257), k=200)]
    with LLM(name, **REAL_OPTIONS) as llm:
        ours = reference.llmkit_logprobs(llm, prompts)
    exact, theirs = (
        reference.transformers_logprobs(reference.load_transformers(name, dtype), prompts)
        for dtype in ("float32", "float16")
    )
    assert np.abs(ours - exact).mean() <= np.abs(theirs - exact).mean()


def test_int8_is_refused_rather_than_ignored(tiny_model):
    config = ModelConfig(model=str(tiny_model), model_impl="transformers", quantization="int8")
    with pytest.raises(ModelError, match="--quantization int8"):
        open_checkpoint(config)
