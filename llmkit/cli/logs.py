"""Sends log lines to stderr."""

import json
import logging
import sys
from datetime import UTC, datetime

from llmkit.util.plural import counted
from llmkit.util.stderr import queue_stderr
from llmkit.util.text import printable

logger = logging.getLogger(__name__)

_early_notices: list[str] = []


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # sys.stderr is looked up each time, because a progress bar replaces it temporarily.
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Escape untrusted text, which could otherwise control a terminal or forge a line."""
        first, *more = super().formatMessage(record).split("\n")
        return "\n    ".join(map(printable, (first, *more)))


class _JsonFormatter(logging.Formatter):
    """Writes one JSON object for each record. The record's `fields`, if any, become extra keys."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def print_error(message: str) -> None:
    """Print an error as one line, escaped because it may quote an untrusted file."""
    if any(isinstance(handler.formatter, _JsonFormatter) for handler in logging.root.handlers):
        logger.error("%s", message)
    else:
        print("llmkit: error:", printable(" ".join(message.splitlines())), file=sys.stderr)


def log_once_configured(notices: list[str]) -> None:
    """Hold the argument parser's notices until `configure_logging` has set the log format."""
    _early_notices[:] = notices


def configure_logging(level: int, *, as_json: bool = False, never_block: bool = False) -> None:
    """Log to stderr. `level` applies to llmkit, and libraries log only warnings and errors.

    With `never_block`, lines are dropped if stderr's reader falls far behind.
    """
    handler = _Handler()
    text = _Formatter("%(levelname)s %(asctime)s %(message)s", "%m-%d %H:%M:%S")
    handler.setFormatter(_JsonFormatter() if as_json else text)
    if never_block:
        queue_stderr(lambda count: handler.format(_loss_record(count)))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("llmkit").setLevel(level)
    logging.captureWarnings(as_json)
    while _early_notices:
        logger.warning("%s", _early_notices.pop(0))


def _loss_record(count: int) -> logging.LogRecord:
    message = f"Dropped {counted(count, 'log line')}, because stderr was not being read."
    return logger.makeRecord(logger.name, logging.WARNING, "", 0, message, (), None)
