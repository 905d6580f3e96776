"""A sweep's folder, in vLLM's layout: CELL/run=N.json, run=N.failure.json and summary.json."""

import contextlib
import fcntl
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from llmkit.bench.report.format import (
    CELL_FILE,
    NOTE_KEY,
    CellRecord,
    RunNote,
    read_cell,
    write_file,
)
from llmkit.bench.report.runs import Run, load_run
from llmkit.bench.results import KEY, Details, Result, save_result
from llmkit.errors import ConfigError, LLMKitError
from llmkit.util.redaction import Redactor


class SweepStore:
    """Reads and writes a sweep's folder, and redacts the results that it stores."""

    def __init__(self, folder: Path, redactor: Redactor) -> None:
        self.folder, self._redactor = folder, redactor
        self.logs = folder / "logs"

    def check_reuse(self, records: Sequence[CellRecord], *, resume: bool) -> None:
        """Refuse to overwrite results, or to mix them with results of other options.

        With `resume`, this also copies each cell's stored searches and skip reason into `records`.
        """
        patterns = ("*/run=*.json", "summary.csv", "report.html")
        if not resume and any(next(self.folder.glob(each), None) for each in patterns):
            raise ConfigError(f"{self.folder} holds results: add --resume, or choose another -o.")
        for record in records if resume else ():
            stored = read_cell(self.folder / record.name)
            has_runs = any((self.folder / record.name).glob("run=*.json"))
            if stored is None and has_runs:
                raise ConfigError(f"{self.folder} is not a sweep of llmkit's: choose another -o.")
            if stored and stored.fingerprint != record.fingerprint:
                if has_runs or stored.kind == "search":
                    raise ConfigError(
                        f"{record.name} was run with other options, and --resume would mix the "
                        "two: restore them, or choose another -o."
                    )
            elif stored:
                record.searches, record.skipped = stored.searches, stored.skipped

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Create the folder, and lock it against other sweeps."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.folder, os.O_RDONLY)
        except OSError as error:
            raise ConfigError(f"-o cannot be {self.folder}: {error.strerror}.") from None
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"Another sweep is writing to {self.folder}.") from None
            except OSError:
                pass  # some network file systems cannot lock a folder
            yield
        finally:
            os.close(descriptor)

    def write_cell(self, record: CellRecord) -> None:
        data = msgspec.json.format(msgspec.json.encode(record))
        write_file(self.folder / record.name / CELL_FILE, data + b"\n")

    def finished(self, record: CellRecord, number: int) -> Run | None:
        """Return run `number` of the cell, if it has finished."""
        path = self.folder / record.name / f"run={number}.json"
        run = load_run(path) if path.is_file() else None
        return run if run and run.note else None  # no note: the sweep was killed before adding it

    def has(self, record: CellRecord, number: int) -> bool:
        """Whether run `number` of the cell has any file, even that of a failure."""
        return any((self.folder / record.name).glob(f"run={number}.*"))

    def begin(self, record: CellRecord, number: int) -> Path:
        """Return the path for a run's result, after moving any earlier attempt's files aside."""
        self.write_cell(record)
        folder = self.folder / record.name
        if leftovers := list(folder.glob(f"run={number}.*")):
            places = (folder / f"attempt={count}" for count in itertools.count(1))
            aside = next(place for place in places if not any(place.glob(f"run={number}.*")))
            with _write_errors(folder):
                aside.mkdir(exist_ok=True)
                for path in leftovers:
                    path.rename(aside / path.name)
        return folder / f"run={number}.json"

    def end(self, record: CellRecord, number: int, result: Result, note: RunNote) -> Run:
        """Store a run with its note and without secrets, and update the cell's summary."""
        folder = self.folder / record.name
        usual = folder / f"run={number}.json"
        # A run whose injected fault happened is finished, whatever its outcome.
        is_done = note.mark is None or (note.chaos and note.chaos.time is not None)
        own = {"run_number": number, NOTE_KEY: msgspec.to_builtins(note)}
        result.flat = self._redactor.document(record.overrides | result.flat | own)
        details = self._redactor.document(msgspec.to_builtins(result.details))
        result.details = msgspec.convert(details, Details)
        path = usual if is_done else folder / f"run={number}.failure.json"
        save_result(result, path)
        with _write_errors(folder):
            if not is_done:
                usual.unlink(missing_ok=True)
            if result.flat.get("failed") and (requests := result.requests_path):
                write_file(requests, self._redactor.text(requests.read_text("utf-8")).encode())
            self._write_summary(folder)
        return load_run(path)

    def _write_summary(self, folder: Path) -> None:
        paths = (path for path in folder.glob("run=*.json") if path.stem[4:].isdigit())
        runs = [json.loads(path.read_bytes()) for path in paths]
        runs = sorted((run for run in runs if NOTE_KEY in run), key=lambda run: run["run_number"])
        # Tools load this file as a table, so leave out the nested objects.
        flat = [{key: run[key] for key in run if key not in (KEY, NOTE_KEY)} for run in runs]
        write_file(folder / "summary.json", json.dumps(flat, indent=1).encode() + b"\n")


@contextlib.contextmanager
def _write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LLMKitError(f"{folder} cannot be written: {error.strerror}.") from None
