"""Files of texts and of batch lines, on a pooling model."""

import csv
import json
import signal
import subprocess

import pytest

from llmkit.cli.app import main
from tests.support.encoders import build_embedder, build_reranker
from tests.support.servers import LLMKIT, wait_until

TEXTS = [f"text {index}" for index in range(40)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_embedder(tmp_path_factory.mktemp("embedder"), is_matryoshka=True)


def run(*words):
    return subprocess.run([*LLMKIT, *map(str, words)], capture_output=True, text=True)


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def embedded(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedded")
    (folder / "in.txt").write_text("\n".join([*TEXTS, "a" * 70]))
    done = run("run", model, "-i", folder / "in.txt", "-o", folder / "out.jsonl", "--dimensions", 8)
    assert done.returncode == 3, done.stderr
    return folder


def test_each_line_of_a_text_file_gets_a_vector_or_an_error(embedded):
    *rows, long = rows_of(embedded / "out.jsonl")
    assert [row["input"]["prompt"] for row in rows] == TEXTS
    assert {len(row["output"]) for row in rows} == {8}
    assert (rows[0]["prompt_tokens"], rows[0]["error"]) == (7, None)
    assert long["error"].startswith("Line 41: input[0] has 72 tokens")


@pytest.mark.full
def test_a_stopped_run_resumes_with_the_same_bytes(model, embedded, tmp_path):
    out = tmp_path / "out.jsonl"
    words = ["run", model, "-i", embedded / "in.txt", "-o", out, "--dimensions", 8]
    stall = ("--max-num-seqs", 1, "--inject-fault", "hang:step=20", "--step-timeout", 1000)
    with subprocess.Popen([*LLMKIT, *map(str, [*words, *stall])]) as process:
        try:
            wait_until(lambda: out.exists() and out.stat().st_size, "the first rows")
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 143 and len(rows_of(out)) < len(TEXTS)
    assert "--dimensions" in run(*words[:-1], 16).stderr
    assert "Resuming" in run(*words).stderr
    assert out.read_bytes() == (embedded / "out.jsonl").read_bytes()


@pytest.mark.full
def test_batch_lines_and_one_prompt_give_the_same_vector(model, embedded, tmp_path):
    bodies = {
        "/v1/embeddings": {"input": TEXTS[:2], "dimensions": 8},
        "/v1/rerank": {"query": TEXTS[0], "documents": TEXTS[1::-1]},
        "/score": {"queries": TEXTS[0], "documents": TEXTS[0]},
        "/v1/completions": {"prompt": "a"},
    }
    lines = [json.dumps({"custom_id": url, "url": url, "body": bodies[url]}) for url in bodies]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    run("run-batch", "--model", model, "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    *rows, refused = rows_of(tmp_path / "out.jsonl")
    vectors, ranking, score = (row["response"]["body"] for row in rows)
    expected = [row["output"] for row in rows_of(embedded / "out.jsonl")[:2]]
    assert [each["embedding"] for each in vectors["data"]] == expected
    assert [each["index"] for each in ranking["results"]] == [1, 0]
    assert score["data"][0]["score"] == pytest.approx(1)
    assert "It serves /v1/embeddings" in refused["error"]["error"]["message"]
    assert json.loads(run("run", model, "-p", TEXTS[0], "--dimensions", 8).stdout) == expected[0]


@pytest.mark.full
def test_a_reranker_scores_the_rows_of_a_table(tmp_path):
    (tmp_path / "in.csv").write_text(f"query,text,dimensions\nwhy,{'so ' * 99},3x4\n,so,\n")
    files = ("-i", tmp_path / "in.csv", "-o", tmp_path / "out.csv", "--prompt-column", "text")
    run("run", build_reranker(tmp_path / "model"), *files, "--truncate-prompt-tokens", -1)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        scored, unpaired = csv.DictReader(file)
    assert 0 < float(scored["output"]) < 1 and scored["prompt_tokens"] == "64"
    assert unpaired["error"] == "Line 3: 'query' is missing or empty."


def test_a_flag_for_the_other_kind_of_model_is_refused(model, tiny_model, capsys, monkeypatch):
    monkeypatch.setattr("llmkit.cli.run.configure_logging", lambda level: None)
    for folder, flag in ((model, "--max-tokens"), (tiny_model, "--dimensions")):
        assert main(["run", str(folder), "-p", "a", flag, "4"]) == 2
        assert f"{flag} is for a model that" in capsys.readouterr().err
