"""Metrics, and the other routes for operators."""

import re

import psutil
import pytest
from prometheus_client import Histogram

import llmkit
from llmkit.server.metrics import _bucket_label
from tests.server.test_lifecycle import open_endless_stream
from tests.support.crowd import burst, outcome
from tests.support.servers import wait_until

PROMPT = list(range(10, 50))  # two blocks and a half


def test_metrics_count_what_was_served(server, complete):
    server.wait_until_idle()
    before = server.metrics()
    for _ in range(2):
        complete(PROMPT, max_tokens=5, cache_salt="metrics")
    after = server.metrics()
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    expected = {
        "prompt_tokens_total": 80,
        "prompt_tokens_cached_total": 32,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "gpu_prefix_cache_hits_total": 32,
        "generation_tokens_total": 10,
        "request_success_total length": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "time_per_output_token_seconds_bucket +Inf": 8,
        "request_prompt_tokens_sum": 80,
        "request_generation_tokens_bucket 2.0": 0,
        "request_generation_tokens_bucket 5.0": 2,
        "request_max_num_generation_tokens_sum": 10,
        "request_params_max_tokens_sum": 10,
        "request_params_n_bucket 1.0": 2,
        "iteration_tokens_total_sum": 40 + 8 + 10,
        "request_prefill_kv_computed_tokens_sum": 40 + 8,
        "request_num_preemptions_bucket 1.0": 2,
        "prompt_tokens_by_source_total local_compute": 40 + 8,
        "prompt_tokens_by_source_total local_cache_hit": 32,
    }
    assert {name: grown[f"vllm:{name}"] for name in expected} == expected

    def seconds(name):
        return grown[f"vllm:{name}_seconds_sum"]

    queue, prefill, decode = (seconds(f"request_{x}_time") for x in ("queue", "prefill", "decode"))
    assert min(prefill, decode) > 0
    assert seconds("e2e_request_latency") == pytest.approx(queue + prefill + decode, abs=1e-6)
    assert seconds("time_to_first_token") == pytest.approx(queue + prefill, abs=1e-6)
    assert seconds("inter_token_latency") == pytest.approx(decode, abs=1e-6)
    assert seconds("request_time_per_output_token") == pytest.approx(decode / 4, abs=1e-6)


def test_metrics_have_vllms_labels_and_buckets(server):
    text = server.http.get("/metrics").text
    samples = re.findall(r"^(?:vllm|llmkit):.*", text, re.MULTILINE)
    assert all('engine="0"' in line and 'model_name="tiny"' in line for line in samples)
    assert re.search(r'^vllm:cache_config_info\{block_size="16",.*num_gpu_blocks="\d+"', text, re.M)

    def bounds(name):
        return re.findall(rf'^vllm:{name}_bucket.*le="(.*?)"', text, re.MULTILINE)

    assert " ".join(bounds("request_prompt_tokens")) == (
        "1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0 500.0 1000.0 +Inf"
    )
    assert bounds("time_to_first_token_seconds")[::7] == ["0.001", "0.1", "7.5", "2560.0"]
    assert bounds("iteration_tokens_total")[::6] == ["1.0", "256.0", "16384.0"]


def test_buckets_are_labelled_as_prometheus_client_labels_them():
    bounds = [0.001, 2.5, *(digit * 10.0**power for power in range(10) for digit in (1, 2, 5))]
    [family] = Histogram("h", "", buckets=sorted(bounds), registry=None).collect()
    labels = [sample.labels["le"] for sample in family.samples if "le" in sample.labels]
    assert [*map(_bucket_label, sorted(bounds)), "+Inf"] == labels


def test_a_reset_empties_the_prefix_cache(server, complete):
    def cached():
        return complete(PROMPT, max_tokens=1).usage.prompt_tokens_details.cached_tokens

    cached()
    assert cached() == 32
    server.wait_until_idle()
    for cache in ("prefix", "mm", "encoder"):
        assert server.http.post(f"/reset_{cache}_cache").json() == {"success": True}
    assert cached() == 0
    assert server.http.post("/reset_prefix_cache?reset_external=perhaps").status_code == 400


def test_load_and_resets_while_a_request_runs(server):
    with open_endless_stream(server):
        assert server.http.get("/load").json() == {"server_load": 1}
        assert server.metrics()["vllm:num_requests_waiting"] > 0
        assert server.http.post("/reset_prefix_cache").json() == {"success": False}
        assert server.http.post("/reset_prefix_cache?reset_running_requests=true").json()["success"]
    server.wait_until_idle()
    assert server.http.get("/load").json() == {"server_load": 0}


def test_the_server_says_what_it_is(server, tiny_model):
    info = server.http.get("/server_info").json()
    assert server.http.get("/version").json() == {"version": llmkit.__version__}
    assert (info["engine"], info["model"], info["max_model_len"]) == (
        "llmkit",
        str(tiny_model),
        1000,
    )
    assert (len(info["devices"]), info["kernels"], info["deterministic"]) == (1, "cpu", True)
    assert {"--served-model-name=alias", "--no-spare-workers"} < set(info["flags"])
    assert [server.http.request(verb, "/ping").status_code for verb in ("GET", "POST")] == [200] * 2


def test_the_tokenizers_routes(server):
    tokens = server.http.post("/tokenize", json={"prompt": "the rain"}).json()["tokens"]
    text = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert text.endswith("the rain")
    assert server.http.post("/tokenize", json={"prompt": "a", "model": "b"}).status_code == 404
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"


def test_an_idle_host_is_never_woken(server):
    host = psutil.Process(server.process.pid)
    server.metrics()

    def sleeps():
        before = host.num_ctx_switches()
        return host.cpu_percent(0.5) == 0 and host.num_ctx_switches() == before

    assert wait_until(sleeps, "the host to sleep")


@pytest.mark.parametrize("connect_first", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_burst_of_2000_connections_is_served(server, connect_first):
    def probe():
        assert server.http.get("/health").status_code == 200

    bodies = [
        {"prompt": [5], "max_tokens": 1, "ignore_eos": True, "stream": i % 2 == 0}
        for i in range(2000)
    ]
    replies = burst(server.http.base_url.port, bodies, probe if connect_first else None)
    assert list(map(outcome, replies)) == ["served"] * 2000
    server.wait_until_idle()
