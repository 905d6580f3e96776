"""Downloads the wheels that a GPU machine with PyTorch and no network lacks."""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import ROOT

WHEELS = ROOT / ".whl"
MAX_BYTES = 50 * 2**20
# The machine must have these, because they are large or tied to its build of PyTorch. Every other
# dependency is bundled as a wheel, because the machine's own copy may be too old.
PREINSTALLED = (
    "torch",
    "triton",
    "numpy",
    "numba",
    "llvmlite",
    "transformers",
    "tokenizers",
    "safetensors",
    "huggingface-hub",
)
TEST_TOOLS = ("hypothesis", "pytest", "pytest-timeout", "pytest-xdist")
_NEWEST_GLIBC = 31  # llguidance has no wheel for an older one


def project() -> dict[str, Any]:
    return dict(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"])


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def bundled_requirements() -> list[str]:
    own = [each for each in project()["dependencies"] if name_of(each) not in PREINSTALLED]
    return [*own, *TEST_TOOLS]


def download(folder: Path, python_version: str, machine: str) -> None:
    """Replaces the wheels in `folder`, and leaves them alone if the download fails."""
    # pip matches a platform tag exactly, so each one is named.
    tags = [f"manylinux_2_{minor}" for minor in range(_NEWEST_GLIBC, 4, -1)]
    tags += ["manylinux2014", "manylinux2010", "manylinux1"]
    with tempfile.TemporaryDirectory() as temporary:
        tools, fetched = Path(temporary, "venv"), Path(temporary, "wheels")
        venv.create(tools, with_pip=True, symlinks=True)  # this Python may have no pip
        command = [
            *(tools / "bin" / "python", "-m", "pip", "download", "--quiet", "--dest", fetched),
            *("--disable-pip-version-check", "--constraint", ROOT / "constraints.txt"),
            *("--only-binary=:all:", "--implementation=cp", f"--python-version={python_version}"),
            *(f"--platform={tag}_{machine}" for tag in tags),
        ]
        if subprocess.run([*command, *bundled_requirements()]).returncode:
            raise SystemExit(f"pip could not download the wheels. {folder} is unchanged.")
        replace_wheels(folder, sorted(fetched.glob("*.whl")))


def replace_wheels(folder: Path, wheels: list[Path]) -> None:
    # A bundled package may depend on NumPy, whose wheel would hide the machine's own.
    wheels = [each for each in wheels if name_of(each.name.partition("-")[0]) not in PREINSTALLED]
    size = sum(wheel.stat().st_size for wheel in wheels)
    if size >= MAX_BYTES:
        largest = max(wheels, key=lambda wheel: wheel.stat().st_size)
        raise SystemExit(
            f"The wheels take {size / 2**20:.1f} MiB, and must stay under {MAX_BYTES >> 20} MiB. "
            f"The largest is {largest.name}. {folder} is unchanged."
        )
    folder.mkdir(exist_ok=True)
    for old in folder.glob("*.whl"):
        old.unlink()
    for wheel in wheels:
        shutil.move(wheel, folder)
    print(f"{len(wheels)} wheels, {size / 2**20:.1f} MiB, are in {folder}.")


def fits_this_python(wheel: Path) -> bool:
    *_, python, abi, platforms = wheel.stem.split("-")
    if platforms == "any":
        return True
    if sys.platform != "linux" or not platforms.endswith(platform.machine()):
        return False
    if abi.startswith("abi3"):
        return int(python.split(".")[0].removeprefix("cp3")) <= sys.version_info.minor
    return abi in ("none", f"cp3{sys.version_info.minor}{sys.abiflags}")


def make_site(folder: Path, site: Path) -> str:
    """Unpack the wheels in `folder` into `site`, for PYTHONPATH. Returns a message for the user."""
    # llmkit runs from the source tree, and reads its version from installed metadata.
    version = project()["version"]
    (metadata := site / f"llmkit-{version}.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: llmkit\nVersion: {version}\n")

    wheels = sorted(folder.glob("*.whl"))
    if not wheels:
        return f"There are no wheels in {folder}, so only this Python's own packages are used."
    if unfit := [wheel for wheel in wheels if not fits_this_python(wheel)]:
        flags = f"--python-version 3.{sys.version_info.minor} --machine {platform.machine()}"
        return (
            f"The wheels in {folder} are not used: {unfit[0].name} is for another Python or "
            f'machine. For this one, run: make gpu-wheels ARGS="{flags}"'
        )
    for wheel in wheels:
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        except zipfile.BadZipFile as error:
            raise SystemExit(f"{wheel} is damaged ({error}). Run make gpu-wheels again.") from None
    for library in [*site.glob("*.data/purelib"), *site.glob("*.data/platlib")]:
        shutil.copytree(library, site, dirs_exist_ok=True)
    return f"The {len(wheels)} wheels in {folder} are used ahead of this Python's own packages."


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-wheels", description=__doc__)
    parser.add_argument(
        "--python-version", default="3.12", help="the GPU machine's (default: 3.12)"
    )
    parser.add_argument("--machine", default="x86_64", help="its processor (default: x86_64)")
    args = parser.parse_args()
    download(WHEELS, args.python_version, args.machine)


if __name__ == "__main__":
    main()
