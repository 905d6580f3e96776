"""A wrong draft head only lowers the acceptance rate, so its logits are checked directly."""

import functools
import random

import pytest
import torch

from llmkit.bench.kernels.command import _find_spec
from llmkit.checkpoint import footprint, open_models
from llmkit.config.bench_kernels import KernelsBenchConfig
from llmkit.config.engine import EngineConfig
from llmkit.engine.request import Request, TokenParams
from llmkit.errors import ConfigError, ModelError
from llmkit.kernels.cpu import CpuKernels
from llmkit.kernels.reference import ReferenceKernels
from llmkit.models import load_model
from tests.support.checkpoints import build_checkpoint, edit_json
from tests.support.draft_heads import (
    VOCAB,
    AlwaysDrafts,
    build_with_eagle3,
    build_with_mtp,
    reference_drafts,
)
from tests.support.families import build_family
from tests.support.inline import InlineModel

MTP_FAMILIES = ("glm4_moe", "deepseek_v3", "qwen3_5", "qwen3_5_moe")
EAGLE3 = {
    "paper": ("llama", "paper", [2, 3, 3], {"every": 3}),
    "modelopt": ("gpt_oss", "modelopt", [1], {"norm_before_fc": True}),
    "speculators": (
        "gemma4_small",
        "speculators",
        [0, 2, 4],
        {"norm_before_residual": True, "own_embedding": True, "every": 2},
    ),
    "normed": ("qwen3_5", "modelopt", [1], {"fc_norm": True, "norm_output": True}),
}
PROMPT = random.Random(0).choices(range(VOCAB), k=45)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Gives a target's folder, its --speculative-config, and the head's reference."""

    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        if name in MTP_FAMILIES:
            target, reference = build_with_mtp(folder, name)
            return target, {"method": "mtp"}, reference
        *arguments, options = EAGLE3[name]
        target, head, reference = build_with_eagle3(folder, *arguments, **options)
        return target, {"method": "eagle3", "model": str(head)}, reference

    return build


def requests(**params):
    return [
        Request(str(n), PROMPT[: 45 - 20 * n], TokenParams(max_tokens=9 + 3 * n, seed=n, **params))
        for n in range(2)
    ]


def trace(batch):
    return [(list(request.tokens), list(request.checksums)) for request in batch]


def record_drafts(found):
    """Append each draft token's slot, position and logits to `found`, and None before each step."""

    def install(runner):
        drafter = runner.drafter
        launch, propose = drafter.runner.launch, drafter.propose

        def spy(step):
            launch(step)
            logits = drafter.runner._head._logits(len(step.slots)).clone()
            found[-1] += zip(step.slots.tolist(), step.starts.tolist(), logits, strict=True)

        drafter.runner.launch = spy
        drafter.propose = lambda step: (found.append([]), propose(step))

    return install


def assert_drafts_as_the_reference(model, reference, batch, **sizes):
    steps, compared = [], 0
    model.run(batch, proposer=AlwaysDrafts(3), on_start=record_drafts(steps), **sizes)
    for step in steps:
        for slot, request in enumerate(batch):
            if rows := [(position, logits) for s, position, logits in step if s == slot]:
                wanted = reference_drafts(reference, request.tokens[: rows[0][0] + 1], len(rows))
                got = [logits for _, logits in rows]
                torch.testing.assert_close(got, wanted, atol=1e-3, rtol=0)
                compared += len(rows)
    return compared


@pytest.mark.parametrize("name", [*MTP_FAMILIES, *EAGLE3])
def test_draft_logits_are_those_of_the_reference(built, name):
    target, plan, reference = built(name)
    for kernels in (CpuKernels(threads=2), ReferenceKernels(torch.device("cpu"))):
        model = InlineModel(target, kernels, dtype="float32", speculative_config=plan)
        sizes = {"max_span": 16, "prefix_caching": False}
        assert assert_drafts_as_the_reference(model, reference, requests(), **sizes) > 25


def test_a_repeated_step_drafts_the_same_tokens(built):
    target, plan, _ = built("paper")
    drafts = []

    def repeat_steps(runner):
        run = runner.run

        def thrice(step):
            results = [run(step) for _ in range(3 if step.draft_counts.any() else 1)]
            drafts.append({tuple(result.drafts.tolist()) for result in results})
            return results[-1]

        runner.run = thrice

    model = InlineModel(target, CpuKernels(threads=2), speculative_config=plan)
    model.run(requests(temperature=0), proposer=AlwaysDrafts(3), on_start=repeat_steps, depth=1)
    assert len(drafts) > 5 and all(len(each) == 1 for each in drafts)


@pytest.mark.full
@pytest.mark.parametrize("name", ["deepseek_v3", "paper"])
def test_draft_logits_on_the_triton_kernels(built, name, pytestconfig):
    from llmkit.kernels.triton import TritonKernels

    target, plan, reference = built(name)
    kernels = TritonKernels(
        torch.device("cuda:0" if pytestconfig.getoption("--gpu") else "cpu"), torch.float32
    )
    model = InlineModel(target, kernels, dtype="float32", speculative_config=plan)
    batch = [Request("", PROMPT[:3], TokenParams(max_tokens=4))]
    sizes = {"max_tokens": 4, "max_model_len": 32, "max_seqs": 1, "eager": True, "depth": 1}
    assert assert_drafts_as_the_reference(model, reference, batch, **sizes) >= 2


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_moe", "modelopt", "speculators"])
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_a_head_changes_no_bit_with_cache_hits_and_preemptions(built, name, cache):
    target, plan, _ = built(name)
    # With few tokens to choose from, some drafts are right.
    params = {"temperature": 1.0, "logit_bias": dict.fromkeys([18, 24], 30.0)}
    InlineModel(target, CpuKernels(2), kv_cache_dtype=cache).run(wanted := requests(**params))
    model = InlineModel(target, CpuKernels(2), kv_cache_dtype=cache, speculative_config=plan)
    first, second = requests(**params), requests(**params)
    counters = model.run(first, second, proposer=AlwaysDrafts(4)).counters
    assert trace(first) == trace(second) == trace(wanted) and second[0].cached_tokens == 32
    assert 0 < sum(counters.accepted_by_position) < counters.draft_tokens
    model.run(squeezed := requests(**params), proposer=AlwaysDrafts(4), num_blocks=5)
    assert trace(squeezed) == trace(wanted)


@pytest.mark.parametrize("name", [*MTP_FAMILIES, *EAGLE3])
def test_the_footprint_is_what_gets_loaded(built, name):
    target, plan, _ = built(name)
    for options in ({}, {"load_format": "dummy"}, {"quantization": "int8"}):
        checkpoint = opened(target, plan, **options)
        (_, (spec, shard)), sizes = footprint.parts_of(checkpoint, 1, 2, 1), []
        load_model(checkpoint.draft, ReferenceKernels(torch.device("cpu")), shard, 0, sizes.append)
        assert sum(sizes) == footprint.parameter_count(spec, shard)


def opened(model, plan, **options):
    options |= {"model": str(model), "speculative_config": plan}
    return open_models(EngineConfig.from_options(options))


def test_a_model_without_an_mtp_head_is_refused(tmp_path, tiny_model):
    with pytest.raises(ConfigError, match="only in the families deepseek_v3, glm4_moe"):
        opened(tiny_model, {"method": "mtp"})
    saved, _ = build_family(tmp_path, "glm4_moe")
    with pytest.raises(ConfigError, match=r"lacks the MTP head's 'model\.layers\.2\.eh_proj'"):
        opened(saved, {"method": "glm4_moe_mtp"})
    edit_json(saved / "config.json", num_nextn_predict_layers=0)
    (saved / "model.safetensors").unlink()  # so the refusal needs no weights
    with pytest.raises(ConfigError, match="num_nextn_predict_layers 0"):
        opened(saved, {"method": "mtp"})


def test_an_mtp_head_may_come_from_another_copy_of_the_model(built):
    published, plan, _ = built("glm4_moe")
    checkpoint = opened(published.with_name("saved"), plan | {"model": str(published)})
    assert (checkpoint.draft.folder, checkpoint.draft_head.method) == (str(published), "mtp")


def test_an_eagle3_head_is_recognised_and_must_fit(built, tiny_model, tmp_path):
    target, plan, _ = built("paper")
    head = opened(target, {"model": plan["model"]}).draft_head
    assert (head.method, head.target_layers, head.vocab_size) == ("eagle3", (2, 3, 3), 168)
    with pytest.raises(ConfigError, match=r"reads the layers \[2, 1, -1\], and the model has 2"):
        opened(tiny_model, plan)
    with pytest.raises(ConfigError, match="hidden states of 96 values, and the model's have 48"):
        opened(build_checkpoint(tmp_path, hidden_size=48), plan)
    with pytest.raises(ConfigError, match="is no EAGLE3 head"):
        opened(target, plan | {"model": str(target)})
    with pytest.raises(ConfigError, match="is a draft head"):
        opened(plan["model"], None)
    with pytest.raises(ConfigError, match="is a draft head"):
        _find_spec(KernelsBenchConfig(model=plan["model"]))
    with pytest.raises(ModelError, match="num_hidden_layers 2"):
        opened(plan["model"], None, hf_overrides={"num_hidden_layers": 2})
