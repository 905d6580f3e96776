"""Reads request bodies, within the limits on their size and shape."""

from typing import NamedTuple, TypeVar

import numpy as np
from starlette.requests import ClientDisconnect, Request

from llmkit.errors import RequestError, UnavailableError
from llmkit.frontend.lanes import lane_for
from llmkit.protocol.parsing import parse_request
from llmkit.protocol.requests import ModelRequest
from llmkit.server import limits
from llmkit.server.errors import BodyTooLargeError

R = TypeVar("R", bound=ModelRequest)

_MOST_BYTES_ON_THE_LOOP = 2**18
_BYTES_A_CHARACTER = 16  # as many take as long to parse as a character takes to tokenize
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class BodyReader:
    def __init__(self) -> None:
        self._arriving = 0  # bytes, over all requests that are not yet parsed

    async def read(self, http: Request, kind: type[R]) -> R:
        _check_headers(http)
        body = bytearray()
        try:
            async for piece in http.stream():
                body += piece
                self._arriving += len(piece)
                _check_size(len(body))
                crowded = self._arriving > limits.MAX_ARRIVING_BYTES
                if crowded and len(body) > limits.SMALL_BODY_BYTES:
                    raise UnavailableError("Too many large requests are arriving. Try again.")
            if len(body) <= _MOST_BYTES_ON_THE_LOOP:
                return parse_body(body, kind)
            lane = lane_for(len(body) // _BYTES_A_CHARACTER)
            return await lane.run(lambda: parse_body(body, kind))
        except ClientDisconnect:
            raise RequestError("The connection closed before the body was whole.") from None
        finally:
            self._arriving -= len(body)


class Shape(NamedTuple):
    depth: int
    containers: int  # arrays and objects
    commas: int


def shape_of(document: bytes) -> Shape:
    """Found without parsing, which holds the GIL: seconds, for millions of small arrays."""
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _ALL_BUT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings
    changes = _DEPTH_CHANGES[marks]
    return Shape(
        depth=int(np.cumsum(changes, dtype=np.int32).max(initial=0)),
        containers=int(np.count_nonzero(changes == 1)),
        commas=int(np.count_nonzero(marks == ord(","))),
    )


def _check_headers(http: Request) -> None:
    # A web page can post other types to a local server without the browser asking it first.
    media_type = http.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json":
        raise RequestError("The request needs the header Content-Type: application/json.")
    _check_size(int(http.headers.get("content-length", "").lstrip("0") or 0))


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise BodyTooLargeError(
            f"The body is larger than {limits.MAX_BODY_BYTES // 2**20} MiB. Split the request."
        )


def parse_body(body: bytearray, kind: type[R]) -> R:
    document = bytes(body)
    # Most bodies are too plain to be near any limit.
    if len(document) > limits.MAX_VALUES or sum(map(document.count, b"[{")) > limits.MAX_NESTING:
        _check_shape(shape_of(document))
    return parse_request(document, kind)


def _check_shape(shape: Shape) -> None:
    if shape.depth > limits.MAX_NESTING:
        raise RequestError(f"The body nests arrays and objects over {limits.MAX_NESTING} deep.")
    if shape.containers > limits.MAX_CONTAINERS or shape.commas >= limits.MAX_VALUES:
        raise BodyTooLargeError(
            f"A body may hold {limits.MAX_VALUES} values, in {limits.MAX_CONTAINERS} arrays and "
            "objects. Split the request."
        )
