"""Progress where stderr is no terminal."""

import logging
from types import SimpleNamespace

from llmkit.util import progress


def test_no_line_comes_twice(monkeypatch, caplog):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr("sys.stderr", None)
    with caplog.at_level(logging.INFO, progress.__name__), progress.ProgressBar() as bar:
        for now, *step in [
            (0, "Starting", 0, 0),
            (10, "Starting", 0, 0),
            (11, "Compiling", 0, 4),
            (12, "Compiling", 1, 4),
            (17, "Compiling", 2, 4),
            (30, "Compiling", 2, 4),
            (31, "Warming up", 0, 0),
            (32, "Compiling", 0, 4),
            (33, "Warming up", 0, 0),
            (40, "Compiling", 3, 4),
        ]:
            clock.monotonic = lambda now=now: now
            bar.show(*step)
    expected = ["Starting...", "Compiling...", "Compiling: 50%", "Warming up...", "Compiling: 75%"]
    assert caplog.messages == expected


def test_a_status_is_repeated_every_few_seconds(monkeypatch, capsys, caplog):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(progress, "time", clock)
    with caplog.at_level(logging.WARNING, progress.__name__), progress.ProgressBar() as bar:
        for now, label in [(0, ""), (5, ""), (6, "Measuring"), (7, "Measuring"), (11, "Measuring")]:
            clock.monotonic = lambda now=now: now
            bar.show(label, 1, 4, "1 done")
    assert capsys.readouterr().err == "1 done\nMeasuring: 1 done\nMeasuring: 1 done\n"
