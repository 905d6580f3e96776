"""Which draft tokens are proposed, when proposing stops, and the options that turn it on."""

import random

import pytest

from llmkit.config.options import build_section
from llmkit.config.speculation import SpeculationConfig
from llmkit.engine.kv.block_table import BlockTable
from llmkit.engine.masks import SlowConstraint
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.scheduler.placement import Placement, Span, build_step
from llmkit.engine.speculation.costs import StepCostModel
from llmkit.engine.speculation.draft import DraftHeadProposer, DraftModelProposer
from llmkit.engine.speculation.ngram import NgramProposer
from llmkit.errors import ConfigError
from tests.support.fake_worker import FakeConstraint


def placed(prompt, output, max_tokens=10_000, **params):
    request = Request("r", prompt, TokenParams(max_tokens=max_tokens, **params))
    request.tokens.extend(output)
    placement = Placement(request, b"")
    placement.tables = [BlockTable(window=0, block_size=16)]
    return placement


def with_costs(proposer, fixed=0.010, per_row=0.001):
    proposer.costs.fixed, proposer.costs.per_row = fixed, per_row
    return proposer


def ngram(**costs):
    return with_costs(NgramProposer(4, range(2, 6)), **costs)


def test_ngram_proposes_what_followed_the_longest_match():
    prompt = [1, 2, 3, 4, 50, 51, 52, 9, 3, 4, 60, 61]
    assert ngram(per_row=1e-9).propose(placed(prompt, [2, 3, 4]), 1) == [50, 51, 52, 9]
    assert ngram(per_row=1e-9).propose(placed(prompt, [7, 3, 4]), 1) == [60, 61, 7, 3]
    assert ngram(per_row=1e-9).propose(placed([8, 9, 8], [9, 8]), 1) == [9, 8, 9, 8]
    assert not ngram().propose(placed(prompt, [7, 4]), 1)


def test_every_ngram_draft_follows_a_real_match():
    draw = random.Random(0)
    alphabet = [1, 256, 257, 65536, 0]  # their bytes match across the tokens' bounds
    proposer, placement = ngram(per_row=1e-9), placed(draw.choices(alphabet, k=9), [1])
    tokens = placement.request.tokens
    for _ in range(300):
        known = tokens.tolist()
        followers = {known[i + 2] for i in range(len(known) - 2) if known[i : i + 2] == known[-2:]}
        drafts = proposer.propose(placement, 1)
        assert drafts[0] in followers if followers else not drafts
        tokens.extend(draw.choices(alphabet, k=draw.randint(1, 3)))


def test_ngram_stops_while_matches_do_not_continue_and_resumes_when_they_do():
    draw, proposer = random.Random(0), ngram(per_row=0.003)
    placement = placed(draw.choices(range(30), k=3000), [1])
    tokens, draft_counts = placement.request.tokens, []
    for index in range(700):
        draft_counts.append(len(proposer.propose(placement, 1)))
        tokens.append(draw.randrange(30) if index < 600 else tokens[index])
    assert sum(draft_counts[:20]) > 5 and sum(draft_counts[400:600]) < 8 and draft_counts[-1] == 4


def test_drafts_respect_max_tokens_min_tokens_and_slow_constraints():
    repeating = [1, 2] * 9
    assert len(ngram().propose(placed(repeating, [1, 2], max_tokens=5), 1)) == 2
    assert not ngram().propose(placed(repeating, [1, 2], min_tokens=3), 1)
    constrained = placed(repeating, [1, 2])
    constrained.request.constraint = FakeConstraint(0)
    assert ngram().propose(constrained, 1)
    constrained.request.constraint = SlowConstraint(FakeConstraint(0), 1.0, print)
    assert not ngram().propose(constrained, 1)


def test_costs_are_learnt_from_noisy_steps_and_a_full_batch_gets_no_drafts():
    draw, costs, placement = random.Random(0), StepCostModel(), placed([1], [2])
    assert costs.min_acceptance(1) > 1
    for _ in range(300):
        drafts = draw.choice([0, 0, 3, 8])
        span = Span(placement, 1, 1 + drafts, 1 + drafts, True, drafts, (2,) * (1 + drafts))
        costs.note(build_step(0, [span]), (0.010 + 0.001 * span.length) * draw.uniform(0.95, 1.05))
    assert (costs.fixed, costs.per_row) == pytest.approx((0.010, 0.001), rel=0.15)
    assert costs.min_acceptance(1) < 0.15 and costs.min_acceptance(64) > 1


def test_a_draft_model_backs_off_and_is_tried_again_seldom():
    proposer, placement, tries = with_costs(DraftModelProposer(4, 0.3)), placed([1] * 9, [2]), []
    for _ in range(3000):
        drafts = len(proposer.propose(placement, 1)) if proposer.is_worthwhile(1) else 0
        if drafts:
            proposer.note_outcome(placement, drafts, 0)
        tries.append(drafts)
    assert tries[0] == 2 and 0 < sum(tries[1000:]) < 2000 * 0.03


def test_a_draft_model_does_not_read_a_long_prompt_for_a_short_answer():
    proposer = with_costs(DraftModelProposer(4, 0.3))
    assert not proposer.propose(placed([1] * 2000, [2], max_tokens=16), 1)
    assert proposer.propose(placed([1] * 100, [2], max_tokens=200), 1)


def test_a_head_drafts_as_far_as_its_tokens_are_accepted():
    proposer, placement = with_costs(DraftHeadProposer(8, 0.05)), placed([1] * 9, [2])
    assert not proposer.propose(placement, 1)  # no worker has its hidden state yet
    placement.tokens_sent, tries = True, []
    for _ in range(2000):
        assert proposer.is_worthwhile(1)
        tries.append(drafts := len(proposer.propose(placement, 1)))
        proposer.note_outcome(placement, drafts, min(drafts, 2))
    assert min(tries[500:]) == 2 and sum(tries[1000:]) < 2100
    assert not proposer.is_worthwhile(64)


def resolve(**options):
    return build_section(SpeculationConfig, options).resolve()


def test_short_flags_equal_the_json_config():
    assert resolve() is resolve(speculative_config={}) is None
    whole = resolve(speculative_config={"method": "ngram", "num_speculative_tokens": 3})
    assert whole == resolve(spec_method="ngram", spec_tokens="3")
    assert whole == resolve(spec_model="[ngram]", spec_tokens=3)
    assert resolve(speculative_config={"model": "small"}).method == "draft_model"
    assert (
        resolve(spec_method="ngram", speculative_config={"prompt_lookup_max": 1}).prompt_lookup_min
        == 1
    )


def test_mtp_has_vllms_other_names_and_its_tuning_keys_get_a_notice(caplog):
    keys = {"method": "qwen3_next_mtp", "moe_backend": "triton"}
    assert resolve(speculative_config=keys) == resolve(spec_method="mtp")
    build_section(SpeculationConfig, {"speculative_config": keys}).log_notices()
    assert "moe_backend has no effect" in caplog.text


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"method": "eagle", "model": "m"}, "not by 'eagle'"),
        ({"num_speculative_tokens": 3}, "needs a draft"),
        ({"method": "eagle3"}, "needs a draft"),
        ({"method": "mtp", "revision": "main"}, "has revision"),
        ({"method": "ngram", "model": "m"}, "has model"),
        ({"model": "m", "prompt_lookup_max": 3}, "has prompt_lookup_max"),
        ({"method": "ngram", "num_speculative_tokens": 0}, ">= 1"),
        ({"method": "ngram", "tree": 2}, "unknown field `tree`"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "above"),
    ],
)
def test_unsupported_options_are_refused(keys, said):
    with pytest.raises(ConfigError, match=said):
        resolve(speculative_config=keys)
