"""The installed wheel does its main jobs with the newest and the lowest versions that it allows.

`make test-versions` builds those two environments, which hold llmkit and its dependencies alone.
`make test-all` runs the same tests with the pinned versions.
"""

import json
import os
import shutil
import signal
import sys

import pytest

from tests.support import installs
from tests.support.installs import ROOT, clean_env, run
from tests.support.servers import serve, wait_until

# Downloading PyTorch's CUDA build can take longer than the usual limit.
pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]

STORY = {"prompt": "Once upon a time", "max_tokens": 200, "seed": 1, "temperature": 0.8}
FRESH = [pytest.param(name, marks=pytest.mark.versions) for name in ("newest", "lowest")]


@pytest.fixture(scope="module", params=["pinned", *FRESH])
def llmkit(request, tmp_path_factory):
    """The `llmkit` command of a new environment."""
    folder = tmp_path_factory.mktemp(request.param)
    wheel = installs.build_wheel(ROOT, folder)
    if request.param == "pinned":
        bin_folder = installs.install_with_our_dependencies(wheel, folder)
    elif request.param == "newest":
        python = os.environ.get("NEWEST_PYTHON") or installs.newest_python()
        bin_folder = installs.install_fresh(wheel, folder, python, "highest")
    else:
        bin_folder = installs.install_fresh(wheel, folder, "3.11", "lowest-direct")
    yield bin_folder / "llmkit"
    shutil.rmtree(folder)  # it holds gigabytes


@pytest.fixture(scope="module")
def server(llmkit, real_model):
    options = {"command": [llmkit], "cwd": llmkit.parent, "env": clean_env()}
    with serve(real_model, "--max-model-len", 1024, **options) as server:
        yield server


def test_the_doctor_finds_no_fault(llmkit, tmp_path):
    report = run(llmkit, "doctor", cwd=tmp_path)
    sys.stdout.write(report)  # `make test-versions` shows which versions were tested
    assert "torch" in report


def test_it_answers_a_chat_in_the_required_form(server, real_model):
    schema = {"properties": {"city": {"type": "string"}}, "required": ["city"], "type": "object"}
    reply = server.client.chat.completions.create(
        model=real_model,
        messages=[{"role": "user", "content": "Which city is the capital of France?"}],
        response_format={
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": schema | {"additionalProperties": False}},
        },
        temperature=0,
    )
    assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}


def test_a_stream_survives_a_kill_and_the_dump_replays(llmkit, server, real_model, tmp_path):
    request = STORY | {"model": real_model, "extra_body": {"ignore_eos": True}}
    expected = server.client.completions.create(**request).choices[0].text
    (worker,) = server.http.get("/status").json()["workers"]

    stream = server.client.completions.create(**request, stream=True)
    first = next(stream)
    os.kill(worker["pid"], signal.SIGKILL)
    assert "".join(chunk.choices[0].text for chunk in (first, *stream)) == expected

    dump = wait_until(lambda: server.http.get("/status").json()["incidents"][0]["dump"], "a dump")
    replay = run(llmkit, "replay", dump, cwd=tmp_path)
    assert "clean" in replay
    assert "matched the recording" in replay


def test_a_benchmark_runs_and_makes_a_report(llmkit, server, tmp_path):
    workload = ("--num-prompts", "4", "--input-len", "32", "--output-len", "8", "--ignore-eos")
    saving = ("--save-result", "--result-filename", "result.json")
    run(llmkit, "bench", "serve", "--base-url", server.url, *workload, *saving, cwd=tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (4, 32)

    run(llmkit, "bench", "report", "result.json", "--output-dir", "report", cwd=tmp_path)
    assert "plotly" in (tmp_path / "report" / "report.html").read_text()


def test_it_answers_a_file_of_prompts(llmkit, real_model, tmp_path):
    (tmp_path / "in.csv").write_text("prompt\nName a colour.\nName an animal.\n")
    files = ("-i", "in.csv", "-o", "out.jsonl")
    run(llmkit, "run", real_model, *files, "--max-tokens", "8", cwd=tmp_path)
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [bool(row["output"]) for row in rows] == [True, True]
