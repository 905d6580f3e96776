"""The stored form of one entry: a header of 64 bytes, then the payload."""

import struct

import xxhash

Payload = bytes | bytearray | memoryview

VERSION = 1
_MAGIC = b"LLMKKV"
_HEADER = struct.Struct("<6sH40sQQ")  # magic, version, key, payload's length, payload's XXH3-64
HEADER_BYTES = _HEADER.size


class CorruptEntry(Exception):
    """What is stored under a key cannot be used."""

    def __init__(self, key: bytes, reason: str) -> None:
        super().__init__(reason)
        self.key = key


class OtherVersion(CorruptEntry):
    """It may be sound to the llmkit that wrote it."""


def header_of(key: bytes, payload: Payload) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, key, len(payload), xxhash.xxh3_64_intdigest(payload))


def payload_of(key: bytes, stored: bytes, size: int) -> memoryview:
    """A view into `stored`, once it is known to hold `size` sound bytes for this key."""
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
