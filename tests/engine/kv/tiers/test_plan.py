"""Flags, connectors and LMCache's settings, resolved into one plan."""

import sys
from pathlib import Path

import pytest

from llmkit.config.options import build_section
from llmkit.config.redis_url import address_of
from llmkit.config.tiers import GIB, TierConfig, TierPlan, plan_tiers
from llmkit.errors import ConfigError
from llmkit.util import machine

LMCACHE = {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}
URL = "redis://:hunter2@127.0.0.1:6379"


@pytest.fixture(autouse=True)
def _plain_machine(monkeypatch):
    monkeypatch.setattr(machine, "host_memory", lambda: (64 * GIB, 128 * GIB))


def plan(transfer=None, **options):
    return plan_tiers(build_section(TierConfig, options | {"kv_transfer_config": transfer}))


def lmcache(**settings):
    extra = {f"lmcache.{name}": value for name, value in settings.items()}
    return LMCACHE | {"kv_connector_extra_config": extra}


def connector(name, **extra):
    return {"kv_connector": name, "kv_connector_extra_config": extra}


def secondary(*tiers):
    return connector("OffloadingConnector", secondary_tiers=list(tiers))


def ignored(warnings):
    return [line.split()[0] for line in warnings() if "has no effect" in line]


def test_own_flags(warnings, monkeypatch):
    monkeypatch.setenv("LMCACHE_REMOTE_URL", "lm://read-only-with-a-connector")
    assert plan() is plan({}, kv_offloading_size=0) is None
    assert plan(kv_offloading_size="0.5") == TierPlan(memory_bytes=GIB // 2)
    assert plan(kv_cache_dir="~/kv") == TierPlan(folder=Path.home() / "kv", folder_bytes=20 * GIB)
    assert plan(kv_cache_dir="kv", kv_cache_dir_size=2).folder_bytes == 2 * GIB
    remote = plan({"kv_role": "kv_consumer"}, kv_remote_url=URL, kv_remote_ttl=0, kv_tier_timeout=3)
    assert remote == TierPlan(remote_url=URL, remote_ttl=0, timeout=3, role="kv_consumer")
    assert "hunter2" not in repr(remote) + repr(TierConfig(kv_remote_url=URL))
    assert not warnings()


@pytest.mark.parametrize("name", ["LMCacheConnector", "LMCacheConnectorV1", "LMCacheMPConnector"])
def test_lmcache_defaults_to_memory_with_one_notice(name, warnings):
    assert plan({"kv_connector": name}) == TierPlan(memory_bytes=5 * GIB)
    (notice,) = warnings()
    assert "format is llmkit's own" in notice


def test_the_lmcache_backend_uses_the_size(warnings):
    assert plan(kv_offloading_size=2, kv_offloading_backend="lmcache").memory_bytes == 2 * GIB
    assert len(warnings()) == 1


def test_lmcache_variables(monkeypatch, warnings):
    variables = {"LOCAL_CPU": "False", "LOCAL_DISK": "file:///kv/", "MAX_LOCAL_DISK_SIZE": "1.5"}
    variables |= {"REMOTE_URL": URL, "REMOTE_SERDE": "naive", "CHUNK_SIZE": "256"}
    for name, value in variables.items():
        monkeypatch.setenv(f"LMCACHE_{name}", value)
    assert plan(LMCACHE) == TierPlan(folder=Path("/kv"), folder_bytes=GIB * 1.5, remote_url=URL)
    assert ignored(warnings) == ["LMCACHE_CHUNK_SIZE"]


def test_flags_beat_extra_config_which_beats_the_file(monkeypatch, tmp_path, warnings):
    file = tmp_path / "{lmcache}.yaml"
    file.write_text(
        "max_local_cpu_size: 1\nlocal_disk: /kv\nmax_local_disk_size: 2\nremote_url: null\n"
        "enable_blending: false\ncache_policy: LRU\nextra_config: {password: hunter2}\n"
    )
    monkeypatch.setenv("LMCACHE_CONFIG_FILE", str(file))
    monkeypatch.setenv("LMCACHE_REMOTE_URL", URL)
    found = plan(lmcache(max_local_cpu_size=3), kv_cache_dir="/mine")
    assert found == TierPlan(memory_bytes=3 * GIB, folder=Path("/mine"), folder_bytes=2 * GIB)
    assert ignored(warnings) == ["LMCACHE_REMOTE_URL", "extra_config", "local_disk"]
    assert "hunter2" not in "".join(warnings())
    file.write_text("- a list")
    with pytest.raises(ConfigError, match="must hold a mapping"):
        plan(LMCACHE)


def test_the_offloading_connector(warnings):
    extra = {"cpu_bytes_to_use": 10**9 + 1, "block_size": 64}
    transfer = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    assert plan(transfer | {"kv_port": 1}) == TierPlan(memory_bytes=10**9 + 1)
    assert ignored(warnings) == ["kv_port", "block_size"]


def test_a_secondary_file_system_tier_is_the_folder_tier(warnings):
    transfer = secondary({"type": "fs", "root_dir": "/kv", "n_read_threads": 32})
    assert plan(transfer) == TierPlan(folder=Path("/kv"))
    assert ignored(warnings) == ["n_read_threads"]
    assert plan(transfer, kv_cache_dir_size=2).folder_bytes == 2 * GIB


def test_the_simple_offload_connector(warnings):
    def memory(**extra):
        return plan(connector("SimpleCPUOffloadConnector", **extra)).memory_bytes

    assert (memory(), memory(cpu_bytes_to_use=GIB)) == (8 * GIB, GIB)
    assert not warnings()
    assert memory(cpu_bytes_to_use=1, cpu_bytes_to_use_per_rank=GIB, lazy_offload=True) == GIB
    assert "for all ranks together" in warnings()[0]
    assert ignored(warnings) == ["cpu_bytes_to_use", "lazy_offload"]


def test_a_memory_tier_larger_than_free_memory_is_reduced(warnings):
    assert plan(kv_offloading_size=100).memory_bytes == 32 * GIB
    (notice,) = warnings()
    assert "from 100 to 32.0 GiB" in notice


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"kv_cache_dir_size": 1}, "--kv-cache-dir-size"),
        ({"kv_remote_ttl": 1}, "--kv-remote-ttl"),
        ({"kv_tier_timeout": 2}, "--kv-tier-timeout"),
        ({"kv_offloading_backend": "lmcache"}, "--kv-offloading-backend"),
        ({"transfer": {"kv_role": "kv_both"}}, "--kv-transfer-config"),
        ({"transfer": lmcache(local_disk="/kv")}, "lmcache.local_disk"),
        ({"transfer": lmcache(max_local_disk_size=1)}, "lmcache.max_local_disk_size"),
        ({"transfer": lmcache(**{"mp.port": 5555})}, "lmcache.mp.port"),
        ({"transfer": LMCACHE | {"kv_load_failure_policy": "fail"}}, "kv_load_failure_policy"),
    ],
)
def test_a_setting_without_effect_gets_a_notice(options, name, warnings):
    found = plan(**options)
    assert ignored(warnings) == [name] and not (found and found.is_shared)


@pytest.mark.parametrize(
    ("transfer", "cause"),
    [
        ({"kv_connector": "NixlConnector"}, "no NixlConnector"),
        (secondary({"type": "obj", "secret_key": URL}), "one tier of type fs"),
        (secondary(*[{"type": "fs", "root_dir": "/kv"}] * 2), "one tier of type fs"),
        (secondary({"type": "fs", "root_dir": "/kv", "access_mode": "read"}), "read and written"),
        (secondary({"type": "fs"}), "needs a root_dir"),
        (connector("SimpleCPUOffloadConnector", kv_offload_backend="disk"), "other than cpu"),
        ({"kv_connector": URL}, "no such connector"),
        ({"kv_connector": 3}, "kv_connector .* must be a name"),
        ({"kv_conector": URL}, "no key 'kv_conector'"),
        ({"kv_role": URL}, "must be kv_both or"),
        ({"kv_connector_extra_config": [URL]}, "must be an object"),
        ({"kv_role": "kv_producer"}, "kv_producer needs a tier that it shares"),
        (LMCACHE | {"kv_role": "kv_consumer"}, "kv_consumer needs a tier that it shares"),
        (lmcache(remote_url="lm://:hunter2@cache:1"), "remote_url .* cannot use lm://"),
        (lmcache(enable_blending="yes", remote_serde="cachegen"), "enable_blending.*cachegen"),
        (lmcache(enable_pd=True), "enable_pd"),
        (lmcache(max_local_cpu_size="nan"), "number of GiB"),
        (lmcache(max_local_disk_size=-1), "number of GiB"),
        (lmcache(local_cpu="perhaps"), "true or false"),
        (lmcache(local_disk="s3://:hunter2@bucket"), "one folder"),
    ],
)
def test_refusals_name_the_cause_and_no_password(transfer, cause, warnings):
    with pytest.raises(ConfigError, match=cause) as raised:
        plan(transfer)
    assert "hunter2" not in str(raised.value) and not warnings()


@pytest.mark.parametrize(
    "url",
    [
        ":hunter2@cache:6379",
        "redis://",
        "redis://:hunter2@cache:99999",
        "redis://:hunter2@one:1,two:2",
        "redis://me:hunter2/x@cache",
        "redis://me:1/hunter2@cache",
        "redis://me:1?hunter2@cache",
        "redis://me:1#hunter2@cache",
        "redis://:[hunter2@cache",
        "redis://:hunter2@cache?decode_responses=1",
        "redis://cache?db=hunter2",
        "rediss://cache?ssl_cert_reqs=hunter2",
        "unix://hunter2/socket",
        "unix://:/hunter2@/socket",
        "unix://:123/hunter2@/socket",
        "unix://:a@/hunter2@/socket",
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(url):
    with pytest.raises(ConfigError, match="--kv-remote-url") as raised:
        plan(kv_remote_url=url)
    assert "hunter2" not in str(raised.value)


def test_only_an_address_is_shown():
    assert address_of("redis://me:a@b@cache:1/0?password=c") == "cache:1"
    assert address_of("unix://:a@/run/socket?password=c") == "/run/socket"


def test_the_log_names_each_tier():
    shown = plan(kv_offloading_size=0.5, kv_cache_dir="/kv", kv_remote_url=URL).describe()
    assert shown == "0.5 GiB of memory, 20 GiB in /kv, Redis at 127.0.0.1:6379, as kv_both"


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ConfigError, match=r"llmkit\[redis\]"):
        plan(kv_remote_url=URL)
