"""What the tiers have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

Entry = tuple[bytes, memoryview]


@dataclass
class TierStats:
    """Counts are of entries, except for errors."""

    up: bool = True
    bytes_held: int | None = None  # None where it is not known
    hits: int = 0
    stores: int = 0
    errors: int = 0
    dropped: int = 0  # were put, and not stored


class Unwritable(Exception):
    """A store takes no more entries, but can still be read."""


class KVStore(Protocol):
    """Its methods block. Any thread may read, and one thread at a time changes it.

    Of the keys in one call, the first is the last to be evicted: a prefix is useless without it.
    """

    title: str  # for messages

    def bytes_held(self) -> int | None:
        """Never blocks."""

    def probe(self) -> None:
        """Raises if the store cannot be read."""

    def read(self, keys: Sequence[bytes], size: int) -> Iterator[memoryview]:
        """Payloads, up to the first key that is absent, or that raises UnsoundEntry."""

    def has(self, keys: Sequence[bytes]) -> list[bool]: ...

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        """Like `has`, and counts as a use."""

    def write(self, entries: Sequence[Entry]) -> Iterator[bytes]:
        """Yields each key once it is stored."""

    def remove(self, keys: Sequence[bytes]) -> None: ...

    def clear(self, prefix: bytes) -> None: ...

    def close(self) -> None: ...
