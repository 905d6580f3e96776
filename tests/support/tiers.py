"""Entries and plans for the tests of the KV tiers."""

import asyncio
import contextlib
import functools
import hashlib
import time

from llmkit.config.tiers import TierPlan
from llmkit.engine.tiers.entry import HEADER_BYTES
from llmkit.engine.tiers.stack import Tiers

SIZE = 1000
STORED = SIZE + HEADER_BYTES
NAMESPACE = b"model-01"


def keys_of(name, count, namespace=NAMESPACE):
    return [namespace + hashlib.sha256(f"{name}{i}".encode()).digest() for i in range(count)]


def payloads_of(keys, size=SIZE):
    return [hashlib.shake_128(key).digest(size) for key in keys]


def entries_of(keys, size=SIZE):
    return list(zip(keys, payloads_of(keys, size), strict=True))


def file_of(folder, key):
    return folder / "llmkit-kv" / key[:8].hex() / f"{key[8:].hex()}.kv"


def on_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


@contextlib.asynccontextmanager
async def opened(**plan):
    tiers = Tiers(TierPlan(**{"timeout": 20.0} | plan))
    try:
        yield tiers
    finally:
        await tiers.close()


async def store(tiers, keys, size=SIZE):
    tiers.put(entries_of(keys, size))
    await tiers.flush()


async def run_length(tiers, keys, size=SIZE):
    """How many of `keys` come back. Each must be right."""
    found = await tiers.get(keys, size)
    assert found == payloads_of(keys[: len(found)], size)
    return len(found)


async def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)
