"""The types that the tiers share: entries, statistics and the interface of a store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

Entry = tuple[bytes, memoryview]


@dataclass
class TierStats:
    """One tier's state and counters. All counters except `errors` count entries."""

    up: bool = True
    bytes_held: int | None = None  # None where it is not known
    hits: int = 0
    stores: int = 0
    errors: int = 0
    dropped: int = 0  # passed to `put`, but not stored


class Unwritable(Exception):
    """A store takes no more entries, but can still be read."""


class KVStore(Protocol):
    """The blocking interface of a shared tier's storage.

    Any thread may read, but only one thread at a time may write. Of the keys in one call, the first
    is evicted last, because a prefix is useless without its first block.
    """

    title: str  # names the store in log and error messages

    def bytes_held(self) -> int | None:
        """The store's size, or None if it is unknown. Unlike the other methods, it never blocks."""

    def probe(self) -> None:
        """Raises if the store cannot be read."""

    def read(self, keys: Sequence[bytes], size: int) -> Iterator[memoryview]:
        """Yield payloads up to the first absent key. Raises `CorruptEntry` at an unusable entry."""

    def has(self, keys: Sequence[bytes]) -> list[bool]: ...

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        """Like `has`, but also marks the keys as used."""

    def write(self, entries: Sequence[Entry]) -> Iterator[bytes]:
        """Yields each key once it is stored."""

    def remove(self, keys: Sequence[bytes]) -> None: ...

    def clear(self, prefix: bytes) -> None: ...

    def close(self) -> None: ...
