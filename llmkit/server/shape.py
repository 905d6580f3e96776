"""Bounds a body's JSON before it is parsed: that holds the GIL, for seconds if there is much."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from llmkit.errors import RequestError
from llmkit.server import limits
from llmkit.server.errors import BodyTooLargeError

_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class JsonShape(NamedTuple):
    depth: int
    containers: int  # arrays and objects
    commas: int


def shape_of(document: bytes) -> JsonShape:
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _ALL_BUT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings
    changes = _DEPTH_CHANGES[marks]
    return JsonShape(
        depth=int(np.cumsum(changes, dtype=np.int32).max(initial=0)),
        containers=int(np.count_nonzero(changes == 1)),
        commas=int(np.count_nonzero(marks == ord(","))),
    )


def check_body(document: bytes) -> None:
    # Most bodies are too plain to be near any limit.
    if len(document) > limits.MAX_VALUES or sum(map(document.count, b"[{")) > limits.MAX_NESTING:
        shape = shape_of(document)
        if shape.depth > limits.MAX_NESTING:
            raise RequestError(f"The body nests arrays and objects over {limits.MAX_NESTING} deep.")
        _check_counts("A body", [shape])


def check_arguments(messages: Iterable[Mapping[str, Any]]) -> None:
    """Earlier tool calls bring JSON inside strings, which is parsed for the template."""
    texts = list(_arguments_in(messages))
    if sum(map(len, texts)) > limits.MAX_CONTAINERS:
        _check_counts("The arguments of tool calls", [shape_of(text.encode()) for text in texts])


def _arguments_in(messages: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    for message in messages:
        calls = message.get("tool_calls")
        for call in calls if isinstance(calls, list) else ():
            match call:
                case {"function": {"arguments": str(text)}}:
                    yield text


def _check_counts(what: str, shapes: list[JsonShape]) -> None:
    containers, commas = sum(s.containers for s in shapes), sum(s.commas for s in shapes)
    if containers > limits.MAX_CONTAINERS or commas >= limits.MAX_VALUES:
        raise BodyTooLargeError(
            f"{what} may hold {limits.MAX_VALUES} values, in {limits.MAX_CONTAINERS} arrays and "
            "objects. Split the request."
        )
