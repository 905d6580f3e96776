"""Draft tokens of a request whose masks change, or take long to compute."""

import time

import numpy as np

from llmkit.engine.limits import Limits
from llmkit.engine.masks import SlowConstraint, watch_mask
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.engine.step import StepResult
from tests.support.draft_heads import AlwaysDrafts


class ChangingConstraint:
    """Each mask differs and is cached. From `slow_from` on, one takes 30 ms on a fake clock."""

    def __init__(self, slow_from):
        self.slow_from, self.tokens, self.cached, self.clock = slow_from, 0, None, 0.0

    def mask(self):
        if self.cached is None:
            self.clock += 0.03 * (self.tokens >= self.slow_from)
            self.cached = bytes([255, self.tokens, 0, 0])
        return self.cached

    def advance(self, token_id):
        self.tokens, self.cached = self.tokens + 1, None


def run_steps(constraint, proposer, temperature, count):
    """Run `count` steps in which every sample equals its draft, and return the request."""
    sizes = {"num_blocks": 20, "block_size": 16, "max_model_len": 128, "max_seqs": 2}
    limits = Limits(**sizes, max_tokens=64, max_span=64, max_drafts=8)
    scheduler = Scheduler(limits, b"", compare_checksums=False, proposer=proposer)
    request = Request("a", [1, 2], TokenParams(max_tokens=25, temperature=temperature))
    request.constraint = constraint
    scheduler.add(request)
    for _ in range(count):
        step = scheduler.schedule()
        watch_mask(request, lambda: None)
        rows, ints, floats = int(step.logit_counts.sum()), np.zeros(0, "i"), np.zeros(0, "f")
        result = StepResult(
            step_id=step.id,
            finite=np.ones(1, np.uint8),
            checksums=np.zeros(rows, np.int64),
            tokens=np.ones(rows, np.int32),
            drafts=np.ones(int(step.draft_counts.sum()), np.int32),
            logprobs=floats,
            ranks=ints,
            top_width=0,
            top_ids=ints,
            top_logprobs=floats,
        )
        scheduler.commit(result)
    return request


def test_a_commit_computes_at_most_one_slow_mask(monkeypatch):
    constraint = ChangingConstraint(slow_from=3)
    monkeypatch.setattr(time, "thread_time", lambda: constraint.clock)
    request = run_steps(constraint, AlwaysDrafts(8), temperature=0, count=2)
    assert (request.output_len, constraint.clock) == (3, 0.03)
    watch_mask(request, lambda: None)
    assert type(request.constraint) is SlowConstraint


def test_a_changed_mask_does_not_count_as_a_rejection():
    proposer, outcomes = AlwaysDrafts(8), []
    proposer.note_outcome = lambda placement, *outcome: outcomes.append(outcome)
    run_steps(ChangingConstraint(slow_from=99), proposer, temperature=1, count=4)
    assert outcomes == [(0, 0)] * 3
