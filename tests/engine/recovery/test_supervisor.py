import pytest

from llmkit.engine.limits import Limits, StepSize
from llmkit.engine.recovery.throttle import Throttle
from llmkit.engine.request import Request, TokenParams
from llmkit.errors import UnavailableError
from tests.support.simulation import CRASH, CRASHED, KILLED, LEFT, NAN, RIGHT, STARVED, Simulation

LIMITS = Limits(
    num_blocks=900, block_size=4, max_model_len=400, max_seqs=32, max_tokens=512, max_span=512
)


def batch(count, planted=None, length=3):
    planted = planted or {}
    return [
        Request(str(i), [1 + i % 9] * length + [planted.get(i, 1)], TokenParams(max_tokens=30))
        for i in range(count)
    ]


def fails_if(condition, cause=CRASHED):
    return lambda inputs: cause if condition([t for span in inputs for t in span]) else None


def errors(world):
    return {name: last.error for name, (*_, last) in world.outputs.items() if last.error}


@pytest.mark.parametrize("faulty", [0, 13, 31])
def test_one_faulty_request_of_32_fails_alone_within_the_default_restarts(faulty):
    world = Simulation(LIMITS, fails=fails_if(lambda tokens: CRASH in tokens))
    world.run(batch(32, {faulty: CRASH}))
    ((name, error),) = errors(world).items()
    assert name == str(faulty)
    assert error.incident_id in str(error)
    assert not isinstance(error, UnavailableError)
    assert world.failures <= 2 + 5 + 1  # the repeat, the halvings, a second time alone
    assert world.incidents == {"crash": 2}  # the first failure, and the search
    assert list(world.conclusions) == [error.incident_id]


def test_a_faulty_newcomer_is_told_from_the_decoding_streams_in_one_trial():
    world = Simulation(LIMITS, fails=fails_if(lambda tokens: CRASH in tokens))
    *streams, newcomer = batch(17, {16: CRASH})
    for stream in streams:
        world.add(stream)
    while not all(stream.output_len for stream in streams):
        world.turn()
    world.run([newcomer])
    assert (list(errors(world)), world.failures) == (["16"], 2 + 2)


def test_a_request_that_fails_only_on_its_cached_blocks_is_not_blamed():
    def fails(inputs):
        step = world.inbox[0]
        is_fresh = world.scheduler["0"].avoid_cache
        return CRASHED if step.starts[0] >= 20 and not is_fresh else None

    world = Simulation(LIMITS, fails=fails, depth=1)
    world.run(batch(1))
    assert not errors(world) and "No request is blamed" in world.conclusions["incident-2"]


def test_a_request_is_not_removed_before_it_failed_twice_alone():
    crashes = iter([CRASHED])
    world = Simulation(LIMITS, fails=lambda inputs: next(crashes, None)).run(batch(1))
    assert (world.incidents["crash"], errors(world)) == (1, {})


def test_a_lone_request_is_not_removed_unless_it_also_fails_in_a_trial():
    crashes = iter([CRASHED] * 2)
    world = Simulation(LIMITS, fails=lambda inputs: next(crashes, None)).run(batch(1))
    assert (world.failures, errors(world)) == (2, {})


def test_two_restarts_are_enough_to_isolate_a_lone_request():
    world = Simulation(LIMITS, fails=fails_if(lambda tokens: CRASH in tokens), max_restarts=2)
    world.run(batch(1, {0: CRASH}))
    assert not world.gave_up and "makes the worker fail" in str(errors(world)["0"])


def test_a_faulty_pair_runs_apart_at_full_size():
    def together(inputs):
        return CRASHED if {LEFT, RIGHT} <= {h[3] for h in running(inputs)} else None

    def running(inputs):
        return [world.worker.history[slot] for slot in world.inbox[0].slots]

    requests = batch(8, {1: LEFT, 6: RIGHT})
    world = Simulation(LIMITS, fails=together)
    world.run(requests)
    assert not errors(world) and not world.gave_up
    assert {r.id: r.apart_from for r in requests if r.apart_from} == {"1": {"6"}, "6": {"1"}}
    assert world.scheduler.step_size == (512, 32)


@pytest.mark.parametrize("cause", [CRASHED, STARVED])
@pytest.mark.parametrize("count", [1, 8])
def test_steps_that_are_too_large_shrink_and_fail_no_request(cause, count):
    world = Simulation(LIMITS, fails=fails_if(lambda tokens: len(tokens) > 100, cause))
    world.run(batch(count, length=300))
    assert not errors(world) and not world.gave_up


def test_outside_kills_fail_no_request_however_often_they_hit_the_same_step():
    kills = iter([KILLED] * 5)
    world = Simulation(LIMITS, fails=lambda inputs: next(kills, None)).run(batch(1))
    assert not errors(world) and not world.gave_up
    assert world.scheduler.step_size == (512, 32)


@pytest.mark.parametrize("count", [1, 32])
def test_a_device_that_fails_every_step_is_given_up_without_isolating_a_request(count):
    world = Simulation(LIMITS, fails=lambda inputs: CRASHED).run(batch(count))
    assert world.gave_up
    assert not any(world.outputs.values())


def test_restarts_without_a_token_are_counted_exactly():
    world = Simulation(LIMITS, fails=lambda inputs: KILLED, max_restarts=3).run(batch(2))
    assert (world.gave_up, world.incidents["crash"]) == (True, 4)


@pytest.mark.parametrize("seconds", [0, 3600])
def test_an_idle_server_that_is_killed_again_and_again_is_never_given_up(seconds):
    world = Simulation(LIMITS, max_restarts=1)
    for _ in range(5):
        world.now += seconds
        world.fail(KILLED)
        world.run([])
    assert not world.gave_up


def test_past_the_time_budget_the_remaining_suspects_get_a_retryable_error():
    world = Simulation(LIMITS, fails=fails_if(lambda tokens: CRASH in tokens), blame_timeout=2)
    world.run(batch(32, {0: CRASH}))
    failed = errors(world)
    assert "0" in failed and 1 < len(failed) < 32
    assert all(isinstance(error, UnavailableError) for error in failed.values())


def test_only_requests_that_arrived_during_a_long_recovery_time_out():
    world = Simulation(LIMITS, recovery_queue_timeout=5)
    before, during = batch(2)
    world.add(before)
    world.fail(KILLED)
    world.ready_at += 10
    world.run([during])
    assert {name: type(error) for name, error in errors(world).items()} == {"1": UnavailableError}


def test_non_finite_values_cost_one_retry_one_incident_and_no_restart():
    world = Simulation(LIMITS, depth=1).run(batch(4, {2: NAN}))
    assert list(errors(world)) == ["2"]
    assert dict(world.incidents) == {"non-finite": 1}
    assert sum(NAN in step.tokens for step in world.steps) == 2


def test_requests_have_records_only_until_they_have_recovered():
    world, records = Simulation(LIMITS), []
    world.on_change = lambda: records.append(len(world.supervisor._records))
    for request in batch(4):
        world.add(request)
    for _ in range(10):
        world.turn()
    assert not any(records)
    world.fail(CRASHED)
    assert records[-1] == 4
    while world.supervisor.state != "ready" or world.supervisor.rebuilding:
        world.turn()
    for _ in range(10):
        world.turn()
    assert len(world.scheduler.running) == 4 and records[-1] == 0


def test_the_throttle_restores_the_size_and_waits_longer_if_that_fails():
    throttle = Throttle(StepSize(2048, 128))
    assert throttle.halve(StepSize(1000, 40), now=0) == (500, 20)
    assert throttle.size(29) == (500, 20)
    assert throttle.size(31) == (1000, 40)
    assert throttle.halve(StepSize(1000, 40), now=32) == (500, 20)
    assert throttle.size(91) == (500, 20)
    assert throttle.size(10_000) == (2048, 128)
