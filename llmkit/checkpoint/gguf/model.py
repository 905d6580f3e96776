"""Opens a GGUF model, and writes its tokenizer and sampling defaults as transformers' files.

Parsing a vocabulary is slow, so the results are cached, under a hash of the files' headers.
"""

import contextlib
import functools
import json
import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from llmkit.checkpoint.files import damaged
from llmkit.checkpoint.gguf.header import GgufTensor, Header, header_bytes, read_header
from llmkit.checkpoint.gguf.names import part_names
from llmkit.checkpoint.gguf.tokenizer import UnsupportedTokenizer, Vocabulary
from llmkit.errors import ModelError
from llmkit.util.atomic import atomic_write
from llmkit.util.paths import cache_folder

log = logging.getLogger(__name__)

_SUMMARY_FILE = "summary.msgpack"
_QUIET_BYTES = 2**21  # a shorter header is parsed too quickly to need a log message
_SAMPLING_KEYS = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_p": "top_p",
    "general.sampling.top_k": "top_k",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}


class Summary(msgspec.Struct, frozen=True):
    """The headers of all of a model's parts, without the vocabulary."""

    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]
    files: list[str]  # those that were written beside the summary
    tokenizer_problem: str = ""  # why the tokenizer is not among them


class GgufModel(NamedTuple):
    parts: list[Path]
    summary: Summary
    folder: Path  # of the files in transformers' formats


def open_gguf(path: Path) -> GgufModel:
    """Open the model that this file is, or is a part of. Raises ModelError if any is damaged."""
    parts = [path.with_name(name) for name in part_names(path.name)]
    headers = [header_bytes(part) for part in parts]
    digest = xxhash.xxh3_128(_source_digest())
    for part, header in zip(parts, headers, strict=True):
        digest.update(f"{part.stat().st_size} ".encode() + header)
    folder = _cache_root() / digest.hexdigest()
    with contextlib.suppress(OSError, msgspec.DecodeError):  # no cache entry, or a bad one
        summary = msgspec.msgpack.decode((folder / _SUMMARY_FILE).read_bytes(), type=Summary)
        if all((folder / name).is_file() for name in summary.files):
            return GgufModel(parts, summary, folder)

    if len(headers[0]) > _QUIET_BYTES:
        log.warning("Reading the vocabulary of %s. Later starts use a cache.", parts[0].name)
    summary, files = _summarize(parts)
    try:
        folder.mkdir(exist_ok=True)
        for name, content in files.items():
            with atomic_write(folder / name) as file:
                file.write(content)
    except OSError as error:
        raise ModelError(
            f"The tokenizer of {path} cannot be saved in {folder} ({error.strerror}): "
            "free some space, or set XDG_CACHE_HOME."
        ) from None
    return GgufModel(parts, summary, folder)


def tokenizer_folder(path: Path) -> Path:
    model = open_gguf(path)
    if problem := model.summary.tokenizer_problem:
        raise ModelError(
            f"The tokenizer in {path} cannot be used, since {problem}: "
            "name the original model's with --tokenizer."
        )
    return model.folder


def _summarize(parts: Sequence[Path]) -> tuple[Summary, dict[str, bytes]]:
    metadata, tensors = _join(parts, [read_header(part, i) for i, part in enumerate(parts)])
    generation = {name: metadata[key] for key, name in _SAMPLING_KEYS.items() if key in metadata}
    files, problem = dict[str, str](), ""
    try:
        vocabulary = Vocabulary.of(metadata)
        generation["eos_token_id"] = vocabulary.stop_ids()
        files = vocabulary.files()
    except UnsupportedTokenizer as error:
        problem = str(error)
    files["generation_config.json"] = json.dumps(generation)
    kept = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
    summary = Summary(kept, tensors, list(files), problem)
    encoded = {name: text.encode() for name, text in files.items()}
    return summary, encoded | {_SUMMARY_FILE: msgspec.msgpack.encode(summary)}


def _join(parts: Sequence[Path], headers: Sequence[Header]) -> Header:
    metadata, tensors = headers[0].metadata, dict[str, GgufTensor]()
    for index, (path, header) in enumerate(zip(parts, headers, strict=True)):
        number, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if (number, count) != (index, len(parts)):
            raise ModelError(
                f"{path} has split.no {number!r} and split.count {count!r}, which its name does "
                "not match: give the parts their own names, such as NAME-00001-of-00002.gguf."
            )
        tensors |= header.tensors
    stored = sum(len(header.tensors) for header in headers)
    if not stored == len(tensors) == metadata.get("split.tensors.count", stored):
        raise damaged(parts[0], "its parts are not those of one model")
    return Header(metadata, tensors)


def _cache_root() -> Path:
    with contextlib.suppress(OSError):
        if os.access(root := cache_folder("gguf"), os.W_OK):
            return root
    return Path(_temporary_folder().name)


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """Used in place of a cache that is read-only. It is deleted when the process exits."""
    return tempfile.TemporaryDirectory(prefix="llmkit-gguf-")


@functools.cache
def _source_digest() -> bytes:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return xxhash.xxh3_128_digest(b"".join(path.read_bytes() for path in sources))
