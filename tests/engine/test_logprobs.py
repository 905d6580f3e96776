"""`--logprobs-mode`, `logprob_token_ids` and the whole vocabulary, from the kernels to a replay."""

import dataclasses
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

from llmkit.cli import main
from llmkit.engine.recovery.dumps.checks import check_dump
from llmkit.engine.recovery.dumps.format import Dump
from llmkit.engine.recovery.dumps.reader import read_dump
from llmkit.engine.request import TokenParams
from llmkit.engine.speculation.costs import StepCostModel
from llmkit.engine.speculation.draft import DraftModelProposer
from llmkit.errors import DumpError
from llmkit.kernels.cpu import CpuKernels
from llmkit.kernels.reference import ReferenceKernels
from llmkit.replay.dumps.scrub import scrub
from llmkit.replay.dumps.step_edit import compose, failed_spans
from tests.support.checkpoints import build_checkpoint
from tests.support.crashes import SAMPLE
from tests.support.inline import InlineModel
from tests.support.logprobs import FILTERS, LISTED, WIDE_VOCAB, logprob_jobs, run_inline
from tests.support.rig import Rig

PROMPT = [5, 6, 7, 6]
ALL = TokenParams(max_tokens=4, logprobs=WIDE_VOCAB, seed=1)


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    return build_checkpoint(tmp_path_factory.mktemp("wide"), vocab_size=WIDE_VOCAB)


@pytest.fixture(scope="module")
def cpu_model(wide_model):
    return InlineModel(wide_model, CpuKernels(threads=2))


@pytest.fixture(scope="module", params=["cpu", "reference"])
def model(request, wide_model, cpu_model):
    if request.param == "cpu":
        return cpu_model
    return InlineModel(wide_model, ReferenceKernels(torch.device("cpu")))


def run_modes(model, params, *modes):
    jobs = [(PROMPT, replace(params, logprobs_mode=mode)) for mode in modes]
    return run_inline(model, jobs, together=False)


def dense(entry):
    assert sorted(entry.top_ids) == list(range(WIDE_VOCAB))
    assert entry.top_logprobs == sorted(entry.top_logprobs, reverse=True)
    place = entry.top_ids.index(entry.token_id)
    assert (entry.top_logprobs[place], place + 1) == (entry.logprob, entry.rank)
    return torch.tensor(entry.top_logprobs)[np.argsort(entry.top_ids)]


def test_processed_values_are_those_of_transformers_processors(model):
    params = replace(ALL, **FILTERS, repetition_penalty=1.3, logit_bias={6: 4.0, 9: 2.0})
    processors = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor([[[6], 4.0], [[9], 2.0]]),
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.MinPLogitsWarper(0.01),
            transformers.TopKLogitsWarper(40),
            transformers.TopPLogitsWarper(0.8),
        ]
    )
    modes = ("raw_logits", "raw_logprobs", "processed_logits", "processed_logprobs")
    tokens = list(PROMPT)
    for outputs in zip(*run_modes(model, params, *modes), strict=True):
        logits, *others = (dense(output.logprobs) for output in outputs)
        processed = processors(torch.tensor([tokens]), logits[None])[0]
        assert 1 <= processed.isfinite().sum() < 40
        wanted = [logits.log_softmax(0), processed, processed.log_softmax(0)]
        torch.testing.assert_close(others, wanted)
        [token] = {output.token_id for output in outputs}
        tokens.append(token)


def test_a_greedy_request_has_its_penalties_but_no_filter(model):
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.25}
    params = replace(ALL, top_k=1, logit_bias={6: 50.0}, **penalties)
    runs = run_modes(model, params, "raw_logits", "processed_logits")
    for count, (raw, processed) in enumerate(zip(*runs, strict=True)):
        wanted = dense(raw.logprobs)
        wanted[6] += 50 - 0.5 * (count > 0) - 0.25 * count
        torch.testing.assert_close(dense(processed.logprobs), wanted)


def test_prompt_tokens_are_never_processed(model):
    params = replace(ALL, **FILTERS, prompt_logprobs=WIDE_VOCAB)
    modes = ("raw_logits", "processed_logits", "raw_logprobs", "processed_logprobs")
    logits, same, logprobs, also = (x[0].prompt_logprobs for x in run_modes(model, params, *modes))
    assert (logits, logprobs) == (same, also)
    assert [entry.token_id for entry in logits] == PROMPT[1:]
    torch.testing.assert_close(dense(logits[0]).log_softmax(0), dense(logprobs[0]))


def test_a_token_has_one_value_and_rank_however_it_is_asked_for(model):
    jobs = [(PROMPT, replace(ALL, **each)) for each in ({}, {"logprobs": 5}, LISTED)]
    for outputs in zip(*run_inline(model, jobs, together=False), strict=True):
        whole, top, listed = (output.logprobs for output in outputs)
        assert top == replace(whole, top_ids=whole.top_ids[:5], top_logprobs=whole.top_logprobs[:5])
        assert (listed.top_ids, listed.logprob) == ([400, 3, 21], whole.logprob)
        assert listed.top_logprobs == dense(whole)[listed.top_ids].tolist()
        assert listed.top_ranks == [whole.top_ids.index(token) + 1 for token in listed.top_ids]


def test_values_do_not_depend_on_the_batch(cpu_model, monkeypatch):
    jobs = logprob_jobs(6)
    alone = run_inline(cpu_model, jobs, together=False, eager=True, depth=1, max_tokens=3)
    assert run_inline(cpu_model, jobs) == alone
    monkeypatch.setattr(CpuKernels, "head_rows", 7)  # so that a step has several tiles
    monkeypatch.setattr("llmkit.engine.worker.group_scorer._GROUP_LOGITS", 2 * WIDE_VOCAB)
    assert run_inline(cpu_model, jobs) == alone


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pipeline_parallel_size": 2},
        {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}},
        {"speculative_config": {"num_speculative_tokens": 3}},
    ],
    ids=["plain", "stages", "ngram", "draft model"],
)
def test_values_survive_a_kill_and_the_dump_replays(wide_model, cpu_model, options, monkeypatch):
    monkeypatch.setattr(StepCostModel, "min_acceptance", lambda costs, requests: 0.01)
    monkeypatch.setattr(DraftModelProposer, "_count_drafts", lambda _, placement, room, __: room)
    monkeypatch.setattr(DraftModelProposer, "is_worthwhile", lambda proposer, requests: True)
    if (plan := options.get("speculative_config")) and "method" not in plan:
        options = {"speculative_config": plan | {"model": str(wide_model)}}
    jobs = logprob_jobs(40, logit_bias=dict.fromkeys([20, 21, 22], 30.0))
    with Rig(wide_model, spare_workers=False, **options) as rig:
        rig.decode_a_little(streams := rig.submit(jobs))
        rig.signal(0, signal.SIGKILL)
        rig.finish(streams)
        assert bool(sum(rig.counters.accepted_by_position)) == ("speculative_config" in options)
        [incident] = rig.new_incidents()
        rig.until(lambda: incident.dump)
    for stream, wanted in zip(streams, run_inline(cpu_model, jobs), strict=True):
        assert stream.content == [
            (each.token_id, each.logprobs, each.prompt_logprobs, each.finish_reason, None)
            for each in wanted
        ]
    steps = read_dump(Path(incident.dump)).arrays.steps
    assert any(step.logprobs_modes.any() for step in steps)
    assert any(len(step.listed_ids) for step in steps)
    assert main(["replay", incident.dump, "--trace"]) == 0


def dump_with(**params):
    dump = read_dump(SAMPLE)
    span = failed_spans(dump)[0]
    record = replace(span.record, params=replace(span.record.params, **params))
    return compose(dump.manifest, [dataclasses.replace(span, record=record)], 0)


def test_scrubbing_removes_the_listed_tokens():
    check_dump(dump := scrub(dump_with(**LISTED)))
    assert dump.manifest.requests[0].params.logprob_token_ids == (0, 0, 0)
    assert dump.arrays.steps[0].listed_ids.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("name", "values"), [("listed_ids", [1, 2, 10**6]), ("logprobs", [4]), ("logprobs_modes", [4])]
)
def test_a_dump_with_impossible_options_is_refused(name, values):
    check_dump(dump := dump_with(**LISTED))
    step = replace(dump.arrays.steps[0], **{name: np.array(values, np.int32)})
    with pytest.raises(DumpError, match=r"listed tokens|sampling parameters"):
        check_dump(Dump(dump.manifest, replace(dump.arrays, steps=[step])))
