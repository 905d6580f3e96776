"""LoRA adapters over HTTP."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmkit.bench.options.serve import BenchConfig
from llmkit.bench.serve.run import run_benchmark
from tests.support.adapters import build_adapter
from tests.support.encoders import build_embedder
from tests.support.servers import launch, serve, wait_until

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
FLAGS = ("--served-model-name", "tiny", "alias", "--no-spare-workers", "--enable-lora")
UPDATES = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": " True"}
GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPT = {"prompt": list(range(5, 60)), "max_tokens": 8, "logprobs": 0, **GREEDY}
MESSAGES = {"messages": [{"role": "user", "content": "hello"}]}
ODD_NAME = 'team/"b" \\ é'


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return [str(build_adapter(root / str(seed), tiny_model, seed=seed)) for seed in range(2)]


@pytest.fixture(scope="module")
def adapted(tiny_model, folders):
    second = json.dumps({"name": ODD_NAME, "path": folders[1], "base_model_name": "alias"})
    flags = [
        *("--lora-modules", f"a={folders[0]}", second, "--api-key", "unused"),
        *("--kv-cache-memory-bytes", "16M", "--enable-prompt-tokens-details"),
    ]
    with serve(tiny_model, *FLAGS, *flags, env=os.environ | UPDATES) as running:
        running.http.headers["x-api-key"] = "unused"
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def load(adapted):
    yield lambda path, name="x", **fields: adapted.http.post(
        LOAD, json={"lora_name": name, "lora_path": str(path), **fields}
    )
    adapted.http.post(UNLOAD, json={"lora_name": "x"})


def ask(server, route, **body):
    reply = server.http.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def logprobs(server, model, **fields):
    reply = ask(server, "/v1/completions", model=model, **PROMPT | fields)
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def error_of(reply):
    return reply.status_code, reply.json()["error"]["message"]


def bench(server, tmp_path, **options):
    defaults = {"num_prompts": 4, "input_len": 8, "max_client_lag": 1e6}
    values = defaults | {"base_url": server.url, "api_key": "unused"} | options
    return run_benchmark(BenchConfig.from_options(values), path=tmp_path / "result.json").flat


@pytest.mark.parametrize(
    ("route", "body", "output"),
    [
        ("/v1/completions", PROMPT, lambda reply: reply["choices"][0]["text"]),
        ("/v1/chat/completions", MESSAGES | {"max_tokens": 16}, lambda reply: reply["choices"]),
        ("/v1/messages", MESSAGES | {"max_tokens": 16}, lambda reply: reply["content"]),
        (
            "/v1/responses",
            {"input": "hello", "max_output_tokens": 16},
            lambda reply: reply["output"][0]["content"],
        ),
    ],
)
def test_each_api_runs_and_names_the_adapter(adapted, route, body, output):
    names = ("alias", "a", ODD_NAME)
    replies = [ask(adapted, route, model=name, **body | GREEDY) for name in names]
    assert [reply["model"] for reply in replies] == ["tiny", "a", ODD_NAME]
    assert len({str(output(reply)) for reply in replies}) == 3
    status, message = error_of(adapted.http.post(route, json=body | {"model": "b"}))
    assert (status, "Use 'tiny' or an adapter ('a', " in message) == (404, True)


def test_the_tokenizers_routes_take_an_adapters_name(adapted):
    bodies = {"/tokenize": MESSAGES, "/v1/messages/count_tokens": MESSAGES}
    for route, body in (bodies | {"/detokenize": {"tokens": [5]}}).items():
        assert ask(adapted, route, model="a", **body) == ask(adapted, route, model="tiny", **body)


def test_adapters_are_listed_after_the_base_model(adapted, tiny_model, folders):
    cards = adapted.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["root"], card["parent"]) for card in cards] == [
        ("tiny", str(tiny_model), None),
        ("alias", str(tiny_model), None),
        ("a", folders[0], "tiny"),
        (ODD_NAME, folders[1], "alias"),
    ]
    assert adapted.client.models.retrieve(ODD_NAME).to_dict() == cards[3]
    assert {LOAD, UNLOAD} <= adapted.http.get("/openapi.json").json()["paths"].keys()


def test_loading_and_unloading_reply_as_vllm_does(adapted, load, folders):
    with ThreadPoolExecutor(4) as pool:
        replies = sorted(pool.map(load, [folders[0]] * 4), key=lambda reply: reply.status_code)
    assert [reply.status_code for reply in replies] == [200, 400, 400, 400]
    assert replies[0].text == "Success: LoRA adapter 'x' added successfully."
    assert "has already been loaded" in replies[1].text
    assert logprobs(adapted, "x") == logprobs(adapted, "a")
    for route in (LOAD, UNLOAD):
        body, wrong = {"lora_name": "x", "lora_path": folders[1]}, {"x-api-key": "wrong"}
        assert adapted.http.post(route, json=body, headers=wrong).status_code == 401
        assert error_of(adapted.http.post(route, json={})) == (400, "lora_name is required.")
    first, second = (adapted.http.post(UNLOAD, json={"lora_name": "x"}) for _ in range(2))
    assert first.text == "Success: LoRA adapter 'x' removed successfully."
    assert second.status_code == adapted.http.get("/v1/models/x").status_code == 404
    assert adapted.http.post("/v1/completions", json=PROMPT | {"model": "x"}).status_code == 404


def test_new_weights_under_the_old_name_get_no_cache_hit(adapted, load, tiny_model, tmp_path):
    def cached():
        usage = ask(adapted, "/v1/completions", model="x", **PROMPT)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    load(build_adapter(tmp_path, tiny_model, seed=7)).raise_for_status()
    assert [cached(), cached()] == [0, 48]
    old = logprobs(adapted, "x")
    load(build_adapter(tmp_path, tiny_model, seed=8), load_inplace=True).raise_for_status()
    assert cached() == 0
    assert old != logprobs(adapted, "x") == logprobs(adapted, "x", cache_salt="uncached")


def test_a_bad_adapter_is_refused_and_leaves_the_old_one(
    adapted, load, folders, tiny_model, tmp_path
):
    pickled = build_adapter(tmp_path / "pickled", tiny_model)
    (pickled / "adapter_model.safetensors").rename(pickled / "adapter_model.bin")
    load(folders[0]).raise_for_status()
    for path, name, status, cause in [
        (tmp_path / "none", "x", 404, "There is no folder"),
        (pickled, "x", 400, "never opens a pickle"),
        (build_adapter(tmp_path / "dora", tiny_model, use_dora=True), "x", 400, "use_dora"),
        (build_adapter(tmp_path / "wide", tiny_model, rank=32), "x", 400, "--max-lora-rank"),
        (tiny_model, "x", 400, "has no adapter_config.json"),
        (folders[1], "alias", 400, "is a name of the base model"),
        (folders[1], "x\nERROR", 400, "printable"),
        (folders[1], "x" * 257, 400, "1 to 256"),
    ]:
        found, message = error_of(load(path, name, load_inplace=True))
        assert (found, cause in message) == (status, True), message
    assert logprobs(adapted, "x") == logprobs(adapted, "a")


def test_a_stream_outlives_a_reload_an_unload_and_a_kill(adapted, load, folders):
    def info():
        found = {k: v for k, v in adapted.metrics().items() if k.startswith("vllm:lora_requests")}
        [(series, value)] = found.items()
        assert value == pytest.approx(time.time(), abs=60)
        return series.removeprefix("vllm:lora_requests_info ")

    expected = logprobs(adapted, "a", max_tokens=1500)
    load(folders[0]).raise_for_status()
    [worker] = adapted.http.get("/status").json()["workers"]
    body = PROMPT | {"model": "x", "max_tokens": 1500, "stream": True}
    with (
        ThreadPoolExecutor(1) as pool,
        adapted.http.stream("POST", "/v1/completions", json=body) as stream,
    ):
        lines = stream.iter_lines()
        first = next(lines)
        os.kill(worker["pid"], signal.SIGSTOP)
        try:
            waiting = pool.submit(logprobs, adapted, ODD_NAME)
            wait_until(lambda: info() == f"1 x {ODD_NAME}", "one running and one waiting adapter")
            load(folders[1], load_inplace=True).raise_for_status()
            adapted.http.post(UNLOAD, json={"lora_name": "x"}).raise_for_status()
        finally:
            os.kill(worker["pid"], signal.SIGKILL)
        chunks = [json.loads(line[6:]) for line in (first, *lines) if line.startswith("data: {")]
    assert [p for c in chunks for p in c["choices"][0]["logprobs"]["token_logprobs"]] == expected
    assert {chunk["model"] for chunk in chunks} == {"x"}
    assert waiting.result() == logprobs(adapted, ODD_NAME)
    assert (info(), adapted.metrics()["llmkit:restarts_total"]) == ("1  ", 1)


def test_without_lora_the_routes_say_how_to_turn_them_on(server):
    for route in (LOAD, UNLOAD):
        status, message = error_of(server.http.post(route, json={}))
        assert status == 404
        assert "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1" in message
    assert "lora" not in server.http.get("/openapi.json").text + server.http.get("/metrics").text


@pytest.mark.parametrize(
    "options",
    [
        {"lora_modules": ["a", ODD_NAME]},
        pytest.param({"lora_modules": ["a"], "backend": "openai-chat"}, marks=pytest.mark.full),
        {"model": "a"},
    ],
    ids=["completions", "chat", "as the model"],
)
def test_the_benchmark_uses_the_base_models_tokenizer(adapted, tiny_model, tmp_path, options):
    result = bench(adapted, tmp_path, output_len=4, **options)
    assert (result["completed"], result["tokenizer_id"]) == (4, str(tiny_model))
    assert result["model_id"] == options.get("model", "tiny")


@pytest.mark.full
def test_a_bad_adapter_ends_the_start_before_any_worker(tiny_model, tmp_path):
    folder = build_adapter(tmp_path, tiny_model, use_dora=True)
    with launch(tiny_model, *FLAGS, "--lora-modules", f"a={folder}") as server:
        assert server.process.wait(60) == 1
        [line] = server.log.splitlines()
        assert "The adapter 'a' cannot be loaded" in line
        assert "use_dora" in line


@pytest.mark.full
def test_the_pooling_routes_and_eviction(tmp_path):
    model = build_embedder(tmp_path / "model")
    modules = [f"{n}={build_adapter(tmp_path / n, model, seed=ord(n))}" for n in "ab"]
    with serve(model, *FLAGS, "--lora-modules", *modules, "--max-cpu-loras", 1) as server:
        for route, body, key in [
            ("/v1/embeddings", {"input": "rain"}, "data"),
            ("/pooling", {"input": "rain"}, "data"),
            ("/score", {"queries": "a", "documents": ["rain"]}, "data"),
            ("/rerank", {"query": "a", "documents": ["rain"]}, "results"),
        ]:
            replies = [ask(server, route, model=name, **body) for name in ("tiny", "a", "b", "a")]
            assert [reply["model"] for reply in replies] == ["tiny", "a", "b", "a"]
            assert len({str(reply[key]) for reply in replies}) == 3
        for backend, dataset in (("openai-embeddings", "random"), ("vllm-rerank", "random-rerank")):
            options = {"backend": backend, "dataset_name": dataset, "input_len": 24}
            assert bench(server, tmp_path, lora_modules=["a", "b"], **options)["completed"] == 4
        ask(server, "/v1/embeddings", model="a", input="rain")
        build_adapter(tmp_path / "b", model, seed=0)
        reply = server.http.post("/v1/embeddings", json={"model": "b", "input": "rain"})
        assert (reply.status_code, "have changed" in reply.text) == (503, True)
        status, message = error_of(server.http.post(LOAD, json={}))
        assert (status, "--enable-lora" in message, "UPDATING=1" in message) == (404, False, True)
