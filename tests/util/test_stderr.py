import os
import subprocess
import sys
import threading

import pytest

from llmkit.util.stderr import MAX_QUEUED_BYTES, QueuedWriter

LINES = [b"%099d\n" % number for number in range(3 * MAX_QUEUED_BYTES // 100)]
FLOOD = """
import logging, sys
from llmkit.cli.logs import configure_logging
configure_logging(logging.INFO, never_block=True)
for _ in range(3000):
    logging.getLogger("llmkit").info("x" * 1000)
    print("y" * 100, file=sys.stderr)
print(flush=True)
"""


@pytest.mark.parametrize("blocking", [True, False])
def test_every_line_is_written_whole_or_counted(blocking):
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    writer = QueuedWriter(writing, "dropped {}".format)
    for line in LINES:
        writer.write(line)
    seen, lost = 0, 0
    with os.fdopen(reading, "rb") as pipe:
        while seen + lost < len(LINES):
            if (line := pipe.readline()).startswith(b"dropped "):
                lost += int(line.split()[1])
            else:
                assert line == LINES[seen + lost]
                seen += 1
    os.close(writing)
    assert line == LINES[-1]
    assert lost == writer.dropped > len(LINES) // 2


def test_the_lines_for_a_closed_pipe_are_counted():
    reading, writing = os.pipe()
    os.close(reading)
    writer = QueuedWriter(writing, "dropped {}".format)
    writer.write(b"a\nb\n")
    writer.drain(threading.TIMEOUT_MAX)
    os.close(writing)
    assert writer.dropped == 2


def flood(ending):
    """Starts a process that logs megabytes, and returns once it has, with none of them read."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", FLOOD + ending], **pipes)
    assert process.stdout.readline() == "\n"
    return process


@pytest.mark.parametrize(
    ("ending", "last_line"),
    [("logging.warning('Stopped.')", " Stopped."), ("raise KeyError(7)", "KeyError: 7")],
)
def test_the_last_lines_are_written_before_the_exit(ending, last_line):
    with flood(ending) as process:
        log = process.stderr.read()
    assert log.splitlines()[-1].endswith(last_line)
    assert "log lines, because stderr was not being read." in log


def test_a_process_exits_although_its_lines_are_never_read():
    with flood("sys.modules['llmkit.util.stderr']._SECONDS_AT_EXIT = 0.01") as process:
        assert process.wait(60) == 0
