"""Describes the machine, checks that the stages can run on it, and writes their models."""

import argparse
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

from benchmarks.gpu_check.wheels import PREINSTALLED, bundled_requirements, name_of


def check_packages() -> None:
    versions, missing = [], []
    for name in (*PREINSTALLED, *(name_of(r) for r in bundled_requirements() if ";" not in r)):
        try:
            versions.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            missing.append(name)
    print(f"Python {platform.python_version()}, {platform.platform()}, {os.cpu_count()} cores")
    for start in range(0, len(versions), 5):
        print(", ".join(versions[start : start + 5]))
    if own := [name for name in missing if name in PREINSTALLED]:
        raise SystemExit(f"This Python lacks {', '.join(own)}. Name another with PYTHON=...")
    if missing:
        raise SystemExit(
            f"This Python lacks {', '.join(missing)}. Run `make gpu-wheels` on a machine with a "
            "network, and bring .whl/ along."
        )


def check_gpu() -> None:
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU. Run `llmkit doctor`, or use --rehearse.")
    for index in range(torch.cuda.device_count()):
        print(torch.cuda.get_device_properties(index))
    try:
        subprocess.run(["nvidia-smi"], timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        print(f"nvidia-smi did not run: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    check_packages()
    if not args.rehearse:
        check_gpu()
    from benchmarks.gpu_check.models import write_models  # it needs the packages

    write_models(args.models, rehearse=args.rehearse)


if __name__ == "__main__":
    main()
