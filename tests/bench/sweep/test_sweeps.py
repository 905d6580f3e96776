"""Whole sweeps, against mock servers."""

import asyncio
import contextlib
import json
import shlex
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import httpx
import psutil
import pytest

from llmkit.bench.options.serve import BenchConfig
from llmkit.bench.serve.target import probe_for
from llmkit.bench.sweep.server import ManagedServer
from llmkit.cli import main
from tests.support.mock_server import mock_server
from tests.support.servers import LLMKIT, has_ended, wait_until
from tests.support.virtual_bench import virtual_mock_server

SMALL = "--input-len 8 --output-len 4 --num-prompts 2"
SECRET = "s3cr3t-value"


def mock_processes(parent):
    found = [each for each in parent.children(recursive=True) if not has_ended(each)]
    return [each for each in found if "tests.support.mock_server" in each.cmdline()]


def test_a_grid_with_repeats_a_skipped_cell_and_a_resume(sweep, tmp_path):
    with mock_server(max_model_len=100) as mock:
        options = f"--base-url {mock.url} --output-len 4 --num-prompts 2 --num-runs 2 --input-len"
        done = sweep(options, "8,200")
        assert done.status == 0
        assert list(done.summary.status) == ["ok", "ok", "skipped"]
        assert "input_len=200" in done.out and "context is 100" in done.out and "±" in done.out
        assert [run["run_number"] for run in done.read("BENCH--input_len=8/summary.json")] == [0, 1]
        run = done.read("BENCH--input_len=8/run=1.json")
        assert (run["input_len"], run["completed"], "p99_e2el_ms" in run) == (8, 2, True)
        assert (run["llmkit"]["server"]["engine"], run["llmkit"]["server"]["version"]) == (
            "mock",
            "1.2.3",
        )

        def prompts():
            return [each.prompt for each in mock.served if each.prompt_tokens == 8]

        sent = prompts()
        assert len(set(sent)) == 4
        assert main([*run["llmkit"]["command"][1:], "--result-dir", str(tmp_path)]) == 0
        assert set(prompts()[4:]) == set(sent[2:])

        assert "holds results: add --resume" in sweep(options, "8,200").err
        assert "other options" in sweep(options, "8,200", "--resume", "--temperature", "0").err
        (done.folder / "BENCH--input_len=8/run=0.json").unlink()
        assert "Runs to make: 1." in sweep(options, "8,200", "--resume", "--dry-run").out
        assert sweep(options, "8,200", "--resume").status == 0
        assert len(prompts()) == 8
        assert done.read("BENCH--input_len=8/run=1.json") == run


def test_a_dry_run_starts_and_writes_nothing(sweep):
    done = sweep(
        "--model M --serve.max-model-len 1K --input-len 128,1024 --num-runs 2 --dry-run",
        "--serve.hf-token",
        SECRET,
        "--extra-body.api_key",
        SECRET,
    )
    assert done.status == 0 and not done.folder.exists() and SECRET not in done.out
    assert "input_len=1024: skipped" in done.out and "Runs to make: 2." in done.out


def test_a_dead_a_hung_and_a_broken_server_are_marked_and_the_sweep_goes_on(
    sweep, mock_command, tmp_path
):
    """Each server fails in its first cell, after the sweep's two probe requests."""
    params = tmp_path / "serve.json"
    params.write_text(
        json.dumps({"dies": {"die_after": 5}, "hangs": {"hang_after": 5}, "broken": {"nope": 1}})
    )
    stops = tmp_path / "stops"
    done = sweep(
        "serve -e night --num-runs 1 --bench-cmd",
        "vllm bench serve --random-input-len 8 --random-output-len 4 --max-concurrency 1",
        *("--num-prompts", "8,1", "--stall-timeout", 3, "--serve-params", params),
        *("--serve-cmd", f"{mock_command} --api-key {SECRET}"),
        *("--stop-cmd", shlex.join(["sh", "-c", f"echo stop >> {stops}"])),
    )
    night = done._replace(folder=done.folder / "night")
    assert done.status == 1
    assert list(night.summary.status) == ["died", "ok", "hang", "ok", "unavailable", "unavailable"]
    failure = night.read("SERVE--dies-BENCH--num_prompts=8/run=0.failure.json")
    assert failure["llmkit_sweep"]["reason"] == "The server exited with status 1."
    assert (failure["die_after"], failure["completed"]) == (5, 3)
    assert "Serving mock" in (night.folder / "logs" / failure["llmkit_sweep"]["log"]).read_text()
    assert "unrecognized arguments: --nope" in night.summary.reason[5]
    assert 'href="./logs/server-3.log"' in (night.folder / "report.html").read_text()
    assert stops.read_text().count("stop") == 5
    assert not mock_processes(psutil.Process())
    files = [path.read_text() for path in done.folder.rglob("*") if path.is_file()]
    assert not any(SECRET in text for text in (*files, done.out, done.err))


def test_an_incident_marks_its_cell_and_a_resume_keeps_the_evidence(sweep):
    with mock_server(incident_after=3) as mock:
        options = f"--base-url {mock.url} {SMALL} --max-concurrency 1,2"
        done = sweep(options, "--no-continue-on-error")
        assert (done.status, list(done.summary.status)) == (1, ["incident"])
        assert "/d/i-1" in done.out
        again = sweep(options, "--resume")
    assert (again.status, list(again.summary.status)) == (0, ["ok", "ok"])
    assert again.read("BENCH--max_concurrency=1/attempt=1/run=0.failure.json")["completed"] == 2
    assert "An earlier attempt was marked" in again.out


@pytest.mark.full
def test_a_hung_external_server_is_waited_for_until_it_gives_a_token(sweep):
    with virtual_mock_server(hang_after=3) as mock:
        done = sweep(
            f"--base-url {mock.url} {SMALL} --max-concurrency 1,2",
            *("--stall-timeout", 1, "--server-ready-timeout", 3),
        )
    assert list(done.summary.status) == ["hang", "unavailable"]


@pytest.mark.full
def test_a_server_that_detaches_is_ended_by_the_stop_command(sweep, mock_command, tmp_path):
    pid, runs = tmp_path / "pid", tmp_path / "runs"
    done = sweep(
        f"{SMALL} --num-runs 2 --show-stdout",
        *("--serve-cmd", shlex.join(["sh", "-c", f"setsid {mock_command} & echo $! > {pid}"])),
        *("--stop-cmd", shlex.join(["sh", "-c", f"kill $(cat {pid})"])),
        *("--after-bench-cmd", shlex.join(["sh", "-c", f"echo run >> {runs}"])),
    )
    assert done.status == 0 and "Serving mock" in done.out and runs.read_text() == "run\nrun\n"
    with contextlib.suppress(psutil.NoSuchProcess):
        server = psutil.Process(int(pid.read_text()))
        wait_until(lambda: has_ended(server), "the server's end")


def test_a_command_that_detaches_during_the_check_has_not_died():
    process = SimpleNamespace(succeeded=False, exit_reason=lambda: "exited with status 0")
    process.descendants = lambda: setattr(process, "succeeded", True)
    server = SimpleNamespace(_process=process, _control=SimpleNamespace(stop_cmd="docker stop"))
    assert ManagedServer.death_reason(server) is None


@pytest.mark.parametrize(
    ("status", "body", "was_reset"),
    [(200, "", True), (200, '{"success": false}', False), (404, "", False)],
)
def test_the_cache_reset_is_optional(monkeypatch, status, body, was_reset):
    async def answer(_, request):
        assert (request.method, request.url.path) == ("POST", "/reset_prefix_cache")
        return httpx.Response(status, text=body)

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", answer)
    assert asyncio.run(probe_for(BenchConfig(), 5).reset_prefix_cache()) is was_reset


@pytest.mark.full
def test_a_files_prompts_that_do_not_fit_are_skipped_too(sweep):
    with mock_server(max_model_len=500) as mock:
        done = sweep(f"burst --base-url {mock.url} --idle 0 --output-len 8,600")
    assert list(done.summary.status) == ["ok", "skipped"] and done.summary.completed[0] == 500


def test_another_server_on_the_port_is_not_measured(sweep):
    with mock_server() as mock:
        done = sweep(SMALL, "--serve-cmd", f"{shlex.quote(sys.executable)} --port {mock.port}")
    assert done.status == 1 and "Another server answers" in done.err and not mock.served


def test_a_wrong_url_is_one_line_at_once_and_leaves_nothing_to_resume(sweep):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = sweep(f"--port {closed.getsockname()[1]}")
    assert done.status == 1 and done.err.count("\n") == 1 and "Nothing answers" in done.err
    assert not list(done.folder.iterdir())


def test_a_search_names_the_limit_that_no_rate_meets(sweep):
    with virtual_mock_server(ttft=0.05) as mock:
        options = f"--base-url {mock.url} --input-len 8 --output-len 2 --duration 0.5"
        done = sweep(options, "--request-rate", 20, "--burstiness", "inf", "--slo", "ttft:p99:10")
    [search] = done.read("BENCH--base/cell.json")["searches"]
    assert [(each["rate"], each["breach"]) for each in search["trials"]] == [
        (20, "ttft:p99:10"),
        (10, "ttft:p99:10"),
    ]
    assert done.status == 1 and "ttft:p99:10 at 10/s" in done.out


@pytest.mark.full
def test_a_search_finds_the_capacity_of_a_server_with_two_slots(sweep):
    with virtual_mock_server(ttft=0.1, slots=2) as mock:
        options = (
            f"--base-url {mock.url} --input-len 8 --output-len 2 --duration 4 --burstiness inf"
        )
        done = sweep(options, "--request-rate", 8, "--slo", "ttft:p90:5000", "--target-rps", 100)
    trials = done.read("BENCH--base/cell.json")["searches"][0]["trials"]
    best = max(each["rate"] for each in trials if each["breach"] is None)
    # It serves 2 / 0.102 requests a second. A trial this short misses a queue that grows slowly.
    assert done.status == 0 and best == pytest.approx(19.6, rel=0.11)
    assert "a growing queue" in done.out


@pytest.mark.full
def test_a_seed_gives_each_server_the_same_requests_and_each_run_its_own(sweep, mock_command):
    done = sweep(f"{SMALL} --seed 1 --num-runs 2 --serve.slots 1,2 --serve-cmd", mock_command)
    first, second, *other_server = done.summary.run_seed
    assert first != second and other_server == [first, second]


@pytest.mark.full
def test_the_idle_time_comes_after_the_warm_up(sweep):
    with virtual_mock_server() as mock:
        assert sweep(f"--base-url {mock.url} {SMALL} --idle 60 --warmup-num-prompts 3").status == 0
    times = [each.received for each in mock.served if each.prompt_tokens == 8]
    assert len(times) == 5 and 60 <= times[3] - times[2] < 61


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.full)]
)
@pytest.mark.usefixtures("sweep")
def test_a_signal_stops_the_server_and_keeps_the_results(tmp_path, mock_command, number):
    options = "--input-len 8 --output-len 4 --max-concurrency 1 --num-prompts 100000"
    command = [*LLMKIT[:1], "-X", "importtime", *LLMKIT[1:], "bench", "sweep", *options.split()]
    command += ["--serve-cmd", mock_command, "-o", tmp_path]
    log = tmp_path / "BENCH--base/run=0.requests.jsonl"
    with (
        (tmp_path / "stderr").open("w+") as stderr,
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr) as process,
    ):
        try:
            wait_until(
                lambda: process.poll() or (log.exists() and log.read_text().count("\n") > 2),
                "a request",
            )
            [server] = mock_processes(psutil.Process(process.pid))
        finally:
            process.send_signal(number)
    assert process.returncode == 130 and has_ended(server)
    assert ",interrupted," in (tmp_path / "summary.csv").read_text()
    imported = {
        line.rpartition("|")[2].strip() for line in (tmp_path / "stderr").read_text().splitlines()
    }
    assert "plotly" in imported and not imported & {"torch", "llmkit.engine"}
