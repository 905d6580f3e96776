from unittest.mock import Mock, call

import pytest

from llmkit.config.engine import SchedulerConfig
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.request_tracker import RequestReport, RequestTracker
from llmkit.errors import RequestError, UnavailableError


def requests(names, prompt_len=4):
    return [Request(name, [1] * prompt_len, TokenParams(max_tokens=9)) for name in names]


def test_the_observer_is_told_of_steps_requests_and_prompts():
    tracker = RequestTracker(SchedulerConfig())
    tracker.observers = [observer := Mock()]
    tracker.admit(requests("ab"), 2, now=1)
    for scheduled, sampled in ((2, 4), (5, 9)):  # the second time after a preemption
        tracker.note_scheduled("a", scheduled)
        tracker.note_token("a", sampled)
        tracker.note_step(4)
    tracker.note_end("a", "stop")
    tracker.note_end("b", "abort")
    both = {"prompt_tokens": 4, "max_tokens": 9, "queued": 1}
    times = {"first_scheduled": 2, "first_token": 4, "last_token": 9}
    assert observer.mock_calls == [
        call.on_step(4, [3], []),
        call.on_step(4, [], [5]),
        call.on_request_end(RequestReport(**both, **times, output_tokens=2, finish_reason="stop")),
        call.on_request_end(RequestReport(**both, finish_reason="abort")),
        call.on_prompt_end(2, 2),
    ]


def test_a_full_queue_refuses_until_there_is_room():
    tracker = RequestTracker(SchedulerConfig(max_num_queued_reqs=3, max_num_queued_tokens=10))
    tracker.admit(requests("ab"), 1, 0)
    with pytest.raises(UnavailableError, match="--max-num-queued-tokens"):
        tracker.admit(requests("c"), 1, 0)
    tracker.note_token("a", 0)
    tracker.admit(requests("c"), 1, 0)
    with pytest.raises(UnavailableError, match="--max-num-queued-reqs"):
        tracker.admit(requests("d", 1), 1, 0)
    for name in "abc":
        tracker.note_end(name, "abort")
    with pytest.raises(RequestError, match="11 prompt tokens"):
        tracker.admit(requests("d", 11), 1, 0)
    tracker.admit(requests("d", 10), 1, 0)
    with pytest.raises(UnavailableError):
        tracker.admit(requests("e", 1), 1, 0)
