"""The routes of embedding models, rerankers and classifiers."""

import base64
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from llmkit.bench.options.serve import BenchConfig
from llmkit.bench.report.load_shape import shape_of
from llmkit.bench.results import load_results
from llmkit.bench.serve.run import run_benchmark
from tests.support.encoders import build_classifier, build_embedder, build_reranker
from tests.support.servers import LLMKIT, serve, wait_until

FLAGS = ("--served-model-name", "tiny", "--no-spare-workers")
TEXTS = ["The rain in Spain", "a", "stays mainly in the plain, they say.", ""]
MANY = [f"text {index} " + "word " * (index % 12) for index in range(300)]
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }} {% endfor %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build_embedder(tmp_path_factory.mktemp("embedder"), matryoshka_dimensions=[8, 96])


@pytest.fixture(scope="module")
def embedder(folder):
    flags = ("--chat-template", TEMPLATE, "--max-unsent-output-bytes", "8M")
    with serve(folder, *FLAGS, *flags) as running:
        yield running
        assert "Traceback" not in running.log


def ask(server, route, **body):
    reply = server.http.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def worker_of(server):
    [worker] = server.http.get("/status").json()["workers"]
    return psutil.Process(worker["pid"])


def embed(server, given, **fields):
    data = ask(server, "/v1/embeddings", input=given, **fields)["data"]
    assert [each["index"] for each in data] == list(range(len(data)))
    return [each["embedding"] for each in data]


def test_the_sdk_gets_the_same_bits_in_base64_as_in_floats(embedder):
    reply = embedder.client.embeddings.create(
        model="tiny", input=TEXTS, extra_headers={"X-Request-Id": "mine"}
    )
    assert [each.embedding for each in reply.data] == embed(embedder, TEXTS)
    tokens = sum(ask(embedder, "/tokenize", prompt=text)["count"] for text in TEXTS)
    assert (reply.id, reply.model, reply.usage.total_tokens) == ("embd-mine", "tiny", tokens)


def test_a_vector_is_the_same_alone_and_in_any_batch(embedder):
    together = embed(embedder, MANY)
    assert embed(embedder, MANY[::-1])[::-1] == together
    with ThreadPoolExecutor(8) as pool:
        alone = list(pool.map(lambda text: embed(embedder, text)[0], MANY[:24]))
    assert alone == together[:24]
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), 1, atol=1e-6)


def test_every_form_of_an_input_gives_one_vector(embedder):
    [expected] = embed(embedder, "user: hi")
    ids = ask(embedder, "/tokenize", prompt="user: hi")["tokens"]
    chat, special = [{"role": "user", "content": "hi"}], {"add_special_tokens": True}
    assert embed(embedder, ids) == [expected]
    assert embed(embedder, [ids, ids]) == embed(embedder, [chat, chat], **special) == [expected] * 2
    assert embed(embedder, None, messages=chat, **special) == [expected]
    assert embed(embedder, "user: hi there", truncate_prompt_tokens=len(ids)) == [expected]
    assert ask(embedder, "/pooling", input=ids)["data"][0]["data"] == expected


def test_pooling_gives_a_vector_for_each_token(embedder):
    raw = {"input": "a b c", "use_activation": False}
    [tokens] = ask(embedder, "/pooling", task="token_embed", **raw)["data"]
    assert np.shape(tokens["data"]) == (5, 96)
    [mean] = ask(embedder, "/pooling", encoding_format="base64", dimensions=8, **raw)["data"]
    found = np.frombuffer(base64.b64decode(mean["data"]), "<f4")
    np.testing.assert_allclose(found, np.mean(tokens["data"], axis=0)[:8], atol=1e-5)


def check_ranking(server):
    """Every route that scores gives the same scores. Returns them."""
    query, documents = TEXTS[0], TEXTS[1:]
    scores = [
        each["score"] for each in ask(server, "/score", text_1=query, text_2=documents)["data"]
    ]
    pairwise = ask(server, "/v1/score", queries=[query] * 3, documents=documents)["data"]
    assert [each["score"] for each in pairwise] == scores
    ranked = [
        {"index": index, "document": {"text": documents[index]}, "relevance_score": scores[index]}
        for index in np.argsort(scores)[::-1].tolist()
    ]
    for route in ("/rerank", "/v1/rerank"):
        assert ask(server, route, query=query, documents=documents)["results"] == ranked
    objects = [{"text": text} for text in documents]
    best = ask(
        server, "/v2/rerank", query=query, documents=objects, top_n=1, return_documents=False
    )
    assert best["results"] == [{"index": ranked[0]["index"], "relevance_score": max(scores)}]
    return scores


def test_an_embedding_model_ranks_by_cosine(embedder):
    query, *documents = np.array(embed(embedder, TEXTS))
    np.testing.assert_allclose(check_ranking(embedder), documents @ query, atol=1e-6)


@pytest.mark.parametrize(
    ("route", "body", "param", "complaint"),
    [
        ("embeddings", {"input": ["a", "a" * 63]}, "input", "input[1] has 65 tokens"),
        ("embeddings", {"input": [[1], [15339]]}, "input", "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [[1], []]}, "input", "input[1] is empty"),
        ("embeddings", {"input": []}, "input", "empty list"),
        ("embeddings", {"input": ["a", 1]}, "input", "a list of either"),
        ("embeddings", {"input": [1, "a"]}, "input", "made of token ids"),
        ("embeddings", {}, "input", "either input or messages"),
        ("embeddings", {"input": ["a"] * 4097}, "input", "may have 4096"),
        ("embeddings", {"input": ["a"] * 500_000}, "input", "has 500000 inputs"),
        ("embeddings", {"input": "a", "dimensions": 9}, "dimensions", "one of [8, 96]"),
        ("embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format", "bytes"),
        ("embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not support"),
        ("embeddings", {"input": "a", "normalize": False}, "normalize", "not support"),
        ("embeddings", {"input": "a", "priority": 1}, "priority", "--scheduling-policy"),
        ("embeddings", {"input": "a", "chat_template": "x"}, "chat_template", "for messages"),
        *(
            ("embeddings", {"input": "a b", "truncate_prompt_tokens": keep}, None, complaint)
            for keep, complaint in ((0, "1 to 64"), (65, "1 to 64"), (2, "no room for text"))
        ),
        ("score", {"text_1": "a", "documents": "b"}, "documents", "exactly one of these"),
        ("score", {"text_1": ["a", "b"], "text_2": "c"}, "text_1", "one text, or as many"),
        ("rerank", {"query": "a", "documents": []}, "documents", "empty list"),
        ("rerank", {"query": "a", "documents": "b", "instruction": "c"}, "instruction", "template"),
        ("chat/completions", {}, None, "It serves /v1/embeddings, /rerank"),
        ("completions", {"prompt": "a"}, None, "an embedding model, which cannot serve"),
    ],
)
def test_a_bad_request_names_its_cause(embedder, route, body, param, complaint):
    reply = embedder.http.post(f"/v1/{route}", json=body)
    error = reply.json()["error"]
    assert reply.status_code == 400 and complaint in error["message"]
    assert error["param"] == (param or ("truncate_prompt_tokens" if "input" in body else None))


def test_a_chat_model_names_its_routes(server):
    reply = server.http.post("/v1/embeddings", json={"input": "a"})
    assert reply.status_code == 400
    assert "It serves /v1/completions, /v1/chat/completions" in reply.json()["error"]["message"]


def test_vectors_count_against_the_limit_on_unsent_output(embedder):
    body = {"input": ["a" * 60] * 100, "task": "token_embed"}
    reply = embedder.http.post("/pooling", json=body)
    assert reply.status_code == 503 and "--max-unsent-output-bytes" in reply.text
    embedder.wait_until_idle()


def test_metrics_count_each_input(embedder):
    names = (
        "request_success_total stop",
        "prompt_tokens_total",
        "e2e_request_latency_seconds_count",
    )
    before = embedder.metrics()
    embed(embedder, ["a", "b c"])
    after = embedder.metrics()
    assert [after[f"vllm:{name}"] - before[f"vllm:{name}"] for name in names] == [2, 7, 2]


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"backend": "openai-embeddings"}, 3 * 20),
        ({"dataset_name": "random-rerank", "reranker": False}, 4 * 20),
    ],
)
def test_bench_serve_sends_batches(embedder, tmp_path, options, tokens):
    load = {"num_prompts": 4, "input_len": 20, "random_batch_size": 3, "max_client_lag": 1e6}
    config = BenchConfig.from_options({"base_url": embedder.url, **load, **options})
    run_benchmark(config, path=tmp_path / "result.json")
    [result] = load_results(tmp_path / "result.json")
    assert result.details.valid and not result.details.warnings
    assert (result.flat["completed"], result.flat["total_input_tokens"]) == (4, 4 * tokens)
    assert shape_of(result)[:2] == (20, None)
    assert result.latency("e2el", "median") > 0


@pytest.mark.full
def test_a_reranker_serves_scores_and_classes(tmp_path):
    with serve(build_reranker(tmp_path), *FLAGS, "--api-key", "key") as server:
        assert server.http.post("/score", json={}).status_code == 401
        server.http.headers["authorization"] = "Bearer key"
        scores = check_ranking(server)
        raw = ask(server, "/score", data_1=TEXTS[0], data_2=TEXTS[1:], use_activation=False)
        logits = np.array([each["score"] for each in raw["data"]])
        np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits)), atol=1e-6)
        assert "It serves /rerank" in server.http.post("/v1/embeddings", json={}).text


@pytest.mark.full
def test_a_classifier_names_the_likeliest_label(tmp_path):
    with serve(build_classifier(tmp_path), *FLAGS) as server:
        data = ask(server, "/classify", input=TEXTS)["data"]
        pooled = ask(server, "/pooling", input=TEXTS)["data"]
        assert "It serves /classify, /pooling." in server.http.post("/score", json={}).text
    assert [each["probs"] for each in data] == [each["data"] for each in pooled]
    for each in data:
        assert each["label"] == ("bad", "fair", "good")[np.argmax(each["probs"])]
        assert (each["num_classes"], sum(each["probs"])) == (3, pytest.approx(1))


@pytest.mark.full
def test_the_pooling_type_all_makes_token_vectors_the_default(embedder, folder):
    expected = ask(embedder, "/pooling", input="a b", task="token_embed")["data"]
    with serve(folder, *FLAGS, "--pooler-config.pooling_type", "ALL") as server:
        assert ask(server, "/pooling", input="a b")["data"] == expected


@pytest.mark.full
def test_a_client_that_leaves_aborts_its_inputs(embedder):
    worker = worker_of(embedder)
    aborted, body = "vllm:request_success_total abort", json.dumps({"input": MANY})
    head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nhost: here"
    before = embedder.metrics()[aborted]
    worker.suspend()
    try:
        with socket.create_connection(("127.0.0.1", embedder.http.base_url.port)) as connection:
            connection.sendall(f"POST /v1/embeddings HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
            wait_until(lambda: embedder.metrics()["vllm:num_requests_running"], "the inputs")
        wait_until(lambda: embedder.metrics()[aborted] == before + len(MANY), "the aborts")
    finally:
        worker.resume()
    embedder.wait_until_idle()


@pytest.mark.full
def test_a_killed_worker_changes_no_bit_and_its_dump_replays(embedder, folder, tmp_path):
    flags = ("--inject-fault", "segfault:step=3", "--max-num-seqs", 32, "--dump-dir", tmp_path)
    with serve(folder, *FLAGS, *flags) as server:
        assert embed(server, MANY) == embed(embedder, MANY)
        dump = wait_until(lambda: server.http.get("/status").json()["incidents"][0]["dump"], "it")
        (worker := worker_of(server)).suspend()
        with ThreadPoolExecutor(1) as pool:
            pending = pool.submit(embed, server, MANY)
            try:
                wait_until(lambda: server.metrics()["vllm:num_requests_running"], "the inputs")
            finally:
                worker.kill()
            assert pending.result() == embed(embedder, MANY)
        assert len(server.http.get("/status").json()["incidents"]) == 2
    replay = subprocess.run([*LLMKIT, "replay", dump], capture_output=True, text=True)
    assert "\nreproduced: rank 0 died of SIGSEGV" in f"\n{replay.stdout}", replay
