"""Finds the sample workloads and sweeps that ship with llmkit."""

from pathlib import Path


def samples_folder() -> Path:
    """Return `datasets/`, which is inside an installed package and beside it in a checkout."""
    package = Path(__file__).parent.parent
    installed = package / "datasets"
    return installed if installed.is_dir() else package.parent / "datasets"
