"""Real dumps, replayed on real workers."""

import pytest
from msgspec.structs import replace

from llmkit.engine.recovery.dumps.folder import save_dump
from llmkit.engine.recovery.dumps.format import Arrays, Dump
from llmkit.engine.recovery.dumps.reader import read_dump
from llmkit.replay.dumps.step_edit import spans_of
from tests.support.checkpoints import build_checkpoint
from tests.support.crashes import FAULTY_TOKEN, GUILTY_ID, SAMPLE, edit_dump, record_dump
from tests.support.families import build_family
from tests.support.rig import HANG_AFTER

NO_FAULT = ("--inject-fault", "none")
TWO_RANKS = {"tensor_parallel_size": 2}


def check_minimized(replay, dump, minimal, said):
    result = replay(dump, "--minimize", minimal, "--json")
    assert (result.returncode, result.data["verdict"]) == (1, "reproduced")
    assert said in result.data["cause"]
    assert len(result.data["requests"]) == 32
    assert result.data["minimized"]["requests"] == [
        {"id": GUILTY_ID, "computed_tokens": 0, "scheduled_tokens": 1}
    ]
    assert read_dump(minimal).arrays.tokens[0].tolist() == [FAULTY_TOKEN]
    return result


def check_clean_without_the_fault(replay, dump):
    result = replay(dump, *NO_FAULT, "--json")
    assert (result.returncode, result.data["verdict"]) == (0, "clean")
    assert result.data["checksums_compared"] > 100
    assert result.data["differences"][0].startswith("injected fault: none, recorded ")
    return result


def test_a_segfault_reproduces_and_shrinks_to_its_token(replay, segfault_dump, tmp_path):
    minimal = tmp_path / "minimal.llmdump"
    result = check_minimized(replay, segfault_dump, minimal, "SIGSEGV (forward at layer 1)")
    assert result.data["rank"] == 0
    assert list(tmp_path.iterdir()) == [minimal] and minimal.stat().st_mode & 0o777 == 0o600
    assert result.data["advice"][-1].endswith(f"{minimal} --scrub scrubbed.llmdump")
    progress = result.stderr.splitlines()
    assert progress.count("Starting workers...") == 1 and len(progress) < 10


def test_without_the_fault_it_is_clean_and_says_what_that_rules_out(replay_here, segfault_dump):
    report = check_clean_without_the_fault(replay_here, segfault_dump).data
    assert "rules out" in report["summary"]
    assert any(step.endswith("--inject-fault none --repeat 50") for step in report["advice"])


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "options", "said"),
    [
        ("raise", {}, "rank 0 raised InjectedFault"),
        ("oom", {}, "rank 0 raised MemoryError"),
        ("nan", {}, f"non-finite values for request '{GUILTY_ID}'"),
        ("hang", {"step_timeout": HANG_AFTER}, "rank 0 hangs"),
        ("segfault,rank=1", TWO_RANKS, "rank 1 died of SIGSEGV"),
        ("hang,rank=1", TWO_RANKS | {"step_timeout": HANG_AFTER}, "rank 1 hangs"),
        ("raise,rank=1,at=collective", TWO_RANKS, "rank 1 raised InjectedFault"),
    ],
)
def test_each_kind_of_fault(replay_here, tiny_model, tmp_path, fault, options, said):
    kind, *where = fault.split(",")
    fault = ",".join([f"{kind}:token={FAULTY_TOKEN}", *where])
    dump = record_dump(tiny_model, tmp_path / "dumps", inject_fault=fault, **options)
    check_minimized(replay_here, dump, tmp_path / "minimal.llmdump", said)
    assert replay_here(tmp_path / "minimal.llmdump", "--bisect").returncode == 1
    check_clean_without_the_fault(replay_here, dump)


def test_repeat_catches_a_fault_that_fires_one_time_in_ten(replay_here, segfault_dump, tmp_path):
    # A NaN ends no worker, so that 250 tries are quick. All of them miss once in 3e11 times.
    rare = f"nan:token={FAULTY_TOKEN},probability=0.1"
    minimal = tmp_path / "minimal.llmdump"
    flags = ["--repeat", 250, "--minimize", minimal, "--minimize-timeout", 0.001, "--json"]
    report = replay_here(segfault_dump, "--inject-fault", rare, *flags).data
    assert report["verdict"] == "reproduced" and 0 < report["failures"] < 75
    assert report["summary"].startswith(f"{report['failures']} of 250 runs failed")
    assert all("--repeat 250" in step for step in report["advice"])
    assert "a smaller dump may exist" in report["notes"][-1]
    assert read_dump(minimal).manifest.incident.cause.kind == "non-finite"


@pytest.mark.full
def test_minimize_honours_repeat(replay_here, segfault_dump, tmp_path):
    rare = f"nan:token={FAULTY_TOKEN},probability=0.1"
    flags = ["--repeat", 150, "--minimize", tmp_path / "minimal.llmdump", "--json"]
    report = replay_here(segfault_dump, "--inject-fault", rare, *flags).data
    assert [request["id"] for request in report["minimized"]["requests"]] == [GUILTY_ID]


@pytest.mark.full
def test_repeat_goes_on_after_a_crash(replay_here, segfault_dump):
    assert replay_here(segfault_dump, "--repeat", 2).stdout.startswith("reproduced: 2 of 2 runs")


@pytest.mark.full
def test_minimize_keeps_two_requests_that_fail_only_together(replay_here, segfault_dump, tmp_path):
    dump = read_dump(segfault_dump)
    step, tokens = dump.arrays.steps[0], [own.tolist() for own in dump.arrays.tokens]
    decoded = tokens[dump.manifest.span_requests[0][0]][step.starts[0]]
    assert decoded not in tokens[-1]
    flags = ["--minimize", tmp_path / "minimal.llmdump", "--json"]
    fault = f"nan:token={FAULTY_TOKEN}+{decoded}"
    kept = replay_here(segfault_dump, "--inject-fault", fault, *flags).data["minimized"]["requests"]
    assert [r["computed_tokens"] + r["scheduled_tokens"] for r in kept] == [1, 1]
    assert kept[1]["id"] == GUILTY_ID


def test_an_outside_kill_is_clean_and_leaves_nothing_to_minimize(replay_here, tiny_model, tmp_path):
    dump = record_dump(tiny_model, tmp_path / "dumps", kill=True)
    outputs = ["--minimize", tmp_path / "minimal.llmdump", "--scrub", tmp_path / "safe.llmdump"]
    result = replay_here(dump, "--bisect", *outputs)
    assert result.returncode == 0 and result.stdout.startswith("clean: ")
    assert "checksums matched" in result.stdout and "Look for the sender" in result.stdout
    assert "nothing to write" in result.stdout and "safe.llmdump" in result.stdout
    assert sorted(tmp_path.rglob("*")) == [dump.parent, dump]


@pytest.fixture
def diverging_dump(segfault_dump, tmp_path):
    dump, path = read_dump(segfault_dump), tmp_path / "diverging.llmdump"
    checksums = [own.copy() for own in dump.arrays.checksums]
    checksums[3][1] ^= 1
    save_dump(Dump(dump.manifest, replace(dump.arrays, checksums=checksums)), path)
    return path


@pytest.mark.parametrize(
    ("flags", "status"), [((), 3), pytest.param(("--bisect",), 125, marks=pytest.mark.full)]
)
def test_a_checksum_mismatch_is_a_divergence(replay_here, diverging_dump, flags, status):
    result = replay_here(diverging_dump, *NO_FAULT, *flags)
    assert result.returncode == status
    assert result.stdout.startswith("diverged: nothing failed, but request cmpl-3 gave")
    assert "position 38" in result.stdout  # its prompt has 38 tokens


def test_bisect_skips_an_unusable_dump(replay_here, tmp_path):
    (path := tmp_path / "cut.llmdump").write_bytes(SAMPLE.read_bytes()[:500])
    assert replay_here(path).returncode == 2
    assert replay_here(path, "--bisect").returncode == 125


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        (("--kernels", "reference"), "kernels: reference, recorded cpu"),
        pytest.param(("-tp", 2), "ranks: 2, recorded 1", marks=pytest.mark.full),
    ],
)
@pytest.mark.full
def test_an_override_is_reported_and_checksums_are_not_compared(
    replay_here, diverging_dump, flags, difference
):
    report = replay_here(diverging_dump, *NO_FAULT, *flags, "--json").data
    assert (report["verdict"], report["checksums_compared"]) == ("clean", 0)
    assert report["differences"][0] == difference
    assert "Checksums were not compared" in report["notes"][0]


def test_other_weights_are_refused(refusal, segfault_dump, tmp_path):
    other = build_checkpoint(tmp_path / "other", seed=1)
    assert "--allow-other-weights" in refusal(segfault_dump, "--model", other)
    smaller = build_checkpoint(tmp_path / "smaller", vocab_size=300)
    assert "vocabulary" in refusal(segfault_dump, "--model", smaller, "--allow-other-weights")


def test_a_missing_model_is_asked_for(refusal):
    assert "/models/tiny, which is not here. Name it with --model" in refusal(SAMPLE)


def test_sizes_that_would_exhaust_the_machine_are_refused(refusal, segfault_dump, tmp_path):
    limits = replace(
        read_dump(segfault_dump).manifest.limits, block_size=2**30, max_model_len=2**30
    )
    dump = read_dump(segfault_dump)
    steps = [
        replace(s, block_counts=s.block_counts * 0 + 1, blocks=s.slots) for s in dump.arrays.steps
    ]
    huge = Dump(replace(dump.manifest, limits=limits), replace(dump.arrays, steps=steps))
    save_dump(huge, tmp_path / "huge.llmdump")
    assert "larger machine" in refusal(tmp_path / "huge.llmdump")


@pytest.mark.full
def test_a_missing_device_gives_no_verdict(replay_here, segfault_dump):
    result = replay_here(segfault_dump, "--device", "cuda:99")
    assert result.returncode == 2 and "--device cuda:99 cannot be used" in result.stderr


@pytest.mark.full
def test_the_stored_sample_reproduces(replay_here, tiny_model):
    report = replay_here(SAMPLE, "--model", tiny_model, "--allow-other-weights", "--json").data
    assert (report["verdict"], report["rank"]) == ("reproduced", 1)


@pytest.mark.full
def test_a_dump_of_a_failed_start_replays_the_start(replay_here, segfault_dump, tmp_path):
    manifest, path = read_dump(segfault_dump).manifest, tmp_path / "start.llmdump"
    save_dump(Dump(replace(manifest, limits=None, requests=[], span_requests=[]), Arrays()), path)
    assert replay_here(path).stdout.startswith("clean: the workers started.")


@pytest.mark.full
def test_a_dump_cannot_choose_where_anything_is_written(replay_here, segfault_dump, tmp_path):
    config = read_dump(segfault_dump).manifest.config
    config["dumps"]["dump_dir"] = config["model"]["download_dir"] = str(tmp_path / "chosen")
    path = edit_dump(segfault_dump, tmp_path / "crash.llmdump", config=config)
    assert replay_here(path).returncode == 1
    assert list(tmp_path.iterdir()) == [path]


def test_a_step_whose_windows_had_freed_blocks_replays_and_shrinks(replay_here, tmp_path):
    model, fault = build_family(tmp_path, "qwen2")[1], f"segfault:token={FAULTY_TOKEN},layer=1"
    dump = record_dump(model, tmp_path / "dumps", inject_fault=fault)
    assert spans_of(read_dump(dump), 0)[0].tables[1].first > 0
    check_minimized(replay_here, dump, tmp_path / "minimal.llmdump", "SIGSEGV")
    check_clean_without_the_fault(replay_here, dump)
