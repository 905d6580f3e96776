"""What the driver and its reader processes say to each other: a line of JSON a message."""

import msgspec

from llmkit.bench.request_log import RequestRecord

LONGEST_LINE = 2**30


class Endpoint(msgspec.Struct, frozen=True, kw_only=True):
    """A reader's first message. It holds secrets, so it is never an argument."""

    url: str
    headers: dict[str, str]
    proxy: str | None = None
    verify_tls: bool = True
    reuse_connections: bool = True


class Order(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    id: str
    index: int
    turn: int = 0
    body: msgspec.Raw
    origin: float  # the `time.monotonic()` from which times count; every process shares that clock
    planned: float | None = None  # it is not sent before then


class Ended(msgspec.Struct, tag=True, kw_only=True, gc=False):
    """If the server did not count each chunk's tokens, `record.token_counts` is left to fill."""

    record: RequestRecord
    answer: str = ""  # the text without its reasoning
    piece_lengths: list[int] = []  # characters at each of `record.token_times`
    total_tokens: int | None = None


class Beat(msgspec.Struct, tag=True, frozen=True, kw_only=True):
    """What a reader has seen since its last beat. The first says that it is ready."""

    lags: dict[int, int] = {}  # tenths of a millisecond, and how often
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    last_token_at: float = 0.0  # `time.monotonic()`


def encode_line(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"
