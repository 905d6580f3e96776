"""The input file: read once to learn what it is, and then a row at a time."""

import hashlib
import itertools
import logging
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from llmkit.errors import ConfigError, LLMKitError
from llmkit.util.records import Record, RecordError, scan_records

logger = logging.getLogger(__name__)

MAX_COLUMNS = 1000


class InputRow(NamedTuple):
    """A row of the input, or the error that reading it gave."""

    number: int  # from 1. Unlike a line number, it does not depend on how the file was saved
    record: Record | RecordError


class InputFile:
    """The input file. The constructor reads all of it, to find errors before a model loads."""

    def __init__(self, path: Path, prompt_column: str) -> None:
        self.path, self._prompt_column = path, prompt_column
        self.total = 0
        self.is_batch = False  # whether it has OpenAI's batch lines
        self.columns: dict[str, None] = {}  # in order; not all of them, past MAX_COLUMNS
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise ConfigError(f"{path} is a folder or a stream, and -i needs a file.")
            with path.open("rb") as file:
                self.sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
        self._size_and_time = _size_and_time(status)
        self._scan_all()

    def rows(self, after: int = 0) -> Iterator[InputRow]:
        """Returns the rows after row `after`. It skips now, so as not to block the event loop."""
        records = self._scan(warn=lambda _: None)  # `_scan_all` has given the warnings
        next(itertools.islice(records, after, after), None)
        return itertools.starmap(InputRow, enumerate(records, after + 1))

    def has_column(self, name: str) -> bool:
        return bool(Record(self.path, 1, dict.fromkeys(self.columns, True)).among([name]))

    def check_unchanged(self) -> None:
        try:
            same = _size_and_time(self.path.stat()) == self._size_and_time
        except OSError:
            same = False
        if not same:
            raise LLMKitError(f"{self.path} changed while it was read. Restore it to go on.")

    def _scan(self, warn: Callable[[str], None]) -> Iterator[Record | RecordError]:
        column = self._prompt_column
        return scan_records(self.path, [column], text_field=column, warn=warn)

    def _scan_all(self) -> None:
        for number, record in enumerate(self._scan(logger.warning), 1):
            self.total = number
            if isinstance(record, RecordError):
                continue
            if len(self.columns) <= MAX_COLUMNS:
                self.columns |= dict.fromkeys(record.fields)
            if not self.is_batch and isinstance(record.get("body"), dict):
                self.is_batch = not record.among((self._prompt_column, "messages"))


def _size_and_time(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
