"""On real workers, speculative decoding changes no token and no logprob, at any temperature."""

import signal

import pytest
from msgspec.structs import replace

from llmkit.cli import main
from llmkit.engine.recovery.dumps.reader import read_dump
from llmkit.engine.speculation.costs import StepCostModel
from llmkit.engine.speculation.draft import DraftModelProposer
from llmkit.errors import ConfigError
from tests.support.checkpoints import build_checkpoint
from tests.support.crashes import FAULTY_TOKEN, record_dump
from tests.support.families import build_family
from tests.support.rig import JOBS, Rig

FEW_TOKENS = dict.fromkeys([20, 21, 22], 30.0)
REPEATING = [(prompt, replace(params, logit_bias=FEW_TOKENS)) for prompt, params in JOBS]
NGRAM = {"method": "ngram", "prompt_lookup_min": 1}


@pytest.fixture(autouse=True)
def _rows_are_free(monkeypatch):
    """Otherwise the clock would decide whether any token is drafted."""
    monkeypatch.setattr(StepCostModel, "min_acceptance", lambda costs, requests: 0.01)
    monkeypatch.setattr(
        DraftModelProposer, "_count_drafts", lambda proposer, placement, room, _: room
    )
    monkeypatch.setattr(DraftModelProposer, "is_worthwhile", lambda proposer, requests: True)


def speculating(model, speculative_config, **options):
    return Rig(model, speculative_config=speculative_config, spare_workers=False, **options)


def acceptance(rig):
    assert rig.counters.draft_tokens > 100
    return sum(rig.counters.accepted_by_position) / rig.counters.draft_tokens


@pytest.mark.parametrize(
    "layout",
    [
        {},
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.full),
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.full),
    ],
)
def test_prompt_lookup(tiny_model, layout):
    with speculating(tiny_model, NGRAM, **layout) as rig:
        got = rig.run(REPEATING)
        assert 0.05 < acceptance(rig) < 0.95
        scheduler = rig.engine.replicas[0].supervisor.scheduler
        scheduler.proposer, drafts = None, rig.counters.drafts
        assert rig.run(REPEATING) == got and rig.counters.drafts == drafts


def test_the_model_as_its_own_draft_is_always_right(tiny_model, undisturbed):
    """So the draft model's cache, seeds and penalties all follow the target's."""
    draft = {"model": str(tiny_model), "num_speculative_tokens": 3}
    with speculating(tiny_model, draft, max_num_batched_tokens=64) as rig:
        assert rig.run(JOBS) == undisturbed()
        assert acceptance(rig) == 1


@pytest.mark.full
def test_a_poorer_draft_model_through_a_kill(tiny_model, undisturbed):
    with speculating(tiny_model, {"model": str(tiny_model), "quantization": "int8"}) as rig:
        rig.decode_a_little(streams := rig.submit(JOBS), 20)
        rig.signal(0, signal.SIGKILL)
        assert rig.finish(streams) == undisturbed()
        assert 0.3 < acceptance(rig) < 1
        assert [incident.kind for incident in rig.new_incidents()] == ["crash"]


@pytest.mark.full
def test_an_unrelated_draft_model_on_two_ranks(tiny_model, tmp_path):
    draft = build_checkpoint(tmp_path, seed=1, hidden_size=48, num_hidden_layers=1)
    with speculating(tiny_model, None, tensor_parallel_size=2) as rig:
        wanted = rig.run(JOBS)
    with speculating(tiny_model, {"model": str(draft)}, tensor_parallel_size=2) as rig:
        assert rig.run(JOBS) == wanted and acceptance(rig) < 0.5


@pytest.mark.full
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_a_step_with_draft_tokens_replays(tiny_model, tmp_path, method):
    plan = NGRAM if method == "ngram" else {"model": str(tiny_model)}
    fault = f"segfault:token={FAULTY_TOKEN}"
    dump = record_dump(tiny_model, tmp_path, inject_fault=fault, speculative_config=plan)
    assert any(step.draft_counts.any() for step in read_dump(dump).arrays.steps)
    assert main(["replay", str(dump), "--minimize", str(tmp_path / "least.llmdump")]) == 1
    assert main(["replay", str(dump), "--inject-fault", "none", "--trace"]) == 0
    scrubbed = tmp_path / "scrubbed.llmdump"
    main(["replay", str(dump), "--scrub", str(scrubbed)])
    before, after = (read_dump(path).arrays.steps[0].tails for path in (dump, scrubbed))
    assert (before == after).mean() < 0.1


def test_models_that_cannot_speculate_are_refused(tiny_model, tmp_path):
    other = build_checkpoint(tmp_path / "other", vocab_size=400)
    with (
        pytest.raises(ConfigError, match="same vocabulary"),
        speculating(tiny_model, {"model": str(other)}),
    ):
        pass
    with (
        pytest.raises(ConfigError, match="recurrent"),
        speculating(tiny_model, {"model": str(build_family(tmp_path, "qwen3_5")[1])}),
    ):
        pass
