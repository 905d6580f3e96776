import json
from pathlib import Path

import msgspec
import pytest

from llmkit.checkpoint.shapes import SHAPES
from llmkit.cli import main
from llmkit.engine.timings import Timings

STORED = Path(__file__).with_name("kernels-version-1.json")
QUICK = "--num-iters 1 --batch-size 3 --context-len 20 --rows 8"


@pytest.fixture(autouse=True)
def _small_ceilings_and_logging_left_alone(monkeypatch):
    monkeypatch.setattr("llmkit.cli.bench.kernels.configure_logging", lambda level: None)
    monkeypatch.setattr("llmkit.engine.worker.timing.clocks.CpuClock._BYTES", 2**20)
    monkeypatch.setattr("llmkit.engine.worker.timing.clocks.CpuClock._ROUNDS", 1000)


def bench(flags, folder):
    path = folder / "result.json"
    assert main(f"bench kernels {QUICK} {flags} --output-json {path}".split()) == 0
    return msgspec.json.decode(path.read_bytes(), type=Timings)


def test_12_bit_packed_weights_count_as_the_bytes_that_are_read(tiny_model, tmp_path):
    decode = bench(f"--model {tiny_model}", tmp_path).steps[0]
    down = next(each for each in decode.kernels if each.shape == "3x176x96")
    assert 12 <= 8 * (down.bytes - 4 * 3 * (176 + 96)) / (176 * 96) < 12.5


def test_a_model_is_timed_from_its_config_alone(tiny_model, tmp_path, capsys):
    (tmp_path / "config.json").write_text((tiny_model / "config.json").read_text())
    result = bench(f"--model {tmp_path} --dtype float16", tmp_path)
    assert (result.deterministic, result.device[:3], result.build[:3]) == (True, "cpu", "cpu")
    decode, prefill = ({(k.kernel, k.shape): k for k in step.kernels} for step in result.steps)

    down = decode["linear", "3x176x96"]
    assert (down.calls, down.flops) == (2, 2 * 3 * 176 * 96)
    assert down.bytes == 2 * 176 * 96 + 4 * 3 * (176 + 96)
    assert prefill["linear", "1x96x503"].calls == 1
    assert decode["attention", "3x6x16"].flops == 4 * 3 * 20 * 96
    assert prefill["attention", "8x6x16"].flops == 4 * sum(range(1, 9)) * 96
    compared = {kernel for (kernel, _), each in decode.items() if each.torch_seconds}
    assert compared == {"linear", "attention"}
    for step in result.steps:
        assert step.seconds == pytest.approx(sum(k.calls * k.seconds for k in step.kernels))
        assert step.recurrence_share is None
    assert "Decode of 3 at a context of 20" in capsys.readouterr().out


def test_experts_and_recurrence_count_once_for_each_of_their_layers(tmp_path, monkeypatch):
    large, replace = SHAPES["qwen3.5-122b-a10b"], msgspec.structs.replace
    moe = replace(large.moe, experts=16, intermediate_size=8, shared_size=8)
    delta = replace(large.delta, key_dim=8, value_dim=8)
    small = replace(large, vocab_size=101, hidden_size=32, head_dim=16, moe=moe, delta=delta)
    monkeypatch.setitem(SHAPES, "small", small)
    result = bench("--shape small -tp 2 --no-deterministic", tmp_path)
    step = result.steps[-1]
    kernels = {each.kernel: each for each in step.kernels}
    calls = [kernels[name].calls for name in ("attention", "convolve", "delta_rule", "route")]
    assert calls == [12, 36, 36, 48]
    assert kernels["delta_rule"].shape == "8x32x8x8"
    assert kernels["expert_linear"].torch_seconds > 0
    assert step.recurrence_share == pytest.approx(36 * kernels["delta_rule"].seconds / step.seconds)
    assert not result.deterministic


def test_a_shape_can_be_timed_with_quantized_weights_and_cache(tmp_path, monkeypatch, capsys):
    sizes = {"vocab_size": 101, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    monkeypatch.setitem(SHAPES, "small", msgspec.structs.replace(SHAPES["llama-3.1-8b"], **sizes))
    result = bench("--shape small -q int4 --kv-cache-dtype fp8", tmp_path)
    kernels = {each.shape: each for each in result.steps[0].kernels}
    assert kernels["3x96x64"].bytes == 96 * 64 * 4.75 / 8 + 4 * 3 * (96 + 64)
    assert kernels["3x32x16"].bytes == 2 * 3 * 20 * 8 * 16 + 2 * 4 * 3 * 32 * 16
    assert "small in int4 with an FP8 KV cache" in capsys.readouterr().out


def test_the_stored_result_is_read_and_written_alike():
    stored = msgspec.json.decode(STORED.read_bytes(), type=Timings)
    assert msgspec.to_builtins(stored) == json.loads(STORED.read_text())


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        ("", "either --model or --shape"),
        ("--model a --shape b", "either --model or --shape"),
        ("--shape llama", "choose from llama-3.1-8b"),
        ("--shape glm-4.5 -tp 97", "allows at most 96"),
        ("--shape glm-4.5 --rows 1M", "--rows cannot be 1048576"),
        ("--shape glm-4.5 --batch-size 1 0", "--batch-size cannot be"),
        ("--shape glm-4.5 --batch-size 2000000000", "Lower --batch-size"),
        ("--shape glm-4.5 --output-json /no/such/a.json", "--output-json cannot be"),
    ],
)
def test_a_bad_option_gives_a_one_line_error(capsys, flags, expected_error):
    assert main(f"bench kernels {flags}".split()) == 2
    out, err = capsys.readouterr()
    assert not out
    assert expected_error in err


def test_windowed_and_global_layers_are_timed_and_counted_apart(tmp_path, monkeypatch):
    sizes = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 16, "head_dim": 16}
    small = msgspec.structs.replace(SHAPES["gemma-3-27b"], **sizes, window=4)
    monkeypatch.setitem(SHAPES, "small", small)
    kernels = bench("--shape small", tmp_path).steps[0].kernels
    calls = {each.shape: each.calls for each in kernels if each.kernel == "attention"}
    assert calls == {"3x32x16": 10, "3x32x16x4": 52}
