"""Workloads that replay the lengths, and perhaps the times, of real traffic."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from llmkit.bench.options.workload import MAX_LENGTH, WorkloadConfig
from llmkit.bench.workloads.base import Workload, WorkloadContext, WorkloadItem
from llmkit.bench.workloads.files import cycle_rows, find_file, require_rows
from llmkit.bench.workloads.synthetic import item_of
from llmkit.util.records import Record, RecordError, read_records

_SUSPECT_SPAN = 6 * 3600  # seconds; more likely a trace in milliseconds
_SIZE_FLAG = "--timed-trace-chunk-hash-size"


class _Row(NamedTuple):
    time: float  # in seconds
    input_len: int
    output_len: int
    hash_ids: tuple[str, ...] = ()
    line: int = 0

    def fits(self, block_size: int) -> bool:
        """Whether there is one id for each block. A last, partial block may have none."""
        return abs(len(self.hash_ids) * block_size - self.input_len) < block_size


class _Trace(Workload):
    is_synthetic = True
    _rows: list[_Row]
    _tokens_per_hash = 0

    def _read_time(self, record: Record, name: str, unit: float) -> float:
        if not self.config.is_timed:
            return 0.0
        if isinstance(value := record.get(name), str) and ":" in value:
            with suppress(ValueError):
                moment = datetime.fromisoformat(value.strip())
                return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        return record.number(name) * (self.config.timed_trace_sec_multiplier or unit)

    def _in_order(self, context: WorkloadContext) -> Iterable[_Row]:
        """Return the rows sorted by time, with the first at time 0."""
        rows = sorted(self._rows, key=lambda row: row.time)
        sent = rows[: context.count]
        if len(sent) < len(rows):
            context.warn(f"Only {len(sent)} of the {len(rows)} rows are sent: see --num-prompts.")
        if context.count and (span := sent[-1].time - sent[0].time) > _SUSPECT_SPAN:
            context.warn(
                f"The trace lasts {span / 3600:.0f} hours. If its times are not seconds, "
                "set --timed-trace-sec-multiplier."
            )
        return (row._replace(time=row.time - rows[0].time) for row in sent)

    def _items_of(self, context: WorkloadContext, rows: Iterable[_Row]) -> Iterator[WorkloadItem]:
        words, generator = context.words(), context.generator("prompts")
        for row in rows:
            length, prompt = words.words_for(row.input_len), list[str]()
            for hash_id in row.hash_ids:
                size = min(self._tokens_per_hash, length - len(prompt))
                prompt += words.draw(context.generator("hash", hash_id), size)
            prompt += words.draw(generator, length - len(prompt))
            at = row.time if self.config.is_timed else None
            yield item_of(words, prompt, self.config.output_len or row.output_len, at)


class TimedTrace(_Trace):
    """Replays a trace in which equal hash ids stand for equal prompt blocks, as Mooncake's do."""

    shares_prefixes = True
    options = ("timed_trace_", "self_timed")

    def __init__(self, config: WorkloadConfig) -> None:
        super().__init__(config)
        size, self._unit = (512, 0.001) if config.dataset_name == "mooncake" else (16, 1.0)
        self._tokens_per_hash = config.timed_trace_chunk_hash_size or size
        path = find_file(config)
        lengths = [config.timed_trace_label_input_length, config.timed_trace_label_output_length]
        records = read_records(path, lengths, warn=self.warnings.append)
        self._rows = require_rows(path, map(self._read, records), "requests")
        self._check_block_size(path)

    def _read(self, record: Record) -> _Row:
        config = self.config
        return _Row(
            self._read_time(record, config.timed_trace_label_timestamp, self._unit),
            record.integer(config.timed_trace_label_input_length, 1, MAX_LENGTH),
            record.integer(config.timed_trace_label_output_length, 1, MAX_LENGTH),
            _read_hash_ids(record, config.timed_trace_label_hash_ids),
            record.line,
        )

    def _check_block_size(self, path: Path) -> None:
        """Refuse ids that stand for another block size, unless the user stated the size."""
        size = self._tokens_per_hash
        rows = [row for row in self._rows if row.hash_ids]
        if not (misfits := [row for row in rows if not row.fits(size)]):
            return
        surplus = [row for row in misfits if len(row.hash_ids) * size > row.input_len]
        row, likely = (surplus or misfits)[0], _likely_block_size(rows)
        cause = (
            f"the count of hash ids ({len(row.hash_ids)}) does not fit {row.input_len} input "
            f"tokens at a block size of {size}. "
        )
        if likely:
            cause += f"The trace fits a block size of {likely}: pass {_SIZE_FLAG} {likely}"
        else:
            cause += f"No one block size fits every row. State the right one with {_SIZE_FLAG}"
        error = RecordError(path, row.line, cause)
        # With too few ids and no size that fits, the ids may cover only the shared prefixes.
        if (surplus or likely) and not self.config.timed_trace_chunk_hash_size:
            raise error
        self.warnings.append(str(error))

    def items(self, context: WorkloadContext) -> Iterator[WorkloadItem]:
        return self._items_of(context, self._in_order(context))


def _likely_block_size(rows: list[_Row]) -> int | None:
    """The block size that fits every row, if there is one. A power of two is preferred."""
    least = max(row.input_len // (len(row.hash_ids) + 1) + 1 for row in rows)
    # The least size at which every row's last, partial block has an id too, as is usual.
    usual = max(math.ceil(row.input_len / len(row.hash_ids)) for row in rows)
    # Some other size often fits by chance, so one counts only if it divides a row exactly.
    exact = [usual] if any(row.input_len == usual * len(row.hash_ids) for row in rows) else []
    powers = (1 << (size - 1).bit_length() for size in (usual, least))
    fitting = (size for size in (*powers, *exact) if all(row.fits(size) for row in rows))
    return next(fitting, None)


def _read_hash_ids(record: Record, name: str) -> tuple[str, ...]:
    ids = record.get(name)
    if isinstance(ids, str):  # a table's cell
        with suppress(ValueError, RecursionError):
            ids = json.loads(ids)
    if ids is None:
        return ()
    if not isinstance(ids, list) or not all(isinstance(each, int | float | str) for each in ids):
        raise record.error(f"{name!r} must be a list of whole numbers, such as [1, 2]")
    return tuple(str(each).removesuffix(".0") for each in ids)


class BurstGPT(_Trace):
    """Replays the GPT-4 rows of a BurstGPT trace that have response tokens, as vLLM does."""

    options = ("self_timed", "timed_trace_sec_multiplier", "oversample", "disable_shuffle")

    def __init__(self, config: WorkloadConfig) -> None:
        super().__init__(config)
        path = find_file(config)
        columns = ["Model", "Request tokens", "Response tokens"]
        records = read_records(path, columns, warn=self.warnings.append)
        of_gpt_4 = (each for each in records if each.text("Model").strip().upper() == "GPT-4")
        rows = map(self._read, of_gpt_4)
        answered = (row for row in rows if row.output_len)
        self._rows = require_rows(path, answered, "GPT-4 row with response tokens")

    def _read(self, record: Record) -> _Row:
        return _Row(
            self._read_time(record, "Timestamp", 1.0),
            record.integer("Request tokens", 0, MAX_LENGTH),
            record.integer("Response tokens", 0, MAX_LENGTH),
        )

    def items(self, context: WorkloadContext) -> Iterator[WorkloadItem]:
        if self.config.is_timed:
            return self._items_of(context, self._in_order(context))
        return self._items_of(
            context, (row for _, row in cycle_rows(self.config, context, self._rows))
        )
