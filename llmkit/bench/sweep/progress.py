"""A few lines on stderr for each run. The run itself draws its own progress between them."""

from llmkit.bench.report.format import CellRecord
from llmkit.bench.report.runs import Run, short_name
from llmkit.bench.report.text import format_number, format_run
from llmkit.util.display import Display


class SweepProgress:
    """Prints where the sweep has got to, and the outcome of each run."""

    def __init__(self, turns: int, runs: int) -> None:
        self._display = Display(stderr=True)
        self._turns, self._runs, self._turn = turns, runs, 0

    def advance(self) -> None:
        self._turn += 1

    def say(self, text: str) -> None:
        self._display.line(text)

    def begin(self, record: CellRecord, number: int) -> None:
        run = f", run {number + 1} of {self._runs}" if self._runs > 1 else ""
        self._display.line(f"[{self._turn}/{self._turns}] {short_name(record.name)}{run}", "bold")

    def end(self, run: Run) -> None:
        if run.mark:
            self._display.line(f"  {run.mark}: {run.reason}", "red")
        else:
            self._display.line(f"  {format_run(run)}")
        if run.note and (trial := run.note.trial):
            self._display.line(f"  {format_number(trial.rate)} requests/s {trial.verdict}")

    def skipped(self, record: CellRecord) -> None:
        line = f"[{self._turn}/{self._turns}] Skipped {short_name(record.name)}. {record.skipped}"
        self._display.line(line, "yellow")
