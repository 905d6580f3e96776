"""Sends log lines to stderr."""

import json
import logging
import sys
from datetime import UTC, datetime

from llmkit.util.text import printable

logger = logging.getLogger(__name__)

_early_notices: list[str] = []


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up each time, because a progress bar replaces it while it is drawn.
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Keep text from clients and model files from steering a terminal or forging a line."""
        first, *more = super().formatMessage(record).split("\n")
        return "\n    ".join(map(printable, (first, *more)))


class _JsonFormatter(logging.Formatter):
    """One object a line. A record's `fields`, if it was given any, become keys of their own."""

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
    """One line, which may quote a file that came from anyone."""
    if any(isinstance(handler.formatter, _JsonFormatter) for handler in logging.root.handlers):
        logger.error("%s", message)
    else:
        print("llmkit: error:", printable(" ".join(message.splitlines())), file=sys.stderr)


def log_once_configured(notices: list[str]) -> None:
    """For what the parser has to say, before the log's format is known."""
    _early_notices[:] = notices


def configure_logging(level: int, *, as_json: bool = False) -> None:
    """`level` is for llmkit's own lines. Libraries log only their warnings."""
    handler = _Handler()
    text = _Formatter("%(levelname)s %(asctime)s %(message)s", "%m-%d %H:%M:%S")
    handler.setFormatter(_JsonFormatter() if as_json else text)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("llmkit").setLevel(level)
    logging.captureWarnings(as_json)
    while _early_notices:
        logger.warning("%s", _early_notices.pop(0))
