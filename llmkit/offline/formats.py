"""The three shapes of an output row: a batch line, a plain JSON line, and a table's row."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any, Protocol

import msgspec

from llmkit.errors import ConfigError, LLMKitError
from llmkit.offline.requests import NotBatchableError
from llmkit.offline.row_runner import RowOutcome
from llmkit.offline.source import MAX_COLUMNS, InputFile, InputRow
from llmkit.protocol.common.errors import Failure
from llmkit.protocol.openai.errors import error_body
from llmkit.protocol.openai.replies import ErrorResponse
from llmkit.util.records import Record
from llmkit.util.text import as_cell, printable

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_NOT_WRITTEN = (".gz", ".zst", ".zip", ".parquet", ".xls", ".xlsx")
_RESULTS = (
    *("output", "reasoning", "tool_calls", "finish_reason"),
    *("prompt_tokens", "completion_tokens", "error", "response"),
)
_DETAILS = ("logprobs", "token_ids", "prompt_logprobs", "prompt_token_ids")
_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?")


class OutputFormat(Protocol):
    """Encodes the outcome of a row as a line of the output file."""

    name: str
    header: bytes

    def encode(self, row: InputRow, request_id: str, outcome: RowOutcome) -> bytes: ...


def choose_format(path: Path, source: InputFile, *, batch_only: bool) -> OutputFormat:
    suffix = path.suffix.lower()
    if suffix in _NOT_WRITTEN or (batch_only and suffix in _DELIMITERS):
        choices = ".jsonl" if batch_only else ".jsonl, .csv or .tsv"
        raise ConfigError(f"This command does not write {suffix} files: end -o in {choices}.")
    if suffix not in _DELIMITERS:
        return BatchLines() if batch_only or source.is_batch else PlainLines()
    if len(source.columns) > MAX_COLUMNS:
        raise ConfigError(f"{source.path} has over {MAX_COLUMNS} fields: end -o in .jsonl.")
    return CsvRows(["custom_id"] if source.is_batch else list(source.columns), _DELIMITERS[suffix])


class BatchLines:
    """vLLM's lines, with the input's line number added."""

    name, header = "batch lines", b""

    def encode(self, row: InputRow, request_id: str, outcome: RowOutcome) -> bytes:
        record, status = row.record, 200
        error: ErrorResponse | str | None = None
        if outcome.error:
            error = _describe(row, outcome.error)
            status = int(error.error.code)
            if isinstance(outcome.error, NotBatchableError):  # vLLM gives these as bare text
                error = error.error.message
        line = {
            "id": f"vllm-{request_id}",
            "custom_id": _to_valid_json(record.get("custom_id"))
            if isinstance(record, Record)
            else None,
            "response": {
                "status_code": status,
                "request_id": f"vllm-batch-{request_id}",
                "body": outcome.body and msgspec.Raw(outcome.body),
            },
            "error": _to_valid_json(msgspec.to_builtins(error)),
            "line": record.line,
        }
        return msgspec.json.encode(line) + b"\n"


class PlainLines:
    """JSON lines that hold each input row together with its result."""

    name, header = "plain JSON lines", b""

    def encode(self, row: InputRow, request_id: str, outcome: RowOutcome) -> bytes:
        fields = row.record.fields if isinstance(row.record, Record) else None
        line = {"line": row.record.line, "input": _to_valid_json(fields), **_results(row, outcome)}
        return msgspec.json.encode(line) + b"\n"


class CsvRows:
    """A CSV or TSV table, with the input's columns followed by the results."""

    def __init__(self, columns: list[str], delimiter: str) -> None:
        self.name = "CSV" if delimiter == "," else "TSV"
        self._columns, self._delimiter = columns, delimiter
        titles: list[str] = []
        for title in columns:
            if title in ("line", *_RESULTS):
                while title in columns or title in titles:
                    title = f"input_{title}"
            titles.append(title)
        # Without the byte order mark, Excel reads UTF-8 as a legacy code page.
        self.header = "\ufeff".encode() + self._line(["line", *titles, *_RESULTS])

    def encode(self, row: InputRow, request_id: str, outcome: RowOutcome) -> bytes:
        fields = row.record.fields if isinstance(row.record, Record) else {}
        results = _results(row, outcome)
        given = map(fields.get, self._columns)
        return self._line([row.record.line, *given, *map(results.get, _RESULTS)])

    def _line(self, values: list[object]) -> bytes:
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter, lineterminator="\n").writerow(
            map(_cell, values)
        )
        return text.getvalue().encode()


def _results(row: InputRow, outcome: RowOutcome) -> dict[str, Any]:
    if outcome.error:
        return {"output": None, "error": printable(_describe(row, outcome.error).error.message)}
    reply = msgspec.json.decode(outcome.body or b"")
    if "choices" not in reply:
        tokens = reply["usage"]["prompt_tokens"]
        return {"output": _pooled_output(reply), "prompt_tokens": tokens, "error": None}
    choice, *more = reply["choices"]
    message = choice.get("message", {})
    has_details = more or any(part.get(name) for part in (reply, choice) for name in _DETAILS)
    return {
        "output": choice.get("text", message.get("content")),
        **{name: message[name] for name in ("reasoning", "tool_calls") if name in message},
        "finish_reason": choice["finish_reason"],
        "prompt_tokens": reply["usage"]["prompt_tokens"],
        "completion_tokens": reply["usage"]["completion_tokens"],
        "error": None,
        **({"response": reply} if has_details else {}),
    }


def _pooled_output(reply: dict[str, Any]) -> object:
    """Returns the result of a pooling route: a list of results, unless there is only one."""
    if "results" in reply:
        return reply["results"]
    results = [
        {"label": each["label"], "probs": each["probs"]}
        if "probs" in each
        else each.get("embedding", each.get("score", each.get("data")))
        for each in reply["data"]
    ]
    return results if len(results) > 1 else results[0]


def _describe(row: InputRow, error: LLMKitError) -> ErrorResponse:
    described = error_body(Failure.of(error))
    described.error.message = f"Line {row.record.line}: {described.error.message}"
    return described


def _to_valid_json(value: object) -> msgspec.Raw:
    """Encodes a user's value as strictly valid JSON, with no NaN and no lone surrogate."""
    try:
        try:
            return msgspec.Raw(msgspec.json.encode(value))
        except UnicodeEncodeError:
            repaired = json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
            return msgspec.Raw(msgspec.json.encode(repaired))
    except RecursionError:
        return msgspec.Raw(b"null")


def _cell(value: object) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else bytes(_to_valid_json(value)).decode()
    if _NUMBER.fullmatch(text):
        return text
    return as_cell(text.replace("\r\n", "\n"))
