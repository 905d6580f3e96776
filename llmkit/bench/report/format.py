"""What a sweep stores beside the results: a `cell.json` for each cell, and a note in each run."""

from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from llmkit.errors import LLMKitError
from llmkit.util.atomic import atomic_write

VERSION = 1
CELL_FILE = "cell.json"
NOTE_KEY = "llmkit_sweep"

RunFailureKind = Literal[
    "unavailable", "died", "hang", "incident", "failures", "interrupted", "invalid"
]
T = TypeVar("T")


class LimitCheck(msgspec.Struct, frozen=True, kw_only=True):
    """The result of checking one latency limit against one run."""

    limit: str  # such as ttft:p99:500
    milliseconds: float | None  # None if no request had such a time
    share: float  # the measured value divided by the limit
    samples: int
    too_few: bool


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    """One rate that a capacity search tried, judged over the run's steady window."""

    rate: float
    breach: str | None  # the limit or other cause that it failed on; None if it passed
    checks: list[LimitCheck] = []
    goodput: float = 0.0  # requests a second that each met every limit
    throughput: float = 0.0
    window: tuple[float, float] = (0.0, 0.0)
    too_short: bool = False  # requests took so long that the window may not be steady

    @property
    def verdict(self) -> str:
        return f"fails on {self.breach}" if self.breach else "meets the limits"


class Search(msgspec.Struct, frozen=True, kw_only=True):
    """One search for the highest request rate that meets the `--slo` limits."""

    run: int
    trials: list[Trial]  # in the order they ran

    @property
    def best(self) -> Trial | None:
        """The trial with the highest rate that passed."""
        passed = (trial for trial in self.trials if trial.breach is None)
        return max(passed, key=lambda trial: trial.rate, default=None)

    @property
    def ceiling(self) -> Trial | None:
        """The trial with the lowest rate that failed. Its `breach` is what limits the capacity."""
        failed = (trial for trial in self.trials if trial.breach)
        return min(failed, key=lambda trial: trial.rate, default=None)


class ChaosOutcome(msgspec.Struct, frozen=True, kw_only=True):
    """The outcome of a run with an injected fault, compared with the same run without one."""

    kind: Literal["kill", "hang"]
    time: float | None  # of the fault; None if the run ended first
    requests: int
    lost: int
    longest_stall: float  # seconds, in any one request
    usual_stall: float  # the same, in the run without a fault
    compared: int
    differing: int

    @property
    def survived(self) -> bool:
        return self.time is not None and not self.lost and not self.differing


class RunNote(msgspec.Struct, frozen=True, kw_only=True):
    """What the sweep adds to a run's result, under the key `llmkit_sweep`."""

    version: int = VERSION
    mark: RunFailureKind | None = None
    reason: str = ""
    log: str | None = None  # a name in the sweep's `logs` folder
    cache_reset: bool = False
    trial: Trial | None = None
    chaos: ChaosOutcome | None = None


class CellRecord(msgspec.Struct, kw_only=True):
    """The content of `cell.json`. A cell is one server configuration under one load."""

    version: int = VERSION
    name: str
    order: int = 0
    kind: Literal["plain", "search", "trial", "chaos"] = "plain"
    serve_name: str = ""
    bench_name: str = ""
    serve_overrides: dict[str, Any] = {}
    bench_overrides: dict[str, Any] = {}
    serve_command: list[str] = []
    fingerprint: str = ""  # a hash of the options that affect its results, for --resume
    num_runs: int = 0
    skipped: str | None = None  # the reason, if it was skipped
    limits: list[str] = []
    target_rps: float | None = None
    searches: list[Search] = []

    @property
    def overrides(self) -> dict[str, Any]:
        return self.serve_overrides | self.bench_overrides

    @property
    def is_derived(self) -> bool:
        """Whether the cell holds the trials or the faulted runs of another cell."""
        return self.kind in ("trial", "chaos")


def read_cell(folder: Path) -> CellRecord | None:
    """Read the folder's `cell.json`, or return None if it has none."""
    path = folder / CELL_FILE
    try:
        return read_versioned(msgspec.json.decode(path.read_bytes()), CellRecord, path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise LLMKitError(f"{path} cannot be read: {error}.") from None


def read_versioned(document: object, kind: type[T], path: Path | None) -> T:
    """Convert stored JSON to `kind`. Raises if it is damaged or comes from a newer llmkit."""
    version = document.get("version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise LLMKitError(f"{path} comes from a newer llmkit: upgrade to read it.")
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise LLMKitError(f"{path} is damaged: {error}.") from None


def write_file(path: Path, data: bytes) -> None:
    """Replace a file atomically, so that a reader never sees a partly written one."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(data)
    except OSError as error:
        raise LLMKitError(f"{path} cannot be written: {error.strerror}.") from None
