"""`llmkit serve --dry-run`, and through it the values that only vLLM's scripts use."""

import json
import shlex
import socket
import subprocess

import pytest

from llmkit.util.redaction import Redactor
from tests.support.dry_run import dry_run, serve_status
from tests.support.servers import LLMKIT

SEED_THINK = json.dumps({"reasoning_end_str": "</seed:think>"})
THINK = json.dumps({"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"})


def run(*flags):
    command = [*LLMKIT, "serve", "no/such-model", "--dry-run", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True)


def test_it_prints_settings_and_notices_without_the_model_or_the_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run("--port", port, "--max-model-len", "4k", "-O3", "--kv-offloading-size", 0.01)
    settings = json.loads(done.stdout)
    assert (done.returncode, settings["port"], settings["max-model-len"]) == (0, port, 4000)
    assert "--optimization-level has no effect" in done.stderr
    assert "KV tiers: 0.01 GiB of memory" in done.stderr


@pytest.mark.full
def test_the_log_level_leaves_out_lower_lines():
    done = run("--log-level", "warning", "-O3", "--kv-offloading-size", 0.01)
    assert [line.split()[0] for line in done.stderr.splitlines()] == ["WARNING"]


def test_secrets_are_hidden(capsys, caplog, monkeypatch):
    caplog.set_level("INFO", "llmkit")
    monkeypatch.setenv("VLLM_API_KEY", "hunter1")
    connector = {
        "kv_connector": "LMCacheConnectorV1",
        "kv_connector_extra_config": {"x": "hunter2"},
    }
    settings = dry_run(
        capsys,
        *("--hf-token", "hunter3", "--kv-transfer-config", json.dumps(connector)),
        *("--tokenizer", "https://me:hunter4@hub.invalid/a?token=hunter5"),
        *("--default-chat-template-kwargs.password", "hunter6"),
    )
    assert "hunter" not in json.dumps(settings) + caplog.text
    assert (settings["api-key"], settings["kv-remote-url"]) == ("REDACTED", None)


def test_a_shortened_flag_still_hides_its_secret():
    words = ["--api-k", "hunter1", "--hf-tok=hunter2", "--api-server-count", "2"]
    assert Redactor().command(words) == ["--api-k", "REDACTED", "--hf-tok=REDACTED", *words[3:]]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--enable-sleep-mode", "cannot honour --enable-sleep-mode"),
        ("--port many", "--port cannot be 'many'"),
        ("--ssl-certfile missing.pem", "--ssl-certfile must be the path"),
        ("--chat-template missing.jinja", "missing.jinja"),
        ("--override-generation-config.colour 1", "cannot set 'colour'"),
        ("--kv-transfer-config.kv_connector NixlConnector", "has no NixlConnector"),
        ("--load-format tensorizer", "choose from auto, safetensors"),
        ("--reasoning-config.start x", "has no key 'start'"),
        (f"--reasoning-config '{THINK}'", "needs --reasoning-parser"),
        (
            "--reasoning-parser qwen3 --reasoning-config.reasoning_end_str 'Enough.</think>'",
            "has fixed markers. Use '</think>'",
        ),
        ("--reasoning-parser qwen3 --reasoning-config.reasoning_parser glm45", "Use 'qwen3'"),
    ],
)
def test_a_bad_flag_gives_the_usual_error(capsys, flags, complaint):
    assert serve_status(*shlex.split(flags)) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    assert complaint in printed.err


@pytest.mark.parametrize(
    ("flag", "given", "resolved", "has_notice"),
    [
        ("quantization", "auto_awq", "awq", False),
        ("quantization", "auto_gptq", "gptq", False),
        ("quantization", "fp8_per_channel", "fp8", False),
        ("load-format", "hf", "auto", False),
        ("load-format", "fastsafetensors", "safetensors", True),
        ("load-format", "runai_streamer", "safetensors", True),
        ("kv-cache-dtype", "bfloat16", "bfloat16", False),
        ("reasoning-parser", "none", None, False),
    ],
)
def test_vllms_names_for_a_value(capsys, caplog, flag, given, resolved, has_notice):
    assert dry_run(capsys, f"--{flag}", given)[flag] == resolved
    assert (given in caplog.text) == has_notice


def test_a_models_other_parts_are_loaded_unless_they_are_turned_off(capsys):
    assert dry_run(capsys)["language-model-only"] is False
    assert dry_run(capsys, "--language-model-only")["language-model-only"] is True


@pytest.mark.parametrize(
    ("words", "limits"),
    [
        (["--limit-mm-per-prompt", "image=4, audio=1"], {"image": 4, "audio": 1}),
        (["--limit-mm-per-prompt", '{"image": {"count": 4}}'], {"image": {"count": 4}}),
        (["--limit-mm-per-prompt.image", "4"], {"image": 4}),
    ],
)
def test_each_form_of_the_limit_on_images(capsys, words, limits):
    assert dry_run(capsys, *words)["limit-mm-per-prompt"] == limits


def test_a_parsers_own_markers_are_accepted(capsys):
    settings = dry_run(capsys, "--reasoning-parser", "qwen3", "--reasoning-config", THINK)
    assert settings["reasoning-config"] == json.loads(THINK)
    assert dry_run(capsys, "--reasoning-parser", "seed_oss", "--reasoning-config", SEED_THINK)
