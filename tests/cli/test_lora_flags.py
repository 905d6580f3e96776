"""No command accepts a LoRA option and then ignores it."""

import json

import pytest

from llmkit.cli import main
from llmkit.config.lora import NamedAdapter, parse_lora_modules
from tests.support.dry_run import dry_run, serve_status


def test_a_config_file_may_list_adapters_as_mappings(tmp_path, capsys):
    (path := tmp_path / "serve.yaml").write_text(
        "enable-lora: true\nlora-modules:\n  - a=./a\n"
        "  - {name: b, path: ./b=c, is_3d_lora_weight: false, base_model_name: null}\n"
    )
    items = dry_run(capsys, "--config", path)["lora-modules"]
    assert parse_lora_modules(items) == [NamedAdapter("a", "./a"), NamedAdapter("b", "./b=c")]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--lora-modules a=b", "needs --enable-lora"),
        ("--enable-lora --lora-modules a", "takes NAME=PATH"),
        ("--enable-lora --lora-modules a=b a=c", "two adapters named 'a'"),
        ("--enable-lora --lora-modules no/such-model=b", "is a name of the base model"),
        ("--enable-lora --lora-modules a\x1b=b", "printable"),
    ],
)
def test_a_dry_run_checks_the_adapters_syntax(capsys, flags, complaint):
    assert serve_status(*flags.split()) == 2
    assert complaint in " ".join(capsys.readouterr().err.split())


def test_options_without_effect_get_a_warning(caplog, monkeypatch):
    adapter = json.dumps({"name": "a", "path": "b", "base_model_name": "other"})
    assert serve_status("--enable-lora", "--lora-modules", adapter) == 0
    assert serve_status("--enable-lora") == 0
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    assert serve_status("--enable-lora") == 0
    first, second = caplog.messages
    assert "'other' is not a served name" in first
    assert second == "--enable-lora has no effect without --lora-modules."


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("bench latency --model ./m --enable-lora --lora-modules a=b", "a benchmark --lora-path"),
        ("bench throughput --model ./m --lora-path ./a", "--lora-path needs --enable-lora"),
        ("bench throughput --model ./m --lora-assignment round-robin", "needs --lora-path"),
        ("bench serve --port 1 --lora-assignment round-robin", "needs --lora-modules"),
        ("doctor --enable-lora", "--enable-lora needs --model"),
        ("doctor --model ./m --enable-lora --max-cpu-loras 2", "--max-cpu-loras has no use"),
    ],
)
def test_other_commands_refuse_what_they_cannot_use(capsys, line, complaint):
    assert main(line.split()) == 2
    assert complaint in " ".join(capsys.readouterr().err.split())
