"""Reads request bodies, within the limits on their size and shape."""

from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from llmkit.errors import RequestError, UnavailableError
from llmkit.frontend.thread_pools import pool_for
from llmkit.protocol.common.errors import BodyTooLargeError
from llmkit.protocol.common.parsing import parse_body
from llmkit.protocol.common.requests import ModelRequest
from llmkit.server import limits

R = TypeVar("R", bound=ModelRequest)

_MAX_BYTES_ON_THE_LOOP = 2**18
_BYTES_PER_CHARACTER = 16  # parsing 16 bytes costs as much as tokenizing one character


class BodyReader:
    """Reads and parses bodies, and limits the memory that all unparsed bodies take together."""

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
                over_budget = self._arriving > limits.MAX_ARRIVING_BYTES
                if over_budget and len(body) > limits.SMALL_BODY_BYTES:
                    raise UnavailableError("Too many large requests are arriving. Try again.")
            if len(body) <= _MAX_BYTES_ON_THE_LOOP:
                return parse_body(body, kind)
            pool = pool_for(len(body) // _BYTES_PER_CHARACTER)
            return await pool.run(lambda: parse_body(body, kind))
        except ClientDisconnect:
            raise RequestError("The connection closed before the body was whole.") from None
        finally:
            self._arriving -= len(body)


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
