"""Each vLLM flag is honoured, ignored with a notice or refused, as the table in the docs says."""

import re
from pathlib import Path

import pytest
import typer

from llmkit import ConfigError
from llmkit.cli.app import app
from llmkit.config.engine import EngineConfig
from llmkit.config.unsupported_flags import check_keyword_options
from llmkit.config.vllm_flags import BY_NAME, GROUPS

PAGE = (Path(__file__).parents[2] / "docs" / "from-vllm.md").read_text()
REAL = {name for each in typer.main.get_command(app).commands["serve"].params for name in each.opts}
REAL.add("--config")
# The everyday flags of `vllm serve` 0.32, and then those that it has retired.
COMMON = """
model served-model-name host port uds api-key ssl-keyfile ssl-certfile root-path allowed-origins
tokenizer tokenizer-mode revision download-dir hf-token trust-remote-code load-format hf-overrides
dtype quantization max-model-len seed gpu-memory-utilization device-memory-utilization
kv-cache-memory-bytes num-gpu-blocks-override kv-cache-dtype block-size enable-prefix-caching
enable-chunked-prefill long-prefill-token-threshold max-num-batched-tokens max-num-seqs
max-num-queued-reqs max-num-queued-tokens scheduling-policy async-scheduling stream-interval
enforce-eager optimization-level compilation-config tensor-parallel-size pipeline-parallel-size
data-parallel-size enable-expert-parallel api-server-count speculative-config spec-method spec-model
spec-tokens cpu-offload-gb enable-lora lora-modules max-loras max-lora-rank chat-template
chat-template-content-format default-chat-template-kwargs trust-request-chat-template
enable-auto-tool-choice tool-call-parser reasoning-parser generation-config
override-generation-config max-logprobs logprobs-mode enable-prompt-tokens-details
enable-force-include-usage enable-per-request-metrics enable-request-id-headers
enable-tokenizer-info-endpoint enable-log-requests disable-log-stats uvicorn-log-level
disable-uvicorn-access-log shutdown-timeout config
swap-space disable-log-requests task guided-decoding-backend rope-scaling num-scheduler-steps
max-seq-len-to-capture
"""


def row_of(group):
    cells = []
    for flag in group.flags:
        if flag.name not in REAL:
            no_op_values = [
                f"`{value}`" for value in flag.no_op_values if flag.takes == "one" and value != ""
            ]
            names = "/".join(f"`{name}`" for name in (flag.name, flag.alias) if name)
            cells.append(names + (f" (unless {' or '.join(no_op_values)})" if no_op_values else ""))
    return cells and f"| {group.handling.capitalize()}: {group.reason} | {', '.join(cells)} |"


def test_the_table_in_the_docs_matches_the_code():
    rows = re.findall(r"^\| (?:Notice|Refused): .*", PAGE, re.MULTILINE)
    expected = list(filter(None, map(row_of, GROUPS)))
    assert rows == expected, "The table needs these rows:\n" + "\n".join(expected)


def test_each_common_flag_is_honoured_or_in_the_table():
    rows = " ".join(re.findall(r"^\| Honoured.*", PAGE, re.MULTILINE))
    honoured = set(re.findall(r"`(-[\w-]+)`", rows))
    assert honoured - REAL == set()
    assert {f"--{name}" for name in COMMON.split()} - honoured - (BY_NAME.keys() - REAL) == set()


def test_no_flag_is_listed_twice():
    names = [name for group in GROUPS for flag in group.flags for name in (flag.name, flag.alias)]
    assert len(set(filter(None, names))) == len(list(filter(None, names)))


def test_keyword_arguments_are_handled_like_flags(caplog):
    sections = EngineConfig.sections().values()
    check_keyword_options(
        {"seed": 1, "swap_space": 4, "enable_lora": False, "rope_scaling": None}, sections
    )
    assert [message.split()[0] for message in caplog.messages] == ["swap_space"]
    with pytest.raises(ConfigError, match=r"nnodes other than 1 .* enable_lora"):
        check_keyword_options({"nnodes": 2, "enable_lora": True}, sections)
    with pytest.raises(ConfigError, match="did you mean 'seed'"):
        check_keyword_options({"seeds": 1}, sections)
