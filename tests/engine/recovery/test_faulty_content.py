"""A faulty request harms only itself: its retries are refused, and the others keep running."""

import itertools

import pytest

from llmkit.engine.limits import Limits
from llmkit.engine.recovery.blocklist import MAX_ENTRIES, Blocklist
from llmkit.engine.request import Request, TokenParams
from tests.support.fake_worker import TOKENS, FakeConstraint, run_alone
from tests.support.simulation import CRASH, CRASHED, HUNG, Simulation

LIMITS = Limits(
    num_blocks=2000, block_size=4, max_model_len=400, max_seqs=32, max_tokens=512, max_span=512
)
PROMPT = [3, CRASH, 4]


def request(name="r", prompt=PROMPT, constraint=None, salt="", output=(), **params):
    params = TokenParams(**{"max_tokens": 300, "temperature": 1.0} | params)
    made = Request(name, prompt, params, salt, constraint=constraint)
    made.tokens.extend(output)
    return made


def failing_on(token, cause=CRASHED, **options):
    def fails(inputs):
        return cause if any(token in span for span in inputs) else None

    return Simulation(LIMITS, fails=fails, **options)


def start_streams(world, count=16):
    streams = [request(f"stream {n}", [TOKENS[n % 9]] * (n + 1)) for n in range(count)]
    for stream in streams:
        world.add(stream)
    for _ in range(8):
        world.turn()
    return streams


def check_streams(world, streams):
    world.run([])
    for stream in streams:
        wanted, _ = run_alone(stream.tokens[: stream.prompt_len], stream.params)
        assert [output.token_id for output in world.outputs[stream.id]] == wanted
    assert not (world.gave_up or world.scheduler.requests or world.supervisor._records)


@pytest.mark.parametrize("streams", [0, 16])
@pytest.mark.parametrize("timeout", [0.5, 1, 2, 5])
@pytest.mark.parametrize("cause", [CRASHED, HUNG])
def test_a_client_that_times_out_and_retries_is_identified(cause, timeout, streams):
    world = failing_on(CRASH, cause, step_timeout=3)
    streams = start_streams(world, streams)
    for attempt in range(200):
        name, sent = f"attempt {attempt}", world.now
        world.add(request(name, seed=attempt))
        while world.now < sent + timeout and not world.has_ended(name):
            world.turn()
        if world.outputs[name]:
            break
        world.abort(name)
    (output,) = world.outputs[name]
    assert "fails alone" in world.conclusions[output.error.incident_id]
    failures = world.failures
    world.add(request("later", seed=1000))
    assert world.outputs["later"][0].error.incident_id == output.error.incident_id
    check_streams(world, streams)
    assert world.failures == failures <= 2 + 5 + 2


@pytest.mark.parametrize("failures", [2, 3, 4])
def test_a_new_request_with_the_id_of_an_abandoned_suspect_is_not_blamed(failures):
    world = failing_on(CRASH)
    streams = start_streams(world, 1)
    world.add(request("reused"))
    while world.failures < failures:
        world.turn()
    world.abort("reused")
    world.aborted.clear()
    world.add(innocent := request("reused", [1, 2]))
    check_streams(world, [*streams, innocent])
    assert world.blocklist.describe(world.now) == []


def test_a_client_that_leaves_after_one_crash_causes_no_second():
    world = failing_on(CRASH)
    streams = start_streams(world)
    world.add(request("once"))
    while not world.failures:
        world.turn()
    world.abort("once")
    check_streams(world, streams)
    assert world.failures == 1


@pytest.mark.parametrize("place", [0, 7, 16])
def test_streams_that_are_not_suspects_get_tokens_between_trials(place):
    world, seen = failing_on(CRASH), []
    streams = [request(f"stream {n}", [TOKENS[n % 9]] * (n + 1)) for n in range(16)]
    for each in [*streams[:place], request("faulty"), *streams[place:]]:
        world.supervisor.add(each, 0)
        world.outputs[each.id] = []

    def note_progress():
        search = world.supervisor._search
        if search and search.in_trial and world.worker is None:
            cleared = [each for each in streams if each.id not in search.suspects]
            seen.append((world.failures, {each.id: each.output_len for each in cleared}))

    world.on_change = note_progress
    world.supervisor.pump(0)
    check_streams(world, streams)
    at_failures = list(dict(seen).values())
    assert len(at_failures[-1]) == 16
    for before, after in itertools.pairwise(at_failures):
        assert all(after[name] > length for name, length in before.items())


def test_the_turns_of_other_requests_do_not_count_against_the_blame_timeout():
    world = failing_on(CRASH, blame_timeout=30)
    streams = start_streams(world)

    def make_turns_slow():
        search = world.supervisor._search
        world.now += 10 * bool(search and not search.in_trial)

    world.on_change = make_turns_slow
    world.add(request("faulty"))
    check_streams(world, streams)
    assert "makes the worker fail" in str(world.outputs["faulty"][0].error)


def test_the_control_request_never_has_the_faulty_token():
    world = failing_on(0).run([request("faulty", [0, 1, 2])])
    assert "makes the worker fail" in str(world.outputs["faulty"][0].error)


@pytest.mark.parametrize(
    ("failed", "later", "refused"),
    [
        ({}, {"seed": 9, "max_tokens": 0, "salt": "other", "name": "other"}, True),
        ({}, {"prompt": [*PROMPT, 1]}, False),
        ({}, {"top_k": 2}, False),
        ({"logit_bias": {1: 1.0, 2: 2.0}}, {"logit_bias": {2: 2.0, 1: 1.0}}, True),
        ({"logit_bias": {1: 1.0}}, {"logit_bias": {1: 2.0}}, False),
        ({"constraint": FakeConstraint(1)}, {"constraint": FakeConstraint(1)}, True),
        ({"constraint": FakeConstraint(1)}, {"constraint": FakeConstraint(2)}, False),
        ({"output": [5, 6]}, {"max_tokens": 3}, True),
        ({"output": [5, 6]}, {"max_tokens": 2}, False),
        ({"output": [5, 6]}, {"seed": 9}, False),
        ({"output": [5, 6], "temperature": 0.0}, {"seed": 9, "temperature": 0.0}, True),
    ],
)
def test_only_a_request_that_would_compute_the_same_is_refused(failed, later, refused):
    blocklist = Blocklist(ttl=10)
    blocklist.block(request(**failed), "incident", now=0)
    assert blocklist.check(request(**later), now=9) == ("incident" if refused else None)


def test_the_blocklist_is_bounded_and_expires():
    blocklist = Blocklist(ttl=5000)
    requests = [request(prompt=[index]) for index in range(MAX_ENTRIES + 1)]
    for index, each in enumerate(requests):
        blocklist.block(each, f"incident {index}", now=index)
        blocklist.suspect(each, now=0)
    assert [blocklist.is_suspected(each, 599) for each in requests[:2]] == [False, True]
    assert not blocklist.is_suspected(requests[1], 600)
    assert [blocklist.check(each, 5000) for each in requests[:2]] == [None, "incident 1"]
    oldest, *others = blocklist.describe(5000)
    assert (oldest.refusals, oldest.expires_in, len(others)) == (1, 1, MAX_ENTRIES - 1)
    assert blocklist.check(requests[1], 5001) is None
