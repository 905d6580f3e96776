"""Adapters on each family: PEFT's logprobs, and the same bits in any batch."""

import random

import pytest
import torch

from llmkit.checkpoint.lora.spec import adaptable_modules, plan_lora, slot_bytes
from llmkit.config.lora import LoraConfig
from llmkit.engine.request import Request, TokenParams
from llmkit.errors import ModelError
from llmkit.kernels.cpu import CpuKernels
from llmkit.kernels.reference import ReferenceKernels
from llmkit.models.lora import LoraSlots
from tests.models.accuracy.reference import load_transformers
from tests.models.families.test_every_family import PROMPT, VOCAB, full_except, trace
from tests.support.adapters import build_adapter, build_peft_adapter, open_adapter
from tests.support.checkpoints import build_checkpoint
from tests.support.encoders import build_embedder
from tests.support.families import FAMILIES
from tests.support.gguf_files import GgufFile
from tests.support.inline import InlineModel
from tests.support.pooling import pooling_job

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def room(model, slots=1, **options):
    return plan_lora(LoraConfig(enable_lora=True, max_loras=slots, **options), model.model.spec)


def logprobs_with(model, adapter):
    params = TokenParams(max_tokens=1, prompt_logprobs=VOCAB)
    model.run([Request("", PROMPT, params, adapter=adapter)], lora=room(model), max_tokens=32)
    table = torch.empty(len(PROMPT) - 1, VOCAB)
    for row, entry in zip(table, model.outputs[0].prompt_logprobs, strict=True):
        row[entry.top_ids] = torch.tensor(entry.top_logprobs)
    return table


def peft_logprobs(saved, folder):
    from peft import PeftModel

    base, tokens = load_transformers(saved, "float32"), torch.tensor([PROMPT[:-1]])
    with torch.inference_mode():
        before = base(tokens).logits[0].log_softmax(-1)
    adapted = PeftModel.from_pretrained(base, folder).eval()
    with torch.inference_mode():
        after = adapted(tokens).logits[0].log_softmax(-1)
    assert (after - before).abs().max() > 0.1
    return after


def assert_as_peft(saved, served, folder):
    wanted, adapter = peft_logprobs(saved, folder), open_adapter(folder, served, dtype="float32")
    for kernels in (CpuKernels(threads=2), ReferenceKernels(torch.device("cpu"))):
        got = logprobs_with(InlineModel(served, kernels, dtype="float32"), adapter)
        torch.testing.assert_close(got, wanted, atol=1e-3, rtol=0)


def adapt_every_linear(folder, saved, but=(), **config):
    model = load_transformers(saved, "float32")
    linears = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    targets = sorted(name for name in {"embed_tokens", *linears} if not name.endswith(but))
    return build_peft_adapter(folder, model, r=5, lora_alpha=7, target_modules=targets, **config)


@pytest.mark.parametrize("name", full_except("qwen3_5_moe"))
def test_logprobs_are_those_of_peft(built, name, tmp_path):
    saved, published = built(name)
    assert_as_peft(saved, published, adapt_every_linear(tmp_path, saved, but="kv_b_proj"))


def test_an_adapter_of_an_absorbed_matrix_is_refused(built, tmp_path):
    saved, published = built("deepseek_v3")
    with pytest.raises(ModelError, match="adapts kv_b_proj, which latent attention absorbs"):
        open_adapter(adapt_every_linear(tmp_path, saved), published)


OPTIONS = {
    "patterns": {
        "target_modules": "all-linear",
        "use_rslora": True,
        "rank_pattern": {"k_proj": 3, r"^model\.layers\.1\.mlp\.up_proj": 16},
        "alpha_pattern": {"layers.0.self_attn.q_proj": 30, "(q|v)_proj": 2},
    },
    "some layers": {
        "target_modules": ["v_proj", "up_proj", "down_proj"],
        "layers_to_transform": [1],
        "layers_pattern": "layers",
        "exclude_modules": ["up_proj"],
    },
    "a pattern": {"target_modules": r".*\.0\..*(o|gate)_proj", "lora_dropout": 0.5},
    "no effect": {"target_modules": ["o_proj"], "fan_in_fan_out": True, "bias": "all"},
    "a tied head": {"target_modules": ["lm_head"]},
    "a tied embedding": {"target_modules": ["embed_tokens"]},
    "tied adapters": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tied from the head": {"target_modules": ["lm_head"], "ensure_weight_tying": True},
    **{
        start: {"target_modules": ["v_proj"], "init_lora_weights": start}
        for start in ("gaussian", "eva", "orthogonal", "mica", "nora")
    },
}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return build_checkpoint(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.mark.parametrize("case", OPTIONS)
def test_options_mean_what_they_do_in_peft(tied, tmp_path, case):
    folder = build_peft_adapter(tmp_path, load_transformers(tied, "float32"), **OPTIONS[case])
    assert_as_peft(tied, tied, folder)


@pytest.mark.parametrize("name", [pytest.param("llama", marks=pytest.mark.full), "qwen3_5"])
def test_a_gguf_model_takes_the_adapter_of_its_original(built, name, tmp_path):
    """llama.cpp reorders the rows of some matrices."""
    saved, model = built(name)[0], load_transformers(built(name)[0], "float32")
    folder = build_peft_adapter(tmp_path / "adapter", model, target_modules="all-linear")
    assert_as_peft(saved, GgufFile(saved, name).write(tmp_path / "model.gguf"), folder)


@pytest.mark.parametrize("model_type", ["bert", pytest.param("qwen3", marks=pytest.mark.full)])
def test_a_pooling_model_gives_the_vectors_of_peft(tmp_path, model_type):
    from peft import PeftModel
    from transformers import AutoModel

    saved, (prompt, params) = build_embedder(tmp_path, model_type=model_type), pooling_job(30)
    config = {"target_modules": "all-linear"}
    folder = build_peft_adapter(tmp_path / "adapter", AutoModel.from_pretrained(saved), **config)
    adapted = PeftModel.from_pretrained(AutoModel.from_pretrained(saved), folder).eval()
    with torch.inference_mode():
        wanted = adapted(torch.tensor([prompt])).last_hidden_state[0].mean(0)
    model = InlineModel(saved, CpuKernels(threads=2), dtype="float32")
    adapter = open_adapter(folder, saved, dtype="float32")
    sizes = {"whole_prompts": True, "prefix_caching": False, "max_model_len": 64}
    sizes |= {"windows": ()} if model_type == "bert" else {}
    batch = [Request("a", prompt, params, adapter=adapter), Request("b", prompt, params)]
    model.run(batch, lora=room(model), **sizes)
    got, base = (torch.tensor(output.pooled) for output in model.outputs)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)
    assert (got - base).abs().max() > 0.01


@pytest.mark.parametrize("name", FAMILIES)
def test_the_host_and_a_worker_agree_on_the_modules(built, name):
    inline = InlineModel(built(name)[1], ReferenceKernels(torch.device("cpu")))
    spec, sites = inline.model.spec, list(inline.model.lora_sites())
    found = {
        module: (site.inputs.size, axes[0].size)
        for site in sites
        for module, axes in site.modules.items()
    }
    assert found == {name: shape[:2] for name, shape in adaptable_modules(spec).items()}
    weights = LoraSlots(sites, lora := room(inline, 3), torch.device("cpu")).weights.values()
    allocated = sum(each.a.nbytes + each.b.nbytes for each in weights)
    assert allocated == pytest.approx(slot_bytes(lora, spec, range(spec.num_layers)), rel=0.05)


def mixed_requests(adapters):
    """Each adapter and the base model get the same prompts, so a shared block would show."""
    tails = [[], random.Random(1).choices(range(VOCAB), k=90)]
    return [
        Request(
            f"{index} {seed}",
            PROMPT[:40] + tail,
            TokenParams(max_tokens=12, seed=seed, temperature=seed),
            adapter=adapter,
        )
        for seed, tail in enumerate(tails)
        for index, adapter in enumerate([None, *adapters])
    ]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("qwen3_5_moe", {"quantization": "int4"}),
        pytest.param("mistral", {"quantization": "int8"}, marks=pytest.mark.full),
        pytest.param("glm4_moe", {"quantization": "fp8"}, marks=pytest.mark.full),
        pytest.param("qwen2", {"dtype": "float16"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_each_request_gets_the_bits_that_it_gets_alone(built, tmp_path, name, options):
    folder = built(name)[1]
    kinds = [{"rank": 16}, {"rank": 3}, {"rank": 8, "modules": ("v_proj", "lm_head")}]
    adapters = [
        open_adapter(
            build_adapter(tmp_path / str(seed), folder, seed=seed, **kind),
            folder,
            dtype=options.get("dtype", "auto"),
        )
        for seed, kind in enumerate(kinds)
    ]
    model, alone = InlineModel(folder, CpuKernels(threads=2), **options), mixed_requests(adapters)
    model.run(*([each] for each in alone), lora=room(model), prefix_caching=False, eager=True)
    assert len({each.checksums[0] for each in alone}) == len(alone)

    waves = mixed_requests(adapters), mixed_requests(adapters)
    model.run(
        *waves,
        lora=room(model, 3, max_lora_rank=32),
        max_tokens=150,
        snapshots=24 if model.model.spec.delta else None,
    )
    assert [request.cached_tokens for request in waves[1]] == [32] * 4 + [128] * 4
    assert trace(waves[0]) == trace(waves[1]) == trace(alone)

    model.run(in_turns := mixed_requests(adapters), lora=room(model, 2), max_span=7, num_blocks=14)
    assert trace(in_turns) == trace(alone)

    model.run(without_lora := mixed_requests([]))
    assert trace(without_lora) == trace(alone[::4])
