"""The disk tier: its format, its size cap, and sharing its folder with other servers and files."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llmkit.engine.kv.tiers import backoff, disk
from llmkit.engine.kv.tiers.entry import HEADER_BYTES, CorruptEntry, header_of, payload_of
from llmkit.errors import ConfigError
from tests.support.rig import until
from tests.support.tiers import STORED, A, B, C, file_of, fill, keys_of, opened

SAMPLE = Path(__file__).parent / "samples" / "version-1"
SAMPLE_KEY, SAMPLE_PAYLOAD = bytes(range(40)), b"an entry of version 1"


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.kv"))


async def test_the_stored_sample_opens(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    async with opened(folder=tmp_path) as tiers:
        assert await tiers.get([SAMPLE_KEY], len(SAMPLE_PAYLOAD)) == [SAMPLE_PAYLOAD]


def test_every_flipped_bit_and_every_truncation_is_detected():
    valid = header_of(SAMPLE_KEY, SAMPLE_PAYLOAD) + SAMPLE_PAYLOAD
    assert valid == file_of(SAMPLE, SAMPLE_KEY).read_bytes()
    number = int.from_bytes(valid)
    flipped = [(number ^ 1 << bit).to_bytes(len(valid)) for bit in range(8 * len(valid))]
    for stored in [*flipped, *(valid[:end] for end in range(len(valid))), valid + b"\0"]:
        with pytest.raises(CorruptEntry):
            payload_of(SAMPLE_KEY, stored, len(SAMPLE_PAYLOAD))


@pytest.mark.parametrize(
    ("damage", "is_kept"),
    [
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), False),
        (lambda data: data[:500], False),
        (lambda data: data + b"\0", False),
        (lambda data: b"", False),
        (lambda data: header_of(A[2], b"short") + b"short", False),
        (lambda data: header_of(C[0], data[HEADER_BYTES:]) + data[HEADER_BYTES:], False),
        (lambda data: data[:6] + b"\2" + data[7:], True),
    ],
    ids=["flipped", "cut", "longer", "empty", "size", "key", "version"],
)
async def test_a_corrupt_entry_is_a_miss_and_one_warning(tmp_path, damage, is_kept, warnings):
    async with opened(folder=tmp_path) as tiers:
        await tiers.store(A + B)
        for path in (file_of(tmp_path, A[2]), file_of(tmp_path, B[1])):
            path.write_bytes(damage(path.read_bytes()))
        assert [await tiers.run_length(keys) for keys in (A, B, A)] == [2, 1, 2]
        assert await tiers.present(A) == [True, True, False, True]
        await tiers.flush()
        assert file_of(tmp_path, A[2]).exists() == is_kept
        await tiers.store(A[2:3])
        assert await tiers.run_length(A) == 4
        assert (tiers.stats()["disk"].errors, len(warnings())) == (2, 1)


@pytest.mark.parametrize(("number", "is_damage"), [(errno.EIO, True), (errno.ESTALE, False)])
async def test_one_unreadable_file_costs_only_its_block(
    tmp_path, monkeypatch, number, is_damage, warnings
):
    def open_but_one(path, *arguments, open_=Path.open):
        if path == file_of(tmp_path, A[2]):
            raise OSError(number, os.strerror(number))
        return open_(path, *arguments)

    await fill(A + B, folder=tmp_path)
    monkeypatch.setattr(Path, "open", open_but_one)
    async with opened(folder=tmp_path) as tiers:
        assert [await tiers.run_length(keys) for keys in (A, B)] == [2, 4]
        await tiers.flush()
        assert file_of(tmp_path, A[2]).exists() != is_damage
    assert ["cannot be read" in warning for warning in warnings()] == [True] * is_damage


async def test_eviction_takes_tails_of_the_least_used_and_survives_a_restart(tmp_path, warnings):
    async with opened(folder=tmp_path) as tiers:
        for keys in (A, B, C):
            await tiers.store(keys)
        await tiers.run_length(A)
    async with opened(folder=tmp_path, folder_bytes=12 * STORED) as tiers:
        await until(lambda: tiers.stats()["disk"].bytes_held == 10 * STORED)
        assert [await tiers.run_length(keys) for keys in (A, B, C)] == [4, 2, 4]
    assert not warnings()


async def test_the_cap_holds_and_keeps_the_head_of_a_prefix_that_exceeds_it(tmp_path, warnings):
    long = keys_of("long", 60)
    async with opened(folder=tmp_path, folder_bytes=20 * STORED) as tiers:
        await tiers.store(A)
        await tiers.store(long)
        assert await tiers.run_length(long) >= 15
    assert bytes_in(tmp_path) <= 20 * STORED and not warnings()


async def test_two_servers_share_a_folder_and_its_cap(tmp_path, warnings):
    plan = {"folder": tmp_path, "folder_bytes": 40 * STORED}
    async with (
        opened(**plan, role="kv_consumer") as consumer,
        opened(**plan, role="kv_producer") as first,
        opened(**plan) as second,
    ):
        for turn in range(40):
            keys = keys_of(f"turn {turn}:", 3)
            assert await consumer.run_length(keys) == 0
            await [first, second][turn % 2].store(keys)
            assert await consumer.run_length(keys) == 3
    assert bytes_in(tmp_path) <= 48 * STORED and not warnings()


async def test_only_its_own_files_are_ever_removed(tmp_path):
    folder, outside = tmp_path / "cache", tmp_path / "outside"
    home = file_of(folder, A[0]).parent
    for path in (home, outside):
        path.mkdir(parents=True)
    stale, fresh = (home / f"{'a' * 64}.{digit * 16}.tmp" for digit in "01")
    others = [folder / "x.kv", home / "notes.tmp", home / "a.kv", outside / f"{'b' * 64}.kv"]
    for path in [*others, stale, fresh]:
        path.write_bytes(bytes(STORED))
    for path in [*others, stale]:
        os.utime(path, (0, 0))
    (home.parent / ("c" * 16)).symlink_to(outside)
    async with opened(folder=folder, folder_bytes=3 * STORED) as tiers:
        await tiers.store(A + B)
        await tiers.clear(b"")
        assert await tiers.present(A + B) == [False] * 8
    assert all(path.exists() for path in [*others, fresh]) and not stale.exists()


async def test_files_are_private_even_after_the_folder_was_deleted(tmp_path, warnings):
    folder = tmp_path / "cache"
    (folder / "llmkit-kv").mkdir(parents=True)
    (folder / "llmkit-kv").chmod(0o777)
    async with opened(folder=folder) as tiers:
        for _ in range(2):
            await tiers.store(A)
            assert await tiers.run_length(A) == 4
            assert {path.stat().st_mode & 0o777 for path in folder.rglob("*")} == {0o600, 0o700}
            shutil.rmtree(folder)
    assert not warnings()


async def test_a_bad_folder_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "llmkit-kv").symlink_to(tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    causes = {"file": "exists", "file/in": "Not a dir", "": "link", "a\0": "null", "new": "user"}
    for name, cause in causes.items():
        with pytest.raises(ConfigError, match=f"cannot be used: .*{cause}"):
            async with opened(folder=tmp_path / name):
                pass


async def test_a_full_disk_is_still_read_and_written_again_later(tmp_path, monkeypatch, warnings):
    def refuse(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(backoff, "FIRST_PAUSE", 0.001)
    async with opened(folder=tmp_path) as tiers:
        await tiers.store(A)
        with monkeypatch.context() as patch:
            patch.setattr(disk.Path, "replace", refuse)
            await tiers.store(B)
        await until(lambda: tiers.stats()["disk"].bytes_held == 3 * STORED)
        assert await tiers.run_length(A) == 3 and not list(tmp_path.rglob("*.tmp"))
        while await tiers.run_length(C) < 4:
            await tiers.store(C)
    (warning,) = warnings()
    assert "quota" in warning


async def test_a_small_disk_keeps_some_free_space(tmp_path, monkeypatch, warnings):
    def usage(_):
        used = sum(STORED for _ in tmp_path.rglob("*.kv"))
        return shutil._ntuple_diskusage(100 * STORED, 0, 12 * STORED - used)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    async with opened(folder=tmp_path) as tiers:
        for turn in range(8):
            await tiers.store(keys := keys_of(f"turn {turn}:", 3))
            assert await tiers.run_length(keys) == 3
        await tiers.store(A, 20 * STORED)
    assert usage(tmp_path).free >= 2 * STORED
    (warning,) = warnings()
    assert "disk is full" in warning


@pytest.mark.full
async def test_a_killed_writer_leaves_only_valid_entries(tmp_path, warnings):
    program = """
import asyncio, pathlib, sys
from tests.support.tiers import entries_of, keys_of, opened
async def main():
    entries = entries_of(keys_of("a", 4), 2**21)
    async with opened(folder=pathlib.Path(sys.argv[1])) as tiers:
        while True:
            tiers.put(entries)
            await tiers.flush()
asyncio.run(main())
"""
    writer = subprocess.Popen([sys.executable, "-c", program, tmp_path])
    try:
        await until(file_of(tmp_path, A[-1]).exists)
        async with opened(folder=tmp_path, role="kv_consumer") as tiers:
            assert [await tiers.run_length(A, 2**21) for _ in range(10)] == [4] * 10
    finally:
        writer.kill()
        writer.wait()
    async with opened(folder=tmp_path) as tiers:
        assert await tiers.run_length(A, 2**21) == 4
    assert not warnings()
