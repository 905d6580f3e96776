"""From options and files to cells, with no server."""

import itertools
import json

import pytest

from llmkit.bench.sweep.command_line import with_flags
from llmkit.bench.sweep.plan import tokens_needed
from llmkit.bench.sweep.settings import builtin_sweeps
from llmkit.errors import ConfigError

CLEAN = """\
model: M
input-len: [128, 1024]
max-concurrency: [1, 8]
serve:
  max-num-seqs: [4, 16]
"""


def comparable(cells):
    return [(cell.record.name, cell.config, cell.command) for cell in cells]


def test_one_line_is_a_grid(plan):
    cells = plan(model="M", input_len="128,1024", output_len="32,256", max_concurrency="1,8,32")
    loads = [
        (c.config.workload.input_len, c.config.workload.output_len, c.config.load.max_concurrency)
        for c in cells
    ]
    assert loads == [(i, o, c) for i in (128, 1024) for o in (32, 256) for c in (1, 8, 32)]
    assert cells[1].record.name == "BENCH--input_len=128-output_len=32-max_concurrency=8"
    assert [cell.config.load.num_prompts for cell in cells[:3]] == [16, 32, 128]
    assert cells[0].record.serve_command[:3] == ["llmkit", "serve", "M"]


def test_a_sweep_file_gives_the_same_cells_as_flags(plan):
    flags = plan(
        model="M", max_concurrency="1,8", input_len="128,1024", serve={"max_num_seqs": "4,16"}
    )
    assert comparable(plan(CLEAN)) == comparable(flags)
    assert flags[-1].command[-2:] == ("--max-num-seqs", "16")


def test_flags_override_the_file(plan):
    cells = plan(CLEAN, input_len="64", serve={"max_num_seqs": 2, "block-size": 32})
    assert [cell.config.workload.input_len for cell in cells] == [64, 64]
    assert cells[0].command[-4:] == ("--max-num-seqs", "2", "--block-size", "32")


def test_each_model_gets_a_server(plan):
    cells = plan("model: [A, B]")
    assert [cell.record.serve_command[2] for cell in cells] == ["A", "B"]


def test_lists_that_are_one_value_make_no_axis(plan):
    [cell] = plan("model: M\ngoodput: [ttft:5, tpot:6]\nmetric-percentiles: [50, 99]\nlabel: a,b")
    assert cell.config.metrics.limits == {"ttft": 5, "tpot": 6}
    assert (cell.config.metrics.percentiles, cell.config.save.label) == ([50, 99], "a,b")


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        "# A title\n---\n" + CLEAN.replace("\n", " \t\n\n"),
        CLEAN.replace("  max", "\tmax"),
        CLEAN.replace(": ", ":\xa0"),
        CLEAN.replace("input-len", "Random_Input_Len").replace("model", "--model"),
        CLEAN.replace("[128, 1024]", "128; 1024").replace("[4, 16]", "4,16"),
        CLEAN.replace("serve:\n  ", "serve."),
        '// A title\n{\n// why\n\t"model":"M", "input_len": [128, 1024],'
        '\n\t"max_concurrency": [1, 8],'
        '\n\t"serve": {"max_num_seqs": [4, 16]},\n}',
    ],
    ids=itertools.count(),
)
def test_encoding_and_formatting_do_not_change_a_sweep_file(plan, saved):
    assert comparable(plan(saved)) == comparable(plan(CLEAN))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "model: M\nmax-concurency: 1",
            "line 2: there is no option .* Did you mean max-concurrency",
        ),
        ("model: M\n\ninput-len: [1, many]", "line 3: --input-len cannot be 'many'"),
        ("model: M\ninput-len: 1\ninput_len: 2", "line 3: --input-len is given twice"),
        ("model: M\nmodel: N", "line 2: 'model' is given twice"),
        ("model: M\ninput-len: []", "line 2: input_len has an empty list"),
        ("model: M\ninput-len: [8, 8]", "line 2: input_len lists a value twice"),
        ("model: M\ninput-len: 1,024", "line 2: .* no thousands separator"),
        ("model: M\ninput-len:", "line 2: input-len has no value"),
        ("model: M\ninput-len: [1, 2\nseed: 1", "line 3: .*from line 2"),
        ("model: M\nnum-runs: [1, 2]", "line 2: --num-runs cannot be"),
        ("model: M\nslo: ttft:500", "line 2: --slo cannot have 'ttft:500'"),
        ("model: M\nserve:\n  max-num-seq: 1", "line 3: there is no option 'max-num-seq'"),
        ("model: M\nserve:\n  max-num-seqs: [1, 0]", "line 3: --max-num-seqs cannot be 0"),
        ("model: M\nresult-dir: x", "line 2: a sweep names its files"),
        ("model: M\nbench-params:\n  a: 1", "line 3: each entry must be an object"),
        ("model: M\nseed: [1, 2]\nbench-params:\n- seed: 3", "line 4: seed is also an axis"),
        ("model: M\nslo: ttft:p99:5\nnum-prompts: 5", "line 3: --num-prompts cannot go with --slo"),
        ("model: M\nchaos: kill\ntemperature: 1", "line 3: --temperature must be 0"),
        ("port: 1\nserve: {a: 1}", "line 2: the server flag a cannot reach"),
        ("version: 2", "line 1: this llmkit reads only version 1"),
        ("My sweep\nmodel: M", "line 2: mapping values are not allowed"),
        ("model: !!python/name:os.system", "line 1: the tag"),
        (b"model: M\nlabel: caf\xe9", "line 2: it is not UTF-8"),
        ("- 1", "line 1: a sweep file maps options to values"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(plan, content, message):
    with pytest.raises(ConfigError, match=f"sweep.yaml, {message}"):
        plan(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a: &a [*a]", "refers to itself"),
        (
            "a0: &a0 [1]\n"
            + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 40)),
            "more than 100,000",
        ),
        (f"model: M\nseed: {list(range(101))}\ninput-len: {list(range(1, 101))}", "10,100 cells"),
        ("input-len: 1", "Give --model"),
        ("model: M\nbench-params: [{seed: 1}, {seed: 1}]", "Two cells would share the folder"),
        ("model: M\ndataset-name: custom\ndataset-path: [custom, gone.jsonl]", "gone.jsonl"),
        ("serve-cmd: server > log", "runs without a shell"),
        ("serve-cmd: server --port 0", "--port cannot be '0'"),
        ("model: M\nbench-cmd: python bench.py", "must begin with `vllm bench serve`"),
    ],
    ids=lambda value: value[:30],
)
def test_a_sweep_that_cannot_work_is_refused(plan, content, message):
    with pytest.raises(ConfigError, match=message):
        plan(content)


def test_paths_are_found_beside_the_file(plan, tmp_path):
    (tmp_path / "mine.jsonl").write_text('{"prompt": "Hello"}\n')
    (tmp_path / "cells.json").write_text('[{"seed": 1}]')
    [cell] = plan(
        "model: M\ndataset-name: custom\ndataset-path: mine.jsonl\nbench-params: cells.json"
    )
    assert (cell.config.workload.dataset_path, cell.config.load.seed) == (
        str(tmp_path / "mine.jsonl"),
        1,
    )


def test_vllms_parameter_files_are_crossed_and_linked(plan, tmp_path):
    serve, bench = tmp_path / "serve.json", tmp_path / "bench.json"
    serve.write_text(
        json.dumps([{"max_num_seqs": 8}, {"max_num_seqs": 32, "enforce_eager": False}])
    )
    small = {"max_concurrency": 8, "random_input_len": 64, "extra_body.top_k": 1}
    bench.write_text(json.dumps({"small": small, "../large": {"max-concurrency": 32}}))
    options = {
        "target": "serve",
        "serve_cmd": "vllm serve M --max_num_seqs=1 --enforce-eager --port 8123",
        "bench_cmd": "vllm bench serve --model M \\\n --max-concurrency 1 --goodput ttft:1 tpot:2",
        "serve_params": str(serve),
        "bench_params": str(bench),
    }
    assert len(plan(**options)) == 4
    first, second = plan(**options, link_vars="max_num_seqs=max_concurrency")
    assert first.record.name == "SERVE--max_num_seqs=8-BENCH--small"
    assert second.record.name == "SERVE--max_num_seqs=32-enforce_eager=False-BENCH--___large"
    assert (
        " ".join(second.command) == "vllm serve M --max-num-seqs 32 --no-enforce-eager --port 8123"
    )
    assert (first.url, first.config.load.count) == ("http://127.0.0.1:8123", 1000)
    assert (first.config.workload.input_len, first.config.request.extra_body) == (64, {"top_k": 1})


@pytest.mark.parametrize(
    ("command", "flags", "expected"),
    [
        ("s -tp 2 --x", {"tensor_parallel_size": 4}, "s --tensor-parallel-size 4 --x"),
        ("s --name a b --x", {"name": ["c", "d"]}, "s --name c d --x"),
        ("s --no-cache M", {"cache": True}, "s --cache M"),
        ("s -np 4 -c 1", {"-np": 8, "-c": None}, "s -np 8"),
        ("s", {"a_b.c_d": False, "json": {"k": 1}}, 's --a-b.c_d=false --json {"k":1}'),
    ],
)
def test_server_flags_replace_or_extend_the_command(command, flags, expected):
    assert with_flags(command.split(), flags) == expected.split()


def test_the_longest_request_decides_what_fits(plan):
    [cell] = plan(
        model="M", input_len="100", output_len="10", random_range_ratio="0.5", random_prefix_len="7"
    )
    assert tokens_needed(cell) == 7 + 150 + 15


@pytest.mark.parametrize("name", builtin_sweeps())
def test_every_builtin_sweep_can_be_planned(plan, name):
    assert plan(target=name, model="M")


def test_the_burst_is_500_chats_at_once_after_idling(plan):
    settings = builtin_sweeps()["burst"].read_text()
    [cell] = plan(target="burst", model="M")
    load = cell.config.load
    assert cell.config.is_chat and "idle: 60" in settings
    assert (load.count, load.has_rate, load.max_concurrency) == (500, False, None)
