"""The store holds workers' memory, lets one worker create each entry, and leaks no descriptor."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psutil
import pytest

from llmkit.engine.memory_store import MemoryStore, StoreClient, StoreKey
from tests.support.servers import PATIENCE, wait_until

KEY = StoreKey("weights", "cpu 0")


@pytest.fixture
def connect():
    store, before, connections = MemoryStore(), psutil.Process().num_fds(), []

    def connect():
        ours, theirs = socket.socketpair()
        store.serve(ours)
        connections.append(theirs)
        return StoreClient(theirs), theirs

    yield connect
    store.close()
    for connection in connections:
        connection.close()
    wait_until(lambda: psutil.Process().num_fds() <= before, "the descriptors to close")


def put(client, content):
    with os.fdopen(os.memfd_create("test"), "wb", buffering=0) as file:
        file.write(content)
        return client.put(KEY, b"layout", [file.fileno()])


def content_of(entry):
    (descriptor,) = entry.descriptors
    with os.fdopen(descriptor, "rb"):
        return os.pread(descriptor, 100, 0)


def test_an_entry_outlives_its_creator(connect):
    first, connection = connect()
    assert first.claim(KEY, pytest.fail) is None and not first.has(KEY)
    generation = put(first, b"weights")
    connection.close()
    entry = connect()[0].claim(KEY, pytest.fail)
    assert (entry.generation, entry.metadata) == (generation, b"layout")
    assert content_of(entry) == b"weights"


@pytest.mark.parametrize("outcome", ["puts", "drops", "dies"])
def test_a_second_worker_waits_for_the_one_that_creates_the_entry(connect, outcome):
    (first, connection), (second, _), waits = connect(), connect(), Event()
    first.claim(KEY, pytest.fail)
    with ThreadPoolExecutor(1) as pool:
        claim = pool.submit(second.claim, KEY, waits.set)
        assert waits.wait(PATIENCE)
        if outcome == "puts":
            put(first, b"weights")
            assert content_of(claim.result()) == b"weights"
        else:
            first.drop(KEY) if outcome == "drops" else connection.close()
            assert claim.result() is None


def test_a_late_drop_leaves_a_newer_entry(connect):
    (first, _), (second, _) = connect(), connect()
    damaged = put(first, b"damaged")
    assert not put(second, b"a second copy")
    first.drop(KEY, damaged)
    assert put(first, b"loaded again") > damaged
    second.drop(KEY, damaged)
    assert content_of(second.claim(KEY, pytest.fail)) == b"loaded again"
