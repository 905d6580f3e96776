"""A folder's weights are hashed once, and again whenever they may have changed."""

import hashlib
import os

import pytest

from llmkit.checkpoint import digests

NAME = "model.safetensors"
LONG_AGO = 10**18


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / NAME, b"first", LONG_AGO)


@pytest.fixture
def reads(monkeypatch):
    """Every path that was read in full."""
    paths, compute = [], digests._compute
    monkeypatch.setattr(digests, "_compute", lambda *args: paths.append(args[0]) or compute(*args))
    return paths


def write(path, content, mtime_ns):
    path.write_bytes(content)
    os.utime(path, ns=(mtime_ns, mtime_ns))
    return path


def assert_right_digest(path):
    expected = hashlib.sha256(path.read_bytes()).hexdigest()
    assert digests.sha256_of(path.parent, [path.name]) == {path.name: expected}


def test_an_unchanged_file_is_read_once(path, reads):
    assert_right_digest(path)
    assert_right_digest(path)
    assert reads == [path]


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda path: write(path, b"longer", LONG_AGO), id="size"),
        pytest.param(lambda path: write(path, b"other", LONG_AGO + 10**9), id="time"),
        pytest.param(
            lambda path: write(path.with_name("new"), b"other", LONG_AGO).replace(path), id="inode"
        ),
    ],
)
def test_a_change_is_noticed(path, change):
    assert_right_digest(path)
    change(path)
    assert_right_digest(path)


def test_a_change_within_one_tick_of_the_clock_is_noticed(path, monkeypatch):
    monkeypatch.setattr(digests.time, "time_ns", lambda: LONG_AGO + 1)
    assert_right_digest(path)
    write(path, b"other", LONG_AGO)
    assert_right_digest(path)


@pytest.mark.parametrize(
    "damage", [lambda note: note[:-1], lambda note: b"\xff\xfe", lambda _: b""]
)
def test_a_damaged_cache_entry_only_costs_time(path, reads, private_cache, damage):
    assert_right_digest(path)
    (note,) = (private_cache / "llmkit" / "digests").iterdir()
    note.write_bytes(damage(note.read_bytes()))
    assert_right_digest(path)
    assert_right_digest(path)
    assert len(reads) == 2


def test_a_cache_that_cannot_be_written_only_costs_time(path, reads, private_cache):
    private_cache.write_text("a file, where the folder should be")
    assert_right_digest(path)
    assert_right_digest(path)
    assert len(reads) == 2


def test_a_link_outside_the_hub_cache_is_not_trusted_by_its_name(tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / NAME).symlink_to(write(tmp_path / "blobs" / ("0" * 64), b"first", LONG_AGO))
    assert_right_digest(tmp_path / NAME)
