"""The Redis tier against a real server, both healthy and failing."""

import asyncio
import re
import subprocess

import pytest

from llmkit.config.tiers import TierConfig, plan_tiers
from llmkit.engine.kv.tiers import backoff
from tests.support.redis import RedisServer
from tests.support.rig import until
from tests.support.tiers import NAMESPACE, A, B, C, entries_of, fill, keys_of, opened


def name_of(key):
    return "llmkit:kv:" + key.hex()


def is_up(tiers):
    return tiers.stats()["remote"].up


async def test_blocks_are_shared_and_a_kill_costs_one_warning(server, warnings):
    await fill(A, remote_url=server.url, role="kv_producer")
    async with opened(remote_url=server.url) as tiers:
        assert await tiers.run_length(A + B) == 4
        tiers.put(entries_of(B, 2**20))
        reads = asyncio.gather(*(tiers.run_length(A) for _ in range(8)))
        await asyncio.sleep(0)
        server.kill()
        await reads
        await tiers.store(C)
        assert await tiers.run_length(A) == 0 and not is_up(tiers)
        server.start()
        await until(lambda: is_up(tiers))
        await tiers.store(C)
        assert await tiers.run_length(C) == 4
    (warning,) = warnings()
    assert f"127.0.0.1:{server.port} is skipped" in warning


@pytest.mark.full
async def test_no_payload_is_fetched_past_a_miss(server):
    async with opened(remote_url=server.url) as tiers:
        await tiers.store([A[0], A[1], A[3]])
        assert await tiers.run_length(B + A) == 0
        assert "cmdstat_mget" not in server.client.info("commandstats")
        assert await tiers.run_length(A) == 2
        assert server.client.info("commandstats")["cmdstat_mget"]["calls"] == 2
        assert await tiers.present(A) == [True, True, False, True]


@pytest.mark.full
async def test_a_run_may_alternate_between_the_folder_and_redis(server, tmp_path):
    async with opened(remote_url=server.url) as remote, opened(folder=tmp_path) as disk:
        await remote.store(A[::2], 2**24)
        await disk.store(A[1::2], 2**24)
    async with opened(remote_url=server.url, folder=tmp_path) as tiers:
        assert await tiers.run_length(A, 2**24) == 4


@pytest.mark.full
async def test_entries_expire_unless_they_are_used(server):
    await fill(A + B, remote_url=server.url, remote_ttl=0)
    assert server.client.ttl(name_of(A[0])) == -1
    async with opened(remote_url=server.url, remote_ttl=5000) as tiers:
        await tiers.run_length(A)
        tiers.touch(B)
        await tiers.store(C)
    assert all(4000 < server.client.ttl(name_of(key)) <= 5000 for key in A + B + C)


@pytest.mark.full
async def test_clear_spares_other_keys(server):
    others = keys_of("a", 2, b"model-0*")
    server.client.set("theirs", 1)
    async with opened(remote_url=server.url) as tiers:
        await tiers.store(keys_of("many", 2500) + others, 8)
        await tiers.clear(NAMESPACE)
        assert server.client.dbsize() == 3
        await tiers.store(A)
        await tiers.clear(b"model-0*")
        assert server.client.dbsize() == 5


@pytest.mark.full
async def test_damaged_values_are_misses(server, warnings):
    async with opened(remote_url=server.url) as tiers:
        await tiers.store(A + B[:1])
        server.client.setrange(name_of(A[2]), 100, "flip")
        server.client.rpush(name_of(B[1]), "a list")
        assert [await tiers.run_length(keys) for keys in (A, B)] == [2, 1]
        await tiers.flush()
        assert not server.client.exists(name_of(A[2]))
    (warning,) = warnings()
    assert "checksum" in warning


@pytest.mark.full
async def test_a_stopped_server_is_skipped_and_its_removals_are_retried(server, warnings, clock):
    async with opened(remote_url=server.url) as tiers:
        await tiers.store(A + B)
        server.stop()
        tiers.put(entries_of(C, 2**23))
        reads = asyncio.gather(*(tiers.run_length(A) for _ in range(9)))
        await clock.skip_until(lambda: not is_up(tiers))
        assert await reads == [0] * 9
        tiers.delete(B[:1])
        await tiers.flush()
        server.resume()
        await until(lambda: is_up(tiers))
        assert [await tiers.run_length(keys) for keys in (A, B)] == [4, 0]
        await until(lambda: not server.client.exists(name_of(B[0])))
    assert len(warnings()) == 1


@pytest.mark.full
async def test_a_restart_while_idle_goes_unnoticed(server, warnings):
    async with opened(remote_url=server.url) as tiers:
        await tiers.store(A)
        await tiers.run_length(A)
        server.client.save()
        server.restart()
        assert await tiers.run_length(A) == 4
    assert not warnings()


@pytest.mark.full
async def test_a_server_out_of_memory_is_still_read(server, warnings, monkeypatch):
    monkeypatch.setattr(backoff, "LONGEST_PAUSE", 0.01)
    async with opened(remote_url=server.url) as tiers:
        await tiers.store(A)
        server.client.config_set("maxmemory", "3mb")
        for turn in range(10):
            await tiers.store(keys_of(f"turn {turn}:", 4), 2**18)
            await asyncio.sleep(0.02)
        stats = tiers.stats()["remote"]
        assert stats.up and stats.dropped and stats.stores == server.client.dbsize()
        assert await tiers.run_length(A) == 4
        server.client.config_set("maxmemory", 0)
        await tiers.store(B)
        assert await tiers.run_length(B) == 4
    (warning,) = warnings()
    assert "maxmemory" in warning


@pytest.mark.full
async def test_a_consumer_needs_only_to_read(server, warnings):
    await fill(A, remote_url=server.url)
    server.client.execute_command("ACL", "SETUSER", "reader", "on", ">word", "~*", "+@read")
    url = server.url.replace("//", "//reader:word@")
    async with opened(remote_url=url, role="kv_consumer") as tiers:
        await tiers.store(B)
        assert await tiers.run_length(A + B) == 4 and not warnings()
        tiers.delete(A[1:2])
        await tiers.flush()
        assert await tiers.run_length(A) == 1 and server.client.dbsize() == 4


@pytest.mark.full
@pytest.mark.parametrize("options", [(), ("--rename-command", "AUTH", "")])
@pytest.mark.parametrize("login", ["", ":hunter2@", "someone:hunter2@"])
async def test_a_failed_login_is_one_warning_with_no_password(tmp_path, login, options, warnings):
    with RedisServer(tmp_path, *options, password="right") as server:
        async with opened(remote_url=f"redis://{login}127.0.0.1:{server.port}") as tiers:
            await until(lambda: not is_up(tiers))
            await tiers.store(A)
            assert await tiers.run_length(A) == 0
    (warning,) = warnings()
    assert "hunter2" not in warning and re.search("auth|password", warning, re.IGNORECASE)


@pytest.mark.full
async def test_every_kind_of_url_connects(tmp_path_factory, warnings):
    folder = tmp_path_factory.mktemp("urls")
    certificate, key = folder / "cert.pem", folder / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*make.split(), *more], check=True, capture_output=True)
    tls_port = RedisServer(folder).port
    options = ["--tls-port", tls_port, "--tls-cert-file", certificate, "--tls-key-file", key]
    options += ["--tls-auth-clients", "no", "--unixsocket", folder / "s", "--requirepass", "a/b"]
    with RedisServer(folder, *options) as server:
        for url in (
            f"valkey://:a%2Fb@127.0.0.1:{server.port}/1",
            f"rediss://:a%2Fb@127.0.0.1:{tls_port}/2?ssl_ca_certs={certificate}",
            f"unix://:a%2Fb@{folder}/s?db=3",
        ):
            async with opened(remote_url=plan_tiers(TierConfig(kv_remote_url=url)).remote_url) as t:
                assert await t.run_length(A) == 0
                await t.store(A)
                assert await t.run_length(A) == 4
    assert not warnings()
