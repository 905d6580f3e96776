"""Finds a workload's file or a bundled sample, and repeats its rows as often as a run needs."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from llmkit.bench.options.workload import WorkloadConfig
from llmkit.bench.workloads.base import WorkloadContext
from llmkit.errors import ConfigError
from llmkit.util.records import RecordError

Row = TypeVar("Row")


def samples_folder() -> Path:
    """Return `datasets/`, which is inside an installed package and beside it in a checkout."""
    package = Path(__file__).parents[2]
    installed = package / "datasets"
    return installed if installed.is_dir() else package.parent / "datasets"


def find_file(config: WorkloadConfig) -> Path:
    """Return the workload's file. The user's own file is preferred to a sample of that name."""
    name = config.dataset_path
    if name and (path := Path(name).expanduser()).exists():
        return path
    files = [path for path in samples_folder().iterdir() if path.suffix.startswith((".js", ".csv"))]
    for path in files:
        if (name or config.dataset_name) in (path.stem, path.name):
            return path
    samples = ", ".join(sorted(path.stem for path in files))
    raise ConfigError(f"There is no file {name}. Check the path, or name a sample: {samples}.")


def require_rows(path: Path, rows: Iterable[Row], what: str) -> list[Row]:
    """Return the rows as a list. Raises RecordError if there are none."""
    if not (kept := list(rows)):
        raise RecordError(path, None, f"it holds no {what}")
    return kept


def cycle_rows(
    config: WorkloadConfig, context: WorkloadContext, rows: Sequence[Row]
) -> Iterator[tuple[str, Row]]:
    """Yield each row with a tag to put before its prompt, going through the file repeatedly.

    Each pass has one tag. Prompts therefore share the prefixes that they share in the file, but
    share none with another pass or another run.
    """
    for number in itertools.count() if config.oversample else [0]:
        generator = context.generator("pass", number)
        tag = f"[{generator.getrandbits(24):06x}] " if context.fresh else ""
        order = list(rows)
        if not config.disable_shuffle:
            generator.shuffle(order)
        for row in order:
            yield tag, row
