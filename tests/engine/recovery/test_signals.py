"""Whenever any rank is killed or stopped, every stream equals an undisturbed run."""

import contextlib
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL, SIGSTOP

import psutil
import pytest

from llmkit import LLM, SamplingParams
from tests.support.rig import HANG_AFTER, JOBS, PENALTIES, Rig, until
from tests.support.servers import has_ended

CAUSES = {SIGKILL: ("crash", "killed from outside by SIGKILL"), SIGSTOP: ("hang", "is stopped")}
MOMENTS = ("idle", "prefill", "decode", "takeover")
COLD_MOMENTS = ("loading", "warm-up", "rebuild")  # which only a restart without kept memory has
DEFAULT_CASES = {
    (1, 0, SIGKILL, "idle"),
    (1, 0, SIGSTOP, "prefill"),
    (1, 0, SIGKILL, "takeover"),
    (2, 0, SIGSTOP, "decode"),
}


def cases(ranks):
    """One rank takes both signals at every moment. Two ranks take turns."""
    for index, moment in enumerate(MOMENTS):
        for turn, number in enumerate((SIGKILL, SIGSTOP)):
            rank = (index + turn + 1) % ranks
            marks = [] if (ranks, rank, number, moment) in DEFAULT_CASES else [pytest.mark.full]
            yield pytest.param(
                rank, number, moment, marks=marks, id=f"{number.name}-{rank}-{moment}"
            )


def open_rig(model, ranks, **options):
    # Small steps make a prefill and a rebuild last for many of them.
    options |= {"max_num_batched_tokens": 8, "step_timeout": HANG_AFTER}
    return Rig(model, tensor_parallel_size=ranks, **options)


def advance(rig, counter, amount):
    goal = getattr(rig.counters, counter) + amount
    rig.until(lambda: getattr(rig.counters, counter) >= goal)


def has_begun_warm_up(status):
    phases = {worker.phase for worker in status.workers}
    return status.state == "ready" or phases & {"warming up", "collective"}


def reach(rig, moment, draw):
    """Bring the engine to `moment`, and return the incidents that this took."""
    if moment == "prefill":
        advance(rig, "computed_prompt_tokens", draw.randint(1, 250))
    elif moment != "idle":
        advance(rig, "generated_tokens", draw.randint(150, 250))
    if moment in ("idle", "prefill", "decode"):
        return 0
    old = rig.pids
    rig.signal(0, SIGKILL)
    rig.until(lambda: len(set(rig.pids) - set(old)) == len(old))
    if moment == "warm-up":
        rig.until(lambda: has_begun_warm_up(rig.engine.status()))
    elif moment == "rebuild":
        advance(rig, "computed_prompt_tokens", draw.randint(1, 60))
    return 1


def check_survival(rig, expected, rank, number, moment):
    rig.until(lambda: moment != "takeover" or standbys(rig))
    streams = rig.submit(JOBS)
    earlier = reach(rig, moment, random.Random(f"{rank} {number.name} {moment}"))
    victims = [psutil.Process(pid) for pid in rig.pids]
    rig.signal(rank, number)
    assert not all(stream.ended for stream in streams)

    assert rig.finish(streams) == expected
    (incident,) = rig.new_incidents()[earlier:]
    kind, words = CAUSES[number]
    assert (incident.kind, incident.rank) == (kind, rank)
    assert words in incident.cause
    assert not any(victim.is_running() for victim in victims)


class TestOneRank:
    @pytest.fixture(scope="class")
    @staticmethod
    def rig(tiny_model):
        with open_rig(tiny_model, 1) as rig:
            yield rig

    @pytest.mark.parametrize(("rank", "number", "moment"), list(cases(1)))
    def test_signal(self, rig, undisturbed, rank, number, moment):
        check_survival(rig, undisturbed(1), rank, number, moment)

    @pytest.mark.parametrize("number", [SIGKILL, SIGSTOP])
    @pytest.mark.full
    def test_a_broken_standby_causes_no_incident(self, rig, undisturbed, number):
        rig.until(lambda: standbys(rig))
        (standby,) = standbys(rig)
        standby.send_signal(number)
        rig.until(lambda: has_ended(standby) or standby.status() == psutil.STATUS_STOPPED)
        check_survival(rig, undisturbed(1), 0, SIGKILL, "decode")
        assert not standby.is_running()

    def test_the_standby_takes_over_and_a_dead_one_is_replaced(self, rig, undisturbed):
        rig.until(lambda: standbys(rig))
        (dead,) = standbys(rig)
        dead.kill()
        rig.until(lambda: standbys(rig) not in ([], [dead]))
        (standby,) = standbys(rig)
        assert not rig.new_incidents()
        check_survival(rig, undisturbed(1), 0, SIGKILL, "decode")
        assert rig.pids == [standby.pid]

    @pytest.mark.parametrize("number", [SIGKILL, pytest.param(SIGSTOP, marks=pytest.mark.full)])
    def test_the_fork_server_may_fail_too(self, rig, undisturbed, number, caplog):
        rig.decode_a_little(streams := rig.submit(JOBS))
        psutil.Process(*rig.pids).parent().send_signal(number)
        if number == SIGSTOP:
            rig.signal(0, SIGKILL)
        assert rig.finish(streams) == undisturbed(1)
        assert [incident.kind for incident in rig.new_incidents()] == ["crash"]
        assert "not kept" not in caplog.text

    def test_restarts_leak_no_descriptor(self, rig, undisturbed, caplog):
        def descriptors():
            rig.until(lambda: standbys(rig) and all(i.dump for i in rig.engine.status().incidents))
            host, worker = psutil.Process(), psutil.Process(*rig.pids)
            return host.num_fds() + worker.parent().num_fds() + worker.num_fds()

        caplog.set_level("INFO", "llmkit")
        expected, before = undisturbed(1), descriptors()
        check_survival(rig, expected, 0, SIGKILL, "decode")
        assert descriptors() <= before
        assert re.search(r"Restarted in .* load .* warm-up .* rebuild ", caplog.text)


class TestTwoRanks:
    @pytest.fixture(scope="class")
    @staticmethod
    def rig(tiny_model):
        with open_rig(tiny_model, 2) as rig:
            yield rig

    @pytest.mark.parametrize(("rank", "number", "moment"), list(cases(2)))
    def test_signal(self, rig, undisturbed, rank, number, moment):
        check_survival(rig, undisturbed(2), rank, number, moment)


@pytest.mark.parametrize("ranks", [1, 2], scope="class")
class TestWithoutKeptMemory:
    @pytest.fixture(scope="class")
    @staticmethod
    def rig(tiny_model, ranks):
        with open_rig(tiny_model, ranks, keep_memory=False) as rig:
            yield rig

    @pytest.mark.full
    @pytest.mark.parametrize("number", [SIGKILL, SIGSTOP])
    @pytest.mark.parametrize("moment", COLD_MOMENTS)
    def test_signal(self, rig, undisturbed, ranks, number, moment):
        rank = (COLD_MOMENTS.index(moment) + number) % ranks
        check_survival(rig, undisturbed(ranks), rank, number, moment)


def standbys(rig):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [psutil.Process(worker.pid) for worker in rig.engine.status().standby]
    return []


@pytest.mark.parametrize(
    ("ranks", "numbers"),
    [(1, [SIGKILL]), pytest.param(2, [SIGKILL, SIGSTOP], marks=pytest.mark.full)],
)
def test_llm_generate(tiny_model, ranks, numbers):
    prompts = ["the rain in spain", "falls mainly"]
    params = SamplingParams(
        n=3, seed=7, max_tokens=100, ignore_eos=True, logprobs=1, prompt_logprobs=1, **PENALTIES
    )

    def generate():
        results = llm.generate(prompts, params, use_tqdm=False)
        return [(result.prompt_logprobs, result.outputs) for result in results]

    async def send_signal(number, tokens):
        await until(lambda: engine.stats().counters.generated_tokens >= tokens)
        os.kill(engine.status().workers[-1].pid, number)

    options = {"tensor_parallel_size": ranks, "step_timeout": HANG_AFTER, "max_model_len": 256}
    with ThreadPoolExecutor(1) as pool, LLM(tiny_model, **options) as llm:
        engine, expected = llm._background.service.engine, generate()
        for number in numbers:
            tokens = engine.stats().counters.generated_tokens + 100
            # On the engine's own loop, so that the signal cannot come too late.
            sending = send_signal(number, tokens)
            struck = pool.submit(llm._background.call, lambda _, sending=sending: sending)
            assert generate() == expected
            struck.result()
        kinds = [incident.kind for incident in engine.status().incidents]
        assert kinds == [CAUSES[number][0] for number in numbers]
