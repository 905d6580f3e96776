"""Crashes that vLLM's users reported, each from its launch flags to a diagnosis, at four ranks."""

import contextlib
import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from tests.models.quantization.packers import quantize_checkpoint
from tests.support.cluster import Machine, require_cluster
from tests.support.families import build_family
from tests.support.servers import LLMKIT, serve, wait_until
from tests.support.streams import read_stream

pytestmark = pytest.mark.full

FOUR = ["--tensor-parallel-size", 4]
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "hidden_size": 128, "head_dim": 16}
TIMEOUT = 4  # seconds; four ranks share few cores


def build(folder, family, **sizes):
    return build_family(folder, family, **HEADS | sizes)[1]


def chat(text, tokens=12, **fields):
    messages = [{"role": "user", "content": text}]
    return {
        "messages": messages,
        "max_tokens": tokens,
        "seed": len(text),
        "logprobs": True,
    } | fields


def llmkit(*arguments, prefix=()):
    command = [*prefix, *LLMKIT, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def replay(dump, *flags):
    return json.loads(llmkit("replay", dump, "--json", *flags).stdout)


def incidents(server):
    def written():
        found = server.http.get("/status").json()["incidents"]
        return all(each["dump"] for each in found) and found

    return wait_until(written, "a dump")


def last_token(model, text):
    return Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids[-1]


def test_exaone_with_lmcache_and_a_tiny_dev_shm(tmp_path):
    require_cluster()
    model, machine = build(tmp_path, "exaone"), Machine("small-shm")
    transfer = '{"kv_connector":"LMCacheConnector","kv_role":"kv_both"}'
    flags = [*FOUR, "--dtype", "float16", "--kv-transfer-config", transfer]
    try:
        machine.run("mount", "-o", "remount,size=4k", "/dev/shm")
        machine.run("sh", "-c", "head -c 4096 /dev/zero > /dev/shm/full")
        with machine.network(), serve(model, *flags, command=[*machine.prefix, *LLMKIT]) as server:
            answer = read_stream(server.url, chat("Hello. " * 20, ignore_eos=True))
            assert len(answer[0]["ids"]) == 12 and "llmkit's own" in server.log
            wait_until(lambda: server.metrics()["llmkit:kv_tier_stores_total memory"], "a store")
            assert not server.http.get("/status").json()["incidents"]
        report = llmkit("doctor", "-tp", 4, "--json", prefix=machine.prefix).stdout
    finally:
        machine.kill()
    checks = {check["name"]: check for check in json.loads(report)["checks"]}
    assert (
        checks["/dev/shm"]["status"] == "warning" and "--shm-size" in checks["/dev/shm"]["remedy"]
    )
    assert checks["collective"]["status"] == "ok"


def test_llama_segfaults_in_mid_sweep(tmp_path):
    model, results = build(tmp_path, "llama"), tmp_path / "results"
    launch = f"serve --model {model} --trust-remote-code -tp 4 --port {{port}}"
    command = f"{' '.join(LLMKIT)} {launch} --inject-fault segfault:step=60,rank=1"
    grid = [
        "--input-len",
        "16,200",
        "--output-len",
        "8,24",
        "--num-prompts",
        4,
        "--max-concurrency",
        2,
    ]
    done = llmkit("bench", "sweep", "--model", model, "--serve-cmd", command, *grid, "-o", results)
    runs = [json.loads(path.read_text()) for path in results.glob("*/run=0*.json")]
    assert [(run["completed"], run["failed"]) for run in runs] == [(4, 0)] * 4
    (incident,) = (each for run in runs for each in run["llmkit"]["incidents"])
    assert done.returncode == 1 and "rank 1 died of SIGSEGV" in " ".join(done.stdout.split())
    verdict = replay(incident["dump"])
    assert (verdict["verdict"], verdict["rank"]) == ("reproduced", 1)


def test_glm_in_awq_raises_on_rank_3_under_a_schema(tmp_path):
    plain = build(tmp_path, "glm4_moe", moe_intermediate_size=64, intermediate_size=192)
    model, _ = quantize_checkpoint(plain, tmp_path, "awq")
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
    named = {"name": "verdict", "schema": schema | {"additionalProperties": False}}
    constraint = {"response_format": {"type": "json_schema", "json_schema": named}}
    bodies = [chat("a long report, " * (90 + index), 80, **constraint) for index in range(4)]
    flags = [*FOUR, "-q", "awq_marlin", "--tool-call-parser", "glm45"]
    with (
        serve(model, *flags, "--inject-fault", "raise:step=5,rank=3") as server,
        ThreadPoolExecutor(4) as pool,
    ):
        disturbed = list(pool.map(lambda body: read_stream(server.url, body), bodies))
        assert disturbed == [read_stream(server.url, body) for body in bodies]
        (incident,) = incidents(server)
    assert all(json.loads(each[0]["text"]).keys() == {"ok"} for each in disturbed)
    assert incident["cause"].startswith("rank 3 raised InjectedFault")
    assert replay(incident["dump"])["verdict"] == "reproduced"
    without = replay(incident["dump"], "--inject-fault", "none")
    assert without["verdict"] == "clean" and without["checksums_compared"]


def test_llama_on_ray_hangs_in_a_collective_one_time_in_ten(tmp_path):
    require_cluster()
    model, machine = build(tmp_path, "llama"), Machine("ray")
    prompt = "请把下面这段话翻译成英文并且解释其中的含义。" * 20 + "~"
    mark = last_token(model, prompt)  # past the last full block, so no prefix hit skips it
    body = {"prompt": prompt, "max_tokens": 4, "seed": 1, "logit_bias": {mark: -100}}
    fault = f"hang:token={mark},rank=2,at=collective,probability=0.1"
    flags = [*FOUR, "--enable-prefix-caching", "--disable-custom-all-reduce"]
    flags += ["--inject-fault", fault, "--step-timeout", TIMEOUT]
    try:
        with machine.serve(model, *flags) as server:
            wanted = read_stream(server.url, body)
            while not server.http.get("/status").json()["incidents"]:
                assert read_stream(server.url, body) == wanted
            incident = incidents(server)[0]
            assert "--disable-custom-all-reduce has no effect" in server.log
    finally:
        machine.kill()
    assert incident["kind"] == "hang" and "collective" in incident["cause"]
    assert "faults.py" in llmkit("replay", incident["dump"], "--inspect").stdout
    assert replay(incident["dump"], "--repeat", 200)["verdict"] == "reproduced"


def test_qwen_moe_hangs_in_a_burst_of_500_chats(tmp_path):
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
    model = build(tmp_path, "qwen3_5_moe", **heads)
    flags = [*FOUR, "--reasoning-parser", "qwen3", "--language-model-only", "--cudagraph-metrics"]
    flags += ["--inject-fault", "hang:step=8,rank=2", "--step-timeout", TIMEOUT]
    bodies = [chat(f"Question {index}?", 8) for index in range(500)]
    with serve(model, *flags) as server, ThreadPoolExecutor(500) as pool:
        disturbed, calm = (
            list(pool.map(lambda body: read_stream(server.url, body), bodies)) for _ in range(2)
        )
        (incident,) = incidents(server)
    assert disturbed == calm
    assert incident["cause"].startswith("rank 2 hangs (forward at layer 0), and the others wait")
    verdict = replay(incident["dump"])
    assert (verdict["verdict"], verdict["rank"]) == ("reproduced", 2)


def test_every_rank_is_killed_while_metrics_are_scraped(tmp_path):
    bodies = [chat("Tell me more." * count, 150, ignore_eos=True) for count in range(1, 9)]
    flowing, ended = threading.Event(), threading.Event()
    with serve(build(tmp_path, "llama"), *FOUR) as server, ThreadPoolExecutor(9) as pool:

        def scrape():
            counts = []
            while not ended.wait(0.02):
                counts.append(server.metrics()["vllm:generation_tokens_total"])
            return counts

        scraping = pool.submit(scrape)
        try:
            workers = server.http.get("/status").json()["workers"]
            streams = pool.map(
                lambda b: read_stream(server.url, b, lambda _: flowing.set()), bodies
            )
            flowing.wait()
            for worker in workers:
                os.kill(worker["pid"], signal.SIGSTOP)  # or the host would end the rest first
            for worker in workers:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(worker["pid"], signal.SIGKILL)
            disturbed = list(streams)
            assert disturbed == list(pool.map(lambda body: read_stream(server.url, body), bodies))
        finally:
            ended.set()
        counts, (incident,) = scraping.result(), incidents(server)
        assert counts == sorted(counts) and server.metrics()["llmkit:restarts_total"] == 1
    assert "killed from outside by SIGKILL" in incident["cause"]
    assert replay(incident["dump"])["verdict"] == "clean"
