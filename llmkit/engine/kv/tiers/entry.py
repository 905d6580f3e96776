"""The stored format of one KV entry: a header of 64 bytes, then the payload."""

import struct

import xxhash

Payload = bytes | bytearray | memoryview

VERSION = 1
_MAGIC = b"LLMKKV"
_HEADER = struct.Struct("<6sH40sQQ")  # magic, version, key, payload's length, payload's XXH3-64
HEADER_BYTES = _HEADER.size


class CorruptEntry(Exception):
    """The data that is stored under a key is damaged or otherwise unusable."""

    def __init__(self, key: bytes, reason: str) -> None:
        super().__init__(reason)
        self.key = key


class OtherVersion(CorruptEntry):
    """The entry has another format version, and may be valid for the llmkit that wrote it."""


def header_of(key: bytes, payload: Payload) -> bytes:
    """Build the header that is stored in front of `payload`."""
    return _HEADER.pack(_MAGIC, VERSION, key, len(payload), xxhash.xxh3_64_intdigest(payload))


def payload_of(key: bytes, stored: bytes, size: int) -> memoryview:
    """Validate a stored entry, and return its payload as a view into `stored`.

    Raises `CorruptEntry` unless the entry belongs to `key` and holds `size` undamaged bytes.
    """
    if len(stored) < HEADER_BYTES or not stored.startswith(_MAGIC):
        raise CorruptEntry(key, "it has no header")
    _, version, stored_key, length, checksum = _HEADER.unpack_from(stored)
    payload = memoryview(stored)[HEADER_BYTES:]
    if version != VERSION:
        raise OtherVersion(key, f"its format is version {version}, not {VERSION}")
    if stored_key != key:
        raise CorruptEntry(key, "it belongs to another key")
    if length != size or len(payload) != size:
        raise CorruptEntry(key, "it has the wrong size")
    if xxhash.xxh3_64_intdigest(payload) != checksum:
        raise CorruptEntry(key, "its checksum differs")
    return payload
