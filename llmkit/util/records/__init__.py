"""Reads users' JSON, JSONL, CSV and text files one record at a time, tolerating common quirks."""

from llmkit.util.records.files import read_records, scan_records
from llmkit.util.records.record import Record, RecordError

__all__ = ["Record", "RecordError", "read_records", "scan_records"]
