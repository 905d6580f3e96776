"""`make gpu-check` and `make gpu-wheels`, without the real jobs that they start."""

import json
import os
import platform
import random
import subprocess
import sys
import zipfile
from importlib import metadata

import psutil
import pytest

from benchmarks.gpu_check import ROOT, machine, models, serve, wheels
from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check.jobs import Job
from benchmarks.gpu_check.results import MAX_FILE_BYTES
from benchmarks.gpu_check.stages import STAGES, Settings
from llmkit.checkpoint import open_checkpoint
from llmkit.config.engine import ModelConfig
from tests.support.servers import has_ended, wait_until

THIS_PYTHON = f"cp3{sys.version_info.minor}"
LINUX = f"manylinux_2_31_{platform.machine()}"


def python(name, code, **options):
    return Job(name, ["-c", code], **options)


def write_wheel(folder, name, files):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / name, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return folder / name


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command with these stages. Returns its exit status and the archive's files."""
    monkeypatch.setenv("OUT", str(tmp_path / "out"))
    monkeypatch.setattr(command, "WHEELS", tmp_path / "wheels")
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)

    def run(*arguments, setup=(), **stages):
        plans = {name: lambda *_, jobs=jobs: jobs for name, jobs in stages.items()}
        monkeypatch.setattr(command, "STAGES", plans)
        monkeypatch.setattr(command, "setup", lambda *_: setup)
        status = command.main(arguments)
        (path,) = (tmp_path / "out").iterdir()
        with zipfile.ZipFile(path) as archive:
            return status, {name: archive.read(name).decode() for name in archive.namelist()}

    return run


def verdicts(files, stage):
    jobs = json.loads(files[f"{stage}/outcome.json"])["jobs"]
    return {job: verdict.partition(" (")[0] for job, verdict in jobs.items()}


def test_a_failure_hides_no_later_job_or_stage(run):
    first = [
        python("bad", "raise SystemExit('broken')"),
        python("retry", "", only_if_failed="bad"),
        python("needless", "", only_if_failed="retry"),
    ]
    status, files = run(first=first, second=[python("good", "print('fine')")])
    assert status == 1
    assert verdicts(files, "first") == {"bad": "FAILED: exit status 1", "retry": "passed"}
    assert (files["first/bad.log"], files["second/good.log"]) == ("broken\n", "fine\n")


def test_a_job_that_hangs_is_ended_and_the_next_one_runs(run):
    hang = python("hang", "import time; time.sleep(999)", share=1e-4)
    status, files = run(only=[hang, python("next", "")])
    assert status == 1
    assert verdicts(files, "only") == {"hang": "FAILED: out of time", "next": "passed"}


def test_stages_past_the_deadline_fail_without_running(run):
    status, files = run("--seconds", "1e-9", only=[python("late", "")])
    assert (status, verdicts(files, "only")) == (
        1,
        {"late": "FAILED: no time was left to start it"},
    )


def test_a_process_that_a_job_leaves_behind_is_ended(run):
    code = "import subprocess; print(subprocess.Popen(['sleep', '999']).pid)"
    pid = int(run(only=[python("untidy", code)])[1]["only/untidy.log"])
    wait_until(lambda: not psutil.pid_exists(pid) or has_ended(psutil.Process(pid)), "its end")


def test_stages_that_run_one_at_a_time_share_the_archive(run):
    stages = {"a": [python("old", "1 / 0")], "b": [python("job", "")]}
    assert run("a", **stages)[0] == 1
    status, files = run("b", **stages)
    assert (status, verdicts(files, "a")) == (0, {"old": "FAILED: exit status 1"})
    files = run("a", a=[python("new", "")])[1]
    assert [line.split()[0] for line in files["summary.txt"].splitlines()] == ["b/job", "a/new"]
    assert "a/old.log" not in files


def test_a_failed_setup_runs_no_stage_and_is_archived(run):
    status, files = run(setup=[python("machine", "exit('no GPU')")], only=[python("job", "")])
    assert (status, files["setup/machine.log"]) == (2, "no GPU\n")
    assert "only/outcome.json" not in files


def test_a_long_log_keeps_its_start_and_end(run):
    log = run(only=[python("loud", "print('first', 'x' * 2**22, 'last')")])[1]["only/loud.log"]
    assert (log[:5], log[-5:]) == ("first", "last\n")
    assert len(log) <= MAX_FILE_BYTES


@pytest.mark.parametrize(
    ("arguments", "said"), [(["serv"], "no stage 'serv'"), (["--seconds", "0"], "more than 0")]
)
def test_bad_arguments_are_named(arguments, said, capsys):
    with pytest.raises(SystemExit):
        command.parse_arguments(arguments)
    assert said in capsys.readouterr().err


def test_the_children_of_a_job_see_the_wheels_first_and_llmkits_version(run, tmp_path):
    files = {"msgspec.py": "print('bundled')", "b-1.data/platlib/native.py": ""}
    write_wheel(tmp_path / "wheels", "b-1-py3-none-any.whl", files)
    inner = "import msgspec, native, llmkit; print(llmkit.__version__)"
    code = (
        f"import subprocess, sys; subprocess.run([sys.executable, '-S', '-c', {inner!r}], cwd='/')"
    )
    log = run(only=[python("job", code)])[1]["only/job.log"]
    assert log.split() == ["bundled", wheels.project()["version"]]


@pytest.mark.parametrize(
    ("tags", "fits"),
    [
        ("py2.py3-none-any", True),
        (f"{THIS_PYTHON}-{THIS_PYTHON}-{LINUX}", True),
        (f"cp39-abi3-{LINUX}", True),
        (f"cp399-abi3-{LINUX}", False),
        (f"cp310-cp310-{LINUX}", False),
        ("cp39-abi3-manylinux_2_31_s390x", False),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="the wheels are Linux's")
def test_wheels_for_another_python_are_not_used(tmp_path, tags, fits):
    write_wheel(tmp_path, f"a-1-{tags}.whl", {"a.py": ""})
    said = wheels.make_site(tmp_path, tmp_path / "site")
    assert (tmp_path / "site" / "a.py").exists() == fits
    assert ("make gpu-wheels" in said) != fits


def test_new_wheels_replace_the_old_unless_they_are_too_large(tmp_path, monkeypatch):
    folder = write_wheel(tmp_path / "kept", "a-1-py3-none-any.whl", {}).parent
    wheels.replace_wheels(folder, [write_wheel(tmp_path, "a-2-py3-none-any.whl", {})])
    monkeypatch.setattr(wheels, "MAX_BYTES", 1)
    with pytest.raises(SystemExit, match="The largest is a-3"):
        wheels.replace_wheels(folder, [write_wheel(tmp_path, "a-3-py3-none-any.whl", {})])
    assert os.listdir(folder) == ["a-2-py3-none-any.whl"]  # noqa: PTH208


def test_the_wheel_of_a_preinstalled_package_is_left_out(tmp_path):
    names = [f"{name}-1-py3-none-any.whl" for name in ("gguf", "numpy", "huggingface_hub")]
    wheels.replace_wheels(tmp_path / "kept", [write_wheel(tmp_path, name, {}) for name in names])
    assert [path.name for path in (tmp_path / "kept").iterdir()] == names[:1]


def test_every_dependency_is_bundled_or_preinstalled():
    bundled = set(map(wheels.name_of, wheels.bundled_requirements()))
    needed = set(map(wheels.name_of, wheels.project()["dependencies"]))
    assert needed - bundled <= set(wheels.PREINSTALLED)
    assert not bundled & set(wheels.PREINSTALLED)
    assert bundled >= {"llguidance", "msgspec", "typer", "pytest"}


def test_the_bundled_packages_are_small():
    """A new large dependency belongs in PREINSTALLED. A wheel is about a third of its content."""
    names = map(wheels.name_of, wheels.bundled_requirements())
    sizes = {name: sum(file.size or 0 for file in metadata.files(name)) for name in names}
    assert sum(sizes.values()) < 3 * wheels.MAX_BYTES, sizes


def test_a_missing_package_is_named_with_its_remedy(monkeypatch):
    monkeypatch.setattr(machine, "PREINSTALLED", ("torch",))
    monkeypatch.setattr(machine, "bundled_requirements", lambda: ["no_such_package>=1"])
    with pytest.raises(SystemExit, match=r"lacks no-such-package\. Run `make gpu-wheels`"):
        machine.check_packages()


def test_the_gpus_are_listed(gpus, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    machine.check_gpu()
    printed = capsys.readouterr().out
    assert printed.count("NVIDIA Stand-in") == gpus.count
    assert "nvidia-smi did not run" in printed


@pytest.mark.full
def test_the_full_size_models_open_with_their_whole_context(tmp_path):
    models.write_models(tmp_path / "models", rehearse=False)
    found = {}
    for folder in (tmp_path / "models").iterdir():
        spec = open_checkpoint(ModelConfig(model=str(folder), load_format="dummy")).spec
        assert (spec.max_positions, spec.hidden_size) == (131072, 4096)
        found[folder.name] = spec.quantization and spec.quantization.scheme
    assert found == {"llama": None, "int8": None, "nvfp4": "modelopt"} | {
        **dict.fromkeys(["awq", "llama-awq", "moe"], "awq"),
        **dict.fromkeys(["fp8", "llama-fp8", "hybrid"], "fp8"),
    }


@pytest.mark.parametrize(("given", "used"), [([], ".venv/bin/python"), (["PYTHON=/a/py"], "/a/py")])
def test_a_given_python_wins_over_the_virtual_environment(tmp_path, given, used):
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / ".installed").touch()
    make = ["make", "-nsf", ROOT / "Makefile", "gpu-check", *given]
    printed = subprocess.check_output(
        make, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, text=True
    )
    assert printed.split() == [used, "-m", "benchmarks.gpu_check"]


def test_every_test_that_a_stage_names_exists(tmp_path):
    jobs = [job for stage in STAGES.values() for job in stage(Settings(tmp_path, False), tmp_path)]
    named = [str(each) for job in jobs for each in job.arguments if str(each).startswith("tests/")]
    assert "tests/models/quantization/test_kernels.py" in named
    for path, _, function in (each.partition("::") for each in named):
        assert f"def {function or 'test_'}" in (ROOT / path).read_text()


def test_any_difference_between_streams_is_found():
    draw = random.Random(0)

    def streams():
        return [{"ids": [1, 2, 3], "logprobs": [-0.5, -1.5, -2.5]} for _ in range(3)]

    assert serve.first_difference(streams(), streams()) == ""
    for _ in range(20):
        changed, index, position = streams(), draw.randrange(3), draw.randrange(3)
        changed[index][draw.choice(["ids", "logprobs"])][position] += 1e-9
        assert f"request {index}, token {position}" in serve.first_difference(streams(), changed)
    short = [*streams()[:2], {"ids": [1], "logprobs": [-0.5]}]
    assert serve.first_difference(streams(), short) == "request 2 had 3 tokens, and has 1"
