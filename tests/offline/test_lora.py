"""Adapters in `llmkit run` and `llmkit run-batch`."""

import json
import shutil

import pytest

from llmkit.cli import main
from tests.support.adapters import build_adapter

GREEDY = ("--temperature", 0, "--max-tokens", 12, "--raw")


@pytest.fixture
def llmkit(tiny_model, tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with the adapters a and b. Returns its status and all output."""
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        build_adapter(name, tiny_model, seed=ord(name))

    def run(command, *flags, modules=("a=./a", "b=./b")):
        common = ("--kv-cache-memory-bytes", "16M", "--enable-lora", "--lora-modules", *modules)
        capsys.readouterr()
        status = main(list(map(str, [command, tiny_model, *flags, *common])))
        printed = capsys.readouterr()
        return status, printed.out or " ".join(printed.err.split())

    return run


def write_batch(path, models):
    body = {"prompt": "the rain", "max_tokens": 12, "temperature": 0}
    lines = [
        {"custom_id": str(index), "url": "/v1/completions", "body": body | {"model": model}}
        for index, model in enumerate(models)
    ]
    path.write_text("\n".join(map(json.dumps, lines)))


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.full
def test_lines_plain_rows_and_a_prompt_choose_adapters(llmkit, tiny_model, tmp_path):
    write_batch(tmp_path / "in.jsonl", [None, "a", "b", "c"])
    batch = ("run-batch", "-i", "in.jsonl", "-o", "out.jsonl")
    assert llmkit(*batch)[0] == 3
    *rows, unknown = read(tmp_path / "out.jsonl")
    bodies = [row["response"]["body"] for row in rows]
    assert [body["model"] for body in bodies] == [str(tiny_model), "a", "b"]
    assert "is not served here" in str(unknown["error"])
    base, a, b = (body["choices"][0]["text"] for body in bodies)
    assert len({base, a, b}) == 3

    (tmp_path / "in.txt").write_text("the rain")
    plain = ("run", "-i", "in.txt", "-o", "plain.jsonl", *GREEDY)
    assert llmkit(*plain, "--lora-name", "b")[0] == 0
    assert b in read(tmp_path / "plain.jsonl")[0].values()
    assert "Changed since: --lora-name" in llmkit(*plain, "--lora-name", "a")[1]
    assert llmkit("run", "-p", "the rain", *GREEDY, modules=["a=./a"]) == (0, f"{a}\n")

    shutil.move("b", "moved")
    assert llmkit(*batch, modules=["b=./moved", "a=./a"])[0] == 3
    build_adapter("moved", tiny_model, seed=1)
    status, message = llmkit(*batch, modules=["a=./a", "b=./moved"])
    assert (status, "Changed since: the adapters" in message) == (2, True)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("-p hi", "has 'a', 'b'. Choose one with --lora-name"),
        ("-i in.txt -o out.jsonl", "Choose one with --lora-name"),
        ("-p hi --lora-name c", "--lora-name is 'c', and --lora-modules has 'a', 'b'"),
        ("-i in.jsonl -o out.jsonl --lora-name a", "--lora-name is for plain rows"),
        ("-i in.jsonl -o out.jsonl --served-model-name a", "is a name of the base model"),
    ],
)
def test_an_unclear_choice_is_refused(llmkit, tmp_path, flags, complaint):
    write_batch(tmp_path / "in.jsonl", ["a"])
    (tmp_path / "in.txt").write_text("the rain")
    status, message = llmkit("run", *flags.split())
    assert (status, complaint in message) == (2, True), message
