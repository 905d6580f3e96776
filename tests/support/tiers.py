"""Entries and plans for the tests of the KV tiers."""

import contextlib
import hashlib

from llmkit.config.tiers import TierPlan
from llmkit.engine.kv.tiers.entry import HEADER_BYTES
from llmkit.engine.kv.tiers.stack import Tiers

SIZE = 1000
STORED = SIZE + HEADER_BYTES
NAMESPACE = b"model-01"


def keys_of(name, count, namespace=NAMESPACE):
    return [namespace + hashlib.sha256(f"{name}{i}".encode()).digest() for i in range(count)]


A, B, C = (keys_of(name, 4) for name in "abc")


def payloads_of(keys, size=SIZE):
    return [hashlib.shake_128(key).digest(size) for key in keys]


def entries_of(keys, size=SIZE):
    return list(zip(keys, payloads_of(keys, size), strict=True))


def file_of(folder, key):
    return folder / "llmkit-kv" / key[:8].hex() / f"{key[8:].hex()}.kv"


class KnownTiers(Tiers):
    """Tiers in which each payload is derived from its key, so that every read can be checked."""

    async def store(self, keys, size=SIZE):
        self.put(entries_of(keys, size))
        await self.flush()

    async def run_length(self, keys, size=SIZE):
        """Return how many leading `keys` are found, and check the payload of each."""
        found = await self.get(keys, size)
        assert found == payloads_of(keys[: len(found)], size)
        return len(found)


@contextlib.asynccontextmanager
async def opened(**plan):
    tiers = KnownTiers(TierPlan(**{"timeout": 20.0} | plan))
    try:
        yield tiers
    finally:
        await tiers.close()


async def fill(keys, **plan):
    """Store `keys` and close the tiers, as an earlier server would have done."""
    async with opened(**plan) as tiers:
        await tiers.store(keys)
