"""Each vLLM flag is honoured, ignored with a notice or refused, as the table in the docs says."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from llmkit import ConfigError
from llmkit.cli.app import app
from llmkit.config.engine import EngineConfig
from llmkit.config.unsupported_flags import check_keyword_options, check_unsupported
from llmkit.config.vllm_flags import BY_NAME, GROUPS
from tests.support.dry_run import dry_run

PAGE = (Path(__file__).parents[2] / "docs" / "from-vllm.md").read_text()
SERVE = typer.main.get_command(app).commands["serve"]
REAL = {name for each in SERVE.params for name in each.opts}
REAL.add("--config")
# These were flags of earlier releases of vLLM, and are still found in scripts.
RETIRED = """swap-space disable-log-requests task guided-decoding-backend rope-scaling
num-scheduler-steps max-seq-len-to-capture"""
LINES = Path(__file__).with_name("vllm_serve_flags.txt").read_text().splitlines()
VLLM_FLAGS = [
    (words[0].split("/"), words[1], words[2:])
    for line in LINES
    if (words := shlex.split(line, comments=True))
]
# vLLM takes one JSON list for these, and llmkit also takes plain values.
ALSO_LISTS = ("--allowed-origins", "--allowed-methods", "--allowed-headers")
# None is an error or a plain value for these, so that an unset variable cannot open the server.
RESTRICTS_ACCESS = ("--api-key", "--ssl-", "--uds")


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


def test_each_flag_is_honoured_or_in_the_table():
    rows = " ".join(re.findall(r"^\| Honoured.*", PAGE, re.MULTILINE))
    honoured = set(re.findall(r"`(-[\w-]+)`", rows))
    assert honoured - REAL == set()
    names = {names[0] for names, _, _ in VLLM_FLAGS} | {f"--{name}" for name in RETIRED.split()}
    assert names - honoured - (BY_NAME.keys() - REAL) == set()


def test_each_spelling_takes_as_many_values_as_in_vllm():
    def read(*words):
        """Return None if the words parse, whether or not the flag is then refused."""
        try:
            SERVE.make_context("serve", ["model", *words])
        except ConfigError as error:
            return None if "cannot honour" in str(error) else str(error)
        return None

    counts = {"on": [0], "switch": [0], "one": [1], "json": [1], "optional": [0, 1], "many": [1, 2]}
    for names, arity, _ in VLLM_FLAGS:
        if names == ["--config"]:
            continue
        for name in names + [f"--no-{names[0][2:]}"] * (arity == "switch"):
            accepted = [count for count in range(3) if not read(name, *["{}"] * count)]
            assert accepted == counts["many" if name in ALSO_LISTS else arity], name
            assert arity != "json" or not read(f"{name}.key", "1"), name


def test_vllms_defaults_are_accepted_and_change_nothing(capsys):
    words = []
    for (name, *_), arity, default in VLLM_FLAGS:
        if arity == "switch" and default != ["None"]:
            words.append(name if default == ["True"] else f"--no-{name[2:]}")
        elif arity not in ("on", "switch") and default and name != "--model":
            is_left_out = name.startswith(RESTRICTS_ACCESS) and default == ["None"]
            words += [] if is_left_out else [name, *default]
    assert len(words) > 500
    unlimited = {"max-num-queued-reqs": None, "max-num-queued-tokens": None}
    assert dry_run(capsys, *words) == dry_run(capsys) | unlimited


def test_keys_of_structured_outputs_that_are_off_ask_for_nothing():
    off = {"disable_any_whitespace": False, "reasoning_parser": ""}
    assert check_unsupported({"--structured-outputs-config": off}) == []
    with pytest.raises(ConfigError, match="cannot honour --structured-outputs-config"):
        check_unsupported({"--structured-outputs-config": off | {"enable_in_reasoning": True}})


def test_no_flag_is_listed_twice():
    names = [name for group in GROUPS for flag in group.flags for name in (flag.name, flag.alias)]
    assert len(set(filter(None, names))) == len(list(filter(None, names)))


def test_keyword_arguments_are_handled_like_flags(caplog):
    sections = EngineConfig.sections().values()
    check_keyword_options(
        {"seed": 1, "swap_space": 4, "enable_sleep_mode": False, "rope_scaling": None}, sections
    )
    assert [message.split()[0] for message in caplog.messages] == ["swap_space"]
    with pytest.raises(ConfigError, match=r"nnodes other than 1 .* enable_sleep_mode"):
        check_keyword_options({"nnodes": 2, "enable_sleep_mode": True}, sections)
    with pytest.raises(ConfigError, match="did you mean 'seed'"):
        check_keyword_options({"seeds": 1}, sections)
