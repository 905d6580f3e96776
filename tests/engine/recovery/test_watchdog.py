import pytest

from llmkit.config.engine import RecoveryConfig
from llmkit.engine.recovery.watchdog import Watchdog
from llmkit.util.progress_board import Phase, RankProgress

CONFIG = RecoveryConfig(step_timeout=10, load_timeout=40, compile_timeout=80)


def first_alarm(marks_at, times=None, starting=False, any_stopped=False):
    watchdog = Watchdog(CONFIG)
    for now in times or [tick / 4 for tick in range(800)]:
        if watchdog.check(now, marks_at(now), starting=starting, any_stopped=any_stopped):
            return now
    return None


def test_a_hang_counts_from_the_last_progress_of_any_rank():
    assert (
        first_alarm(lambda now: [RankProgress(work=1), RankProgress(work=int(min(now, 7)))]) == 17
    )


def test_slow_progress_is_no_hang():
    assert first_alarm(lambda now: [RankProgress(work=int(now / 9))]) is None


def test_a_pause_of_the_host_is_no_hang():
    assert first_alarm(lambda now: [RankProgress()], times=[0, 0.25, 500, 500.25, 1000]) is None


@pytest.mark.parametrize(
    ("phase", "stopped", "deadline"),
    [(Phase.LOADING, False, 40), (Phase.COMPILING, False, 80), (Phase.COMPILING, True, 10)],
)
def test_a_start_has_deadlines_of_its_own_unless_a_rank_is_stopped(phase, stopped, deadline):
    assert (
        first_alarm(lambda now: [RankProgress(phase)], starting=True, any_stopped=stopped)
        == deadline
    )


def test_the_deadline_grows_with_the_step_s_work():
    assert first_alarm(lambda now: [RankProgress(), RankProgress(grace=4000)]) == 14


def test_consecutive_pauses_count_as_one_interval_each():
    assert first_alarm(lambda now: [RankProgress()], times=range(0, 40_000, 1000)) is None
