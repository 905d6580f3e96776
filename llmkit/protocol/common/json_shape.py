"""Limits the size of a JSON document without parsing it, which can hold the GIL for seconds."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmkit.errors import RequestError
from llmkit.protocol.common.errors import BodyTooLargeError

MAX_NESTING = 128  # of JSON arrays and objects
MAX_CONTAINERS = 2**17  # arrays and objects in one body
MAX_VALUES = 2**21

_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class JsonShape(NamedTuple):
    """The measures of a JSON document that decide how long it takes to parse."""

    depth: int
    containers: int  # arrays and objects
    commas: int


def shape_of(document: bytes) -> JsonShape:
    """Measures a JSON document without parsing it."""
    structure = _structure_of(document)
    changes = _DEPTH_CHANGES[structure]
    return JsonShape(
        depth=int(np.cumsum(changes, dtype=np.int32).max(initial=0)),
        containers=int(np.count_nonzero(changes == 1)),
        commas=int(np.count_nonzero(structure == ord(","))),
    )


def count_items(container: bytes) -> int:
    """Counts the items of a JSON array or object that is not empty, without parsing it."""
    structure = _structure_of(container)
    outermost = np.cumsum(_DEPTH_CHANGES[structure], dtype=np.int32) == 1
    return 1 + int(np.count_nonzero(outermost & (structure == ord(","))))


def _structure_of(document: bytes) -> NDArray[np.uint8]:
    """Returns the brackets, braces and commas that are outside strings, and closing quotes."""
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = np.frombuffer(unescaped.translate(None, _ALL_BUT_STRUCTURE), np.uint8)
    in_string = np.logical_xor.accumulate(structure == ord('"'))
    outside: NDArray[np.uint8] = structure[~in_string]
    return outside


def check_body(document: bytes) -> None:
    # Most bodies are too small to reach any limit, and need not be measured.
    if len(document) > MAX_VALUES or sum(map(document.count, b"[{")) > MAX_NESTING:
        shape = shape_of(document)
        if shape.depth > MAX_NESTING:
            raise RequestError(f"The body nests arrays and objects over {MAX_NESTING} deep.")
        _check_counts("A body", [shape])


def check_arguments(messages: Iterable[Mapping[str, Any]]) -> None:
    """Applies the limits to the JSON strings in earlier tool calls, which are parsed later."""
    texts = list(_arguments_in(messages))
    if sum(map(len, texts)) > MAX_CONTAINERS:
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
    if containers > MAX_CONTAINERS or commas >= MAX_VALUES:
        raise BodyTooLargeError(
            f"{what} may hold {MAX_VALUES} values, in {MAX_CONTAINERS} arrays and "
            "objects. Split the request."
        )
