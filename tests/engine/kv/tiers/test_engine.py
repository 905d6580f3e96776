"""Real workers store blocks in the tiers and load them again, and no tier changes a token."""

import asyncio
import random
import signal
import subprocess
import sys

import msgspec
import pytest

from llmkit.engine.executors.group import WorkerGroup
from llmkit.engine.kv.tiers import transfer_worker
from llmkit.engine.kv.tiers.copy_client import KVCopyClient
from llmkit.engine.kv.tiers.stack import Tiers
from llmkit.engine.messages import Ready
from tests.support.checkpoints import build_checkpoint
from tests.support.families import build_family
from tests.support.redis import RedisServer
from tests.support.rig import JOBS, MARKERS, Rig, job
from tests.support.servers import serve

LONG = job(JOBS[3][0], max_tokens=60, temperature=1.0, seed=5, logprobs=2)
REUSABLE = 288  # of its 300 tokens


def tiered(model, **options):
    if options.keys() & {"kv_cache_dir", "kv_remote_url"}:
        options.setdefault("kv_tier_timeout", 60)  # a busy machine can exceed the default of 1 s
    return Rig(model, spare_workers=False, **options)


def run_long(rig, salt="shared"):
    """Run the long request, and return its result and its number of cached tokens."""
    (stream,) = streams = rig.submit([LONG], salt)
    return rig.finish(streams), stream.outputs[0].cached_tokens


def test_redis_serves_hits_and_killing_it_changes_no_token(
    tiny_model, undisturbed, tmp_path, caplog
):
    with (
        RedisServer(tmp_path, password="hunter2") as redis,
        tiered(
            tiny_model, kv_remote_url=redis.url, dump_dir=str(tmp_path / "dumps"), keep_memory=False
        ) as rig,
    ):
        wanted, cached = run_long(rig)
        assert cached == 0
        rig.flush()
        rig.signal(0, signal.SIGKILL)
        rig.until(rig.has_new_incident)
        assert run_long(rig) == (wanted, REUSABLE)
        assert (rig.counters.tier_hits, rig.counters.prefix_cache_hits) == (REUSABLE, 0)
        assert run_long(rig, "another salt") == (wanted, 0)
        assert "hunter2" not in str(rig.manifest(*rig.new_incidents()))

        rig.decode_a_little(streams := rig.submit(JOBS))
        redis.kill()
        assert rig.finish(streams) == undisturbed()
        rig.forget()
        assert run_long(rig) == (wanted, 0)
        rig.flush()
        assert not rig.has_new_incident() and rig.engine.stats().cache_usage == 0
    assert sum("tiers" in record.name for record in caplog.records) == 1, caplog.text
    assert "hunter2" not in caplog.text and "other hardware" not in caplog.text


def test_a_rank_that_returns_on_other_hardware_is_named_and_misses(tiny_model, monkeypatch, caplog):
    def report_another_cpu(group, rank, reply, receive=WorkerGroup._on_reply):
        if isinstance(reply, Ready):
            reply = msgspec.structs.replace(reply, build="another CPU")
        receive(group, rank, reply)

    with tiered(tiny_model, kv_offloading_size=0.1) as rig:
        wanted, _ = run_long(rig)
        rig.flush()
        build = rig.engine.replicas[0].launcher.ready[0].build
        monkeypatch.setattr(WorkerGroup, "_on_reply", report_another_cpu)
        rig.signal(0, signal.SIGKILL)
        rig.until(rig.has_new_incident)
        assert run_long(rig) == (wanted, 0)
    (warning,) = (line for line in caplog.messages if "other hardware" in line)
    assert warning.startswith("Rank 0 on") and "It has another CPU" in warning
    assert f"it had {build}" in warning


@pytest.mark.full
def test_a_fault_in_the_copies_ends_a_rebuild_that_waits_for_them(tiny_model, monkeypatch):
    def fail(*_):
        raise RuntimeError("planted")

    with tiered(tiny_model, kv_offloading_size=0.1, keep_memory=False) as rig:
        rig.decode_a_little(streams := rig.submit([LONG]))
        rig.flush()
        monkeypatch.setattr(KVCopyClient, "_write", fail)
        rig.signal(0, signal.SIGKILL)
        rig.finish(streams)
        assert "planted" in str(streams[0].error) and rig.engine.state == "failed"


def test_an_llm_that_is_never_closed_stores_its_blocks_and_exits_quietly(tiny_model, tmp_path):
    program = """
import sys
from llmkit import LLM, SamplingParams
llm = LLM(sys.argv[1], kv_cache_dir=sys.argv[2], spare_workers=False, num_gpu_blocks_override=64,
          max_model_len=512)
llm.generate({"prompt_token_ids": list(range(300))}, SamplingParams(max_tokens=1))
"""
    command = [sys.executable, "-c", program, tiny_model, tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
    assert len(list(tmp_path.rglob("*.kv"))) == REUSABLE // 16


@pytest.mark.full
def test_a_consumer_with_no_memory_copies_nothing_out(tiny_model, tmp_path, monkeypatch):
    monkeypatch.delattr(KVCopyClient, "read")
    role = {"kv_role": "kv_consumer"}
    with tiered(tiny_model, kv_cache_dir=str(tmp_path), kv_transfer_config=role) as rig:
        (stream,) = streams = rig.submit([LONG])
        rig.finish(streams)
        rig.flush()
        assert not stream.error and rig.engine.state == "ready"


@pytest.mark.full
def test_a_folder_outlives_the_server_and_a_flipped_byte_is_a_miss(tiny_model, tmp_path, caplog):
    with tiered(tiny_model, kv_cache_dir=str(tmp_path)) as rig:
        wanted, _ = run_long(rig)
    with tiered(tiny_model, kv_cache_dir=str(tmp_path), enable_prefix_caching=False) as rig:
        assert "has no effect" in caplog.text
        assert run_long(rig) == (wanted, REUSABLE)
        draw = random.Random(0)
        for _ in range(3):
            rig.flush()
            rig.forget()
            for path in draw.sample(sorted(tmp_path.rglob("*.kv")), 8):
                content = bytearray(path.read_bytes())
                content[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
                path.write_bytes(content)
            got, cached = run_long(rig)
            assert got == wanted and cached < REUSABLE
        rig.flush()
        rig.forget(tiers_too=True)
        assert run_long(rig) == (wanted, 0)
        assert not rig.has_new_incident()


@pytest.mark.full
@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "float16"},
        {"block_size": 32},
        {"tensor_parallel_size": 2},
        {"kernels": "reference"},
        {"quantization": "int8"},
        {"hf_overrides": {"rms_norm_eps": 1e-4}},
        "weights",
    ],
    ids=str,
)
def test_another_build_misses(tiny_model, tmp_path, change):
    with tiered(tiny_model, kv_cache_dir=str(tmp_path)) as rig:
        run_long(rig)
    if change == "weights":
        tiny_model, change = build_checkpoint(tmp_path / "other", seed=1), {}
    with tiered(tiny_model, kv_cache_dir=str(tmp_path), **change) as rig:
        wanted, cached = run_long(rig)
        assert cached == 0
        rig.flush()
        rig.forget()
        again, cached = run_long(rig)
        assert cached == REUSABLE
        assert again == wanted or change == {"kernels": "reference"}


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("qwen2", {}),
        ("mistral", {"pipeline_parallel_size": 2}),
        ("qwen3_5", {}),
        ("qwen3_5_moe", {"pipeline_parallel_size": 2}),
    ],
)
def test_a_stream_goes_on_from_host_memory_after_a_kill(tmp_path, family, layout):
    with tiered(build_family(tmp_path, family)[1], kv_offloading_size=0.1, **layout) as rig:
        wanted, _ = run_long(rig, "undisturbed")
        rig.decode_a_little(streams := rig.submit([LONG]))
        rig.flush()
        before = rig.counters.computed_prompt_tokens
        rig.signal(0, signal.SIGKILL)
        assert rig.finish(streams) == wanted
        assert rig.counters.computed_prompt_tokens - before <= 300 - REUSABLE
        assert [incident.kind for incident in rig.new_incidents()] == ["crash"]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["nan", "raise"])
def test_nothing_of_a_failed_step_is_stored(tiny_model, tmp_path, kind):
    fault = f"{kind}:token={MARKERS[0]},layer=1"
    with tiered(tiny_model, kv_cache_dir=str(tmp_path), inject_fault=fault) as rig:
        (stream,) = streams = rig.submit([job([*LONG[0][:40], MARKERS[0], *LONG[0]], max_tokens=1)])
        rig.finish(streams)
        assert stream.error
    assert not list(tmp_path.rglob("*.kv"))


@pytest.mark.full
def test_a_stopped_redis_delays_no_running_stream(tiny_model, undisturbed, tmp_path):
    with (
        RedisServer(tmp_path) as redis,
        tiered(tiny_model, kv_remote_url=redis.url, kv_tier_timeout=300) as rig,
    ):
        rig.decode_a_little(streams := rig.submit(JOBS))
        redis.stop()
        (late,) = rig.submit([LONG])
        assert rig.finish(streams) == undisturbed() and not late.outputs
        redis.resume()
        rig.finish([late])
        assert not late.error


@pytest.mark.full
def test_a_hang_is_reported_with_its_stacks_when_a_tier_is_on(tiny_model):
    with tiered(
        tiny_model, kv_offloading_size=0.1, step_timeout=2, inject_fault="hang:step=3"
    ) as rig:
        run_long(rig)
        (incident,) = rig.new_incidents()
        assert incident.kind == "hang"
        assert "faults.py" in rig.manifest(incident)["ranks"][0]["report"]["stack"]


@pytest.mark.full
def test_a_fetch_from_a_slow_tier_is_cut_short(tiny_model, monkeypatch, caplog):
    async def get_slowly(tiers, keys, size, get=Tiers.get):
        await asyncio.sleep(0.3 * tiers.timeout)
        return await get(tiers, keys, size)

    monkeypatch.setattr(Tiers, "get", get_slowly)
    monkeypatch.setattr(transfer_worker, "_BATCH_BYTES", 1)
    with tiered(tiny_model, kv_offloading_size=0.1) as rig:
        wanted, _ = run_long(rig)
        rig.flush()
        rig.forget()
        got, cached = run_long(rig)
    assert got == wanted and 0 < cached <= 7 * 16
    assert caplog.text.count("tier is slow") == 1


@pytest.mark.full
def test_a_worker_that_is_stopped_during_a_copy_is_a_hang(tiny_model):
    with tiered(tiny_model, kv_offloading_size=0.1, step_timeout=2) as rig:
        wanted, _ = run_long(rig)
        rig.flush()
        rig.forget()
        rig.signal(0, signal.SIGSTOP)
        assert run_long(rig) == (wanted, REUSABLE)
        assert [incident.kind for incident in rig.new_incidents()] == ["hang"]


@pytest.mark.full
def test_one_server_prefills_and_another_decodes(tiny_model, tmp_path, monkeypatch):
    def flags(role):
        transfer = f'{{"kv_connector": "LMCacheConnectorV1", "kv_role": "{role}"}}'
        return "--kv-transfer-config", transfer, "--no-spare-workers", "--kv-tier-timeout", 60

    def complete(server, prompt, tokens):
        options = {"model": str(tiny_model), "max_tokens": tokens, "temperature": 0}
        return server.client.completions.create(prompt=prompt, **options).choices[0].text

    with RedisServer(tmp_path) as redis:
        monkeypatch.setenv("LMCACHE_REMOTE_URL", redis.url)
        with (
            serve(tiny_model, *flags("kv_producer")) as producer,
            serve(tiny_model, *flags("kv_consumer")) as consumer,
        ):
            assert "llmkit's own" in producer.log
            complete(producer, LONG[0], 1)
            stored = redis.client.dbsize()
            text = complete(consumer, LONG[0], 40)
            assert consumer.metrics()["vllm:external_prefix_cache_hits_total"] == REUSABLE
            assert consumer.metrics()["llmkit:kv_tier_hits_total remote"] == REUSABLE // 16
            assert redis.client.dbsize() == stored
            assert text == complete(producer, LONG[0], 40)
