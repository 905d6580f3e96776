"""Compares llmkit's embeddings over HTTP with sentence-transformers and ONNX Runtime in process.

    python -m benchmarks.embeddings                    # accuracy, then throughput
    python -m benchmarks.embeddings --memory 1000000   # the server's memory over so many texts

All run in float32, and take turns. Each library has a process of its own, sorts the texts by
length, and uses the batch size that was fastest in a trial. llmkit gets the texts unsorted, and its
time includes the client's, which shares the cores.
"""

import argparse
import base64
import functools
import json
import multiprocessing
import os
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from tests.support.servers import Server, serve

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CHECKED = (MODEL, "intfloat/e5-small-v2", RERANKER)
FLAGS = ("--dtype", "float32", "--no-spare-workers", "--disable-uvicorn-access-log")
MAX_TOKENS = 256  # MODEL's
BATCH_SIZES = (4, 8, 16, 32, 64)
TOLERANCE = 1e-4
QUERY = "Why is the sky blue?"


def mixed_texts(count: int, seed: int = 0) -> list[str]:
    """Stretches of the sample conversations. The median has 30 words, and the longest 250."""
    samples = json.loads((Path(__file__).parents[1] / "datasets/sharegpt.json").read_text())
    words = " ".join(turn["value"] for row in samples for turn in row["conversations"]).split()
    generator, texts = random.Random(seed), []
    for _ in range(count):
        length = min(max(round(generator.lognormvariate(np.log(30), 0.9)), 2), 250)
        start = generator.randrange(len(words) - length)
        texts.append(" ".join(words[start : start + length]))
    return texts


@functools.cache
def _load(model: str):
    import sentence_transformers as st

    kind = st.CrossEncoder if model == RERANKER else st.SentenceTransformer
    return kind(model, device="cpu").float()


def sentence_transformers(texts: list[str], batch_size: int, model: str = MODEL) -> np.ndarray:
    if model == RERANKER:
        return _load(model).predict([(QUERY, text) for text in texts], batch_size=batch_size)
    return _load(model).encode(texts, batch_size=batch_size)


@functools.cache
def _load_onnx():
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(ONNX_MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding()
    return session, tokenizer


def onnx_runtime(texts: list[str], batch_size: int) -> np.ndarray:
    session, tokenizer = _load_onnx()
    order, vectors = np.argsort([len(text) for text in texts]), []
    for start in range(0, len(texts), batch_size):
        batch = tokenizer.encode_batch_fast([texts[i] for i in order[start : start + batch_size]])
        ids = np.array([each.ids for each in batch])
        mask = np.array([each.attention_mask for each in batch])
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (mask[:, None].astype(np.float32) @ session.run(None, feed)[0])[:, 0]
        vectors.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
    return np.concatenate(vectors)[np.argsort(order)]


def over_http(server: Server, texts: list[str], size: int = 64, clients: int = 4) -> np.ndarray:
    def embed(start: int) -> list[np.ndarray]:
        body = {"encoding_format": "base64", "truncate_prompt_tokens": -1}
        reply = server.http.post("/v1/embeddings", json=body | {"input": texts[start:][:size]})
        data = reply.raise_for_status().json()["data"]
        return [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data]

    with ThreadPoolExecutor(clients) as pool:
        return np.concatenate(list(pool.map(embed, range(0, len(texts), size))))


def scores_over_http(server: Server, texts: list[str]) -> np.ndarray:
    body = {"queries": QUERY, "documents": texts, "truncate_prompt_tokens": -1}
    data = server.http.post("/score", json=body).raise_for_status().json()["data"]
    return np.array([each["score"] for each in data])


def timed(work, *arguments) -> tuple[float, np.ndarray]:
    began = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - began, result


def own_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def check_accuracy(peer: ProcessPoolExecutor) -> bool:
    odd = ["", "  Padded\twith space \n", "Ünïcödé 三 🙂 [SEP] CASE", "too long " * 400]
    texts, passed = [*mixed_texts(20, seed=1), *odd], True
    for model in CHECKED:
        expected = peer.submit(sentence_transformers, texts, 8, model)
        with serve(model, *FLAGS) as server:
            ask = scores_over_http if model == RERANKER else over_http
            found = ask(server, texts)
            is_same = np.array_equal(found, [ask(server, [text])[0] for text in texts])
        error = np.abs(found - expected.result()).max()
        passed &= is_same and error <= TOLERANCE
        bits = "the same bits" if is_same else "OTHER BITS"
        print(f"{model}: differs by {error:.1e} at most; {bits} alone and in a batch", flush=True)
    return passed


def fastest_batch_size(process: ProcessPoolExecutor, work, texts: list[str]) -> int:
    process.submit(work, texts[:32], 8).result()  # loads the model
    seconds = {}
    for size in BATCH_SIZES:
        seconds[size] = process.submit(timed, work, texts, size).result()[0]
        if seconds[size] > 1.15 * min(seconds.values()):  # larger batches only add padding
            break
    return min(seconds, key=seconds.get)


def compare_speed(peer: ProcessPoolExecutor, count: int, rounds: int) -> None:
    texts = mixed_texts(count)
    with serve(MODEL, *FLAGS) as server, own_process() as onnx:
        over_http(server, texts[:64])
        turns = {"llmkit over HTTP": functools.partial(timed, over_http, server, texts)}
        for name, process, work in (
            ("sentence-transformers", peer, sentence_transformers),
            ("ONNX Runtime", onnx, onnx_runtime),
        ):
            # On all texts, since a larger set sorts into batches with less padding.
            size = fastest_batch_size(process, work, texts)
            turn = functools.partial(process.submit, timed, work, texts, size)
            turns[f"{name}, batches of {size}"] = lambda turn=turn: turn().result()
        before, results = server.metrics()["vllm:prompt_tokens_total"], {name: [] for name in turns}
        for _ in range(rounds):
            for name, turn in turns.items():
                time.sleep(0.3)  # until the threads of the turn before have stopped spinning
                results[name].append(turn())
        tokens = (server.metrics()["vllm:prompt_tokens_total"] - before) / rounds
    print(f"\n{count} texts of {tokens / count:.0f} tokens on average, median of {rounds} rounds")
    rates = {name: [count / seconds for seconds, _ in runs] for name, runs in results.items()}
    base = list(results)[1]
    for name, found in rates.items():
        rate, error = statistics.median(found), np.abs(results[name][0][1] - results[base][0][1])
        print(
            f"{name:<38}{rate:7.1f} texts/s ({min(found):.1f} to {max(found):.1f}), "
            f"{rate / statistics.median(rates[base]):.2f} times; differs by {error.max():.1e}"
        )


def watch_memory(model: str, count: int) -> None:
    """Prints the resident memory of the host and the worker after each tenth of the texts."""
    with serve(model, *FLAGS) as server:
        processes = [psutil.Process(server.process.pid), *server.workers()]
        began = time.monotonic()
        for start in range(0, count, part := max(count // 10, 1)):
            end = min(start + part, count)
            for first in range(start, end, 4096):
                over_http(server, [f"text {i}" for i in range(first, min(first + 4096, end))], 256)
            host, worker = (each.memory_info().rss / 2**20 for each in processes)
            print(
                f"{end:>9,} texts, {time.monotonic() - began:5.0f} s: "
                f"host {host:.1f} MiB, worker {worker:.1f} MiB",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--texts", type=int, default=256, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("accuracy", "speed"))
    parser.add_argument("--memory", type=int, metavar="TEXTS", help="only watch the memory")
    parser.add_argument("--memory-model", default=MODEL, help="the model for --memory")
    arguments = parser.parse_args()
    if arguments.memory:
        watch_memory(arguments.memory_model, arguments.memory)
        return
    with own_process() as peer:
        passed = arguments.only == "speed" or check_accuracy(peer)
        if arguments.only != "accuracy":
            compare_speed(peer, arguments.texts, arguments.rounds)
    if not passed:
        sys.exit(f"A model differs by over {TOLERANCE}, or depends on the batch.")


if __name__ == "__main__":
    main()
