import json

import pytest

from llmkit.cli import main
from llmkit.engine.engine import Engine
from tests.support.adapters import build_adapter

SMALL = "--kv-cache-memory-bytes 16M"


@pytest.fixture(autouse=True)
def _leave_logging_alone(monkeypatch):
    for command in ("throughput", "latency"):
        monkeypatch.setattr(f"llmkit.cli.bench.{command}.configure_logging", lambda level: None)


def bench(flags, model, output):
    return main(f"bench {flags} --model {model} {SMALL} --output-json {output}".split())


def test_throughput_counts_input_and_output_under_vllms_keys(tiny_model, tmp_path, capsys):
    flags = "throughput --backend vllm --input-len 24 --output-len 5 --num-prompts 3 --n 2"
    assert bench(f"{flags} --num-warmups 1 --async-engine", tiny_model, tmp_path / "a.json") == 0
    saved = json.loads((tmp_path / "a.json").read_text())
    seconds = saved.pop("elapsed_time")
    assert saved == {
        "model_id": str(tiny_model),
        "deterministic": True,
        "num_requests": 3,
        "total_num_tokens": 3 * (24 + 2 * 5),
        "requests_per_second": 3 / seconds,
        "tokens_per_second": 102 / seconds,
    }
    assert "72 prompt tokens (0 from the cache) and 30 output tokens" in capsys.readouterr().out


@pytest.mark.full
def test_latency_times_each_batch_under_vllms_keys(tiny_model, tmp_path):
    flags = "latency --output-len 4 --num-iters-warmup 1 --num-iters 3 --disable-detokenize"
    assert bench(f"{flags} --no-deterministic", tiny_model, tmp_path / "a.json") == 0
    saved = json.loads((tmp_path / "a.json").read_text())
    assert saved.pop("deterministic") is False
    assert saved.keys() == {"model_id", "avg_latency", "latencies", "percentiles"}
    assert list(saved["percentiles"]) == ["10", "25", "50", "75", "90", "99"]
    assert saved["percentiles"]["50"] == sorted(saved["latencies"])[1]
    assert saved["avg_latency"] == pytest.approx(sum(saved["latencies"]) / 3)


@pytest.mark.full
def test_requests_take_the_adapters_in_turn(tiny_model, tmp_path, monkeypatch, caplog):
    used, submit = [], Engine.submit

    def record(engine, requests, *rest):
        used.extend(request.adapter.record.folder for request in requests)
        return submit(engine, requests, *rest)

    monkeypatch.setattr(Engine, "submit", record)
    a, b = (str(build_adapter(tmp_path / n, tiny_model, seed=ord(n))) for n in "ab")
    lora = f"--enable-lora --max-loras 4 --lora-path {a} {b} --lora-assignment round-robin"
    flags = f"throughput --input-len 8 --output-len 2 --num-prompts 3 {lora}"
    assert bench(flags, tiny_model, tmp_path / "a.json") == 0
    assert used == [a, b, a]
    assert "use 2 of --max-loras 4 slots" in caplog.text


@pytest.mark.parametrize(
    ("flags", "output", "status", "expected_error"),
    [
        ("latency --use-beam-search", "a.json", 2, "no option --use-beam-search"),
        ("throughput --backend hf", "a.json", 2, "--backend cannot be 'hf'"),
        ("throughput --dataset-name multi_turn", "a.json", 2, "use `bench serve`"),
        ("throughput --dataset-name random-mm", "a.json", 2, "sends only text"),
        ("latency --dataset-name random-mm", "a.json", 2, "no option --dataset-name"),
        ("throughput --dataset nothing.json", "a.json", 2, "no file nothing.json"),
        ("latency", "no/a.json", 2, "--output-json cannot be"),
        pytest.param("latency --input-len 2k", "a.json", 2, "holds 2048", marks=pytest.mark.full),
        pytest.param(
            "latency --inject-fault segfault:step=3",
            "a.json",
            1,
            "includes a recovery",
            marks=pytest.mark.full,
        ),
    ],
)
def test_no_result_is_reported_after_a_bad_option_or_a_crash(
    tiny_model, tmp_path, capsys, flags, output, status, expected_error
):
    assert bench(flags, tiny_model, tmp_path / output) == status
    out, err = capsys.readouterr()
    assert (out, (tmp_path / output).exists()) == ("", False)
    assert expected_error in err.splitlines()[-1]
