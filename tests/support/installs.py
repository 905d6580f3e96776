"""Builds llmkit's wheel, and installs it into new environments outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv")


def clean_env():
    """Without PYTHONPATH, which could lead to the checkout."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd, **variables):
    """The standard output of a command that must succeed."""
    env = clean_env() | variables
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_sources(names, folder):
    folder.mkdir(exist_ok=True)
    for name in names:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)


def build_wheel(source, folder):
    run(
        sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, source, cwd=folder
    )
    (path,) = folder.glob("*.whl")
    return path


def install_with_our_dependencies(requirement, folder):
    """Install into a new environment that borrows this one's dependencies. Returns its `bin`.

    Python reads no .pth file in a folder that a .pth file added, so the editable install of the
    checkout stays out of sight.
    """
    home = folder / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--no-deps", requirement, cwd=folder)
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    location = run(python, "-c", "import llmkit; print(llmkit.__file__)", cwd=folder)
    assert Path(location.strip()).is_relative_to(packages)
    return home / "bin"


def install_fresh(wheel, folder, python, resolution):
    """Install into an empty environment, with one of uv's resolutions. Returns its `bin`."""
    home = folder / "venv"
    run(*UV, "venv", "--python", python, home, cwd=folder)
    install = (*UV, "pip", "install", "--python", home)
    # From the wheel they would be indirect dependencies, which `lowest-direct` does not lower.
    run(*install, "--resolution", resolution, "-r", ROOT / "pyproject.toml", cwd=folder)
    run(*install, "--no-deps", wheel, cwd=folder)
    run(*UV, "pip", "check", "--python", home, cwd=folder)
    return home / "bin"


def newest_python():
    """The newest release of CPython that uv or pyenv has installed, or that is on PATH."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    path = os.pathsep.join([os.environ["PATH"], *map(str, pyenv.glob("versions/*/bin"))])
    command = (*UV, "python", "list", "cpython", "--only-installed", "--output-format", "json")
    found = json.loads(run(*command, cwd=ROOT, PATH=path))
    releases = [each for each in found if each["version"].replace(".", "").isdigit()]
    newest = max(releases, key=lambda each: [*map(int, each["version"].split("."))])
    return newest["path"]
