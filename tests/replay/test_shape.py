"""The step of a vLLM log, filled with synthetic tokens."""

import pytest

from llmkit.engine.recovery.dumps.reader import read_dump
from tests.replay.logs import samples

SHAPE = [
    {"id": name, "computed_tokens": computed, "scheduled_tokens": scheduled}
    for name, computed, scheduled, _ in samples.STEP
]


@pytest.fixture
def log(tiny_model, tmp_path):
    (path := tmp_path / "server.log").write_text(
        samples.illegal_access().replace("acme/tiny", str(tiny_model))
    )
    return path


def test_it_runs_on_the_logs_model_and_says_that_it_is_the_shape_only(replay_here, log):
    result = replay_here(log, "--json")
    report = result.data
    assert (result.returncode, report["verdict"], report["rank"]) == (0, "clean", 1)
    assert report["requests"] == SHAPE and "shape only" in report["notes"][0]
    assert report["differences"] == ["ranks: 1, recorded 2"]
    assert report["advice"][0].endswith(f"{log} --against URL")


@pytest.mark.full
def test_a_shape_that_fails_shrinks_to_a_dump(replay_here, log, tiny_model, tmp_path):
    minimal = tmp_path / "minimal.llmdump"
    flags = ["--model", tiny_model, "--inject-fault", "nan:rows=20", "--minimize", minimal]
    assert replay_here(log, *flags).returncode == 1
    assert [len(tokens) for tokens in read_dump(minimal).arrays.tokens] == [20]
    assert replay_here(minimal).returncode == 1


def test_a_replay_that_needs_more_than_the_log_has_is_refused(refusal, log, tmp_path):
    assert "past the log's last crash, 1" in refusal(log, "--crash", 2)
    assert "no tokens to scrub" in refusal(log, "--scrub", tmp_path / "safe.llmdump")
    log.write_text(samples.worker_error(1, 0, samples.ILLEGAL) + samples.death(5))
    assert "does not hold the step that failed" in refusal(log)
