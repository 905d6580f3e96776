"""Reads users' JSON, JSONL, CSV and text files as they really save them, a record at a time."""

from llmkit.records.files import read_records, scan_records
from llmkit.records.record import Record, RecordError

__all__ = ["Record", "RecordError", "read_records", "scan_records"]
