"""`--config`, and the flags that vLLM has and llmkit lacks."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from llmkit import ConfigError
from llmkit.cli import logs
from llmkit.cli.engine_command import EngineCommand
from llmkit.cli.options import with_options
from llmkit.cli.serve import serve
from llmkit.config.engine import EngineConfig
from llmkit.config.frontend import FrontendConfig
from llmkit.config.options import as_flags, build_section
from llmkit.config.server import AccessConfig, LogConfig, ServerConfig
from llmkit.config.vllm_flags import BY_NAME

SECTIONS = (
    ServerConfig,
    AccessConfig,
    LogConfig,
    FrontendConfig,
    *EngineConfig.sections().values(),
)
FILE = """\
model: org/name
served-model-name: [3.10, no]
max_model_len: 4k
enable-prefix-caching: false
enforce-eager: true
override-generation-config:
  temperature: 0.5
swap-space: 4
"""
FLAGS = """org/name --served-model-name 3.10 no --max-model-len 4k --no-enable-prefix-caching
--enforce-eager --override-generation-config.temperature 0.5 --swap-space 4"""

_app = typer.Typer()
_seen = []
_app.command(cls=EngineCommand)(with_options(*SECTIONS)(lambda options: _seen.append(options)))
_command = typer.main.get_command(_app)


def parse(line):
    """The options, and the notices."""
    _command.main(shlex.split(line) if isinstance(line, str) else line, standalone_mode=False)
    notices = logs._early_notices[:]
    logs._early_notices.clear()
    return _seen.pop(), notices


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "serve.yaml").write_bytes(text.encode(encoding))
        return f"--config {tmp_path}/serve.yaml"

    return write


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (FILE, "utf-8"),
        (FILE.replace("\n", " \r\n"), "utf-16"),
        (FILE.replace("  ", "\t"), "utf-8-sig"),
        (FILE.replace("max_model_len", "Max Model Len"), "utf-8"),
    ],
    ids=["plain", "windows", "tabs", "case"],
)
def test_a_config_file_is_equivalent_to_its_flags(config, text, encoding):
    assert parse(config(text, encoding)) == parse(FLAGS)


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ('{\n// "port": 8000,\n"dtype": "half"\n// the end\n}', "--dtype half"),
        ('{"api-key": [\n  // "old",\n  "new"\n]}', "--api-key new"),
        ("dtype: half\xa0\n", "--dtype half"),
        ("served-model-name: x\n  \xa0\n", "--served-model-name x"),
        ("hf-overrides:\n  a:\xa01\n", "--hf-overrides.a 1"),
        ("hf-overrides.a: []\nhf-overrides.b: null\n", "--hf-overrides.a [] --hf-overrides.b null"),
    ],
)
def test_comments_and_pasted_spaces_are_no_part_of_a_value(config, text, flags):
    assert parse(f"m {config(text)}") == parse(f"m {flags}")


def test_the_command_line_overrides_the_file(config):
    line = f"other {config(FILE)} --served-model-name a --enable_prefix_caching --swap-space 0"
    options, notices = parse(line)
    assert (options["model"], options["served_model_name"], notices) == ("other", ["a"], [])
    assert (options["enable_prefix_caching"], options["max_model_len"]) == (True, "4k")
    assert parse(f"{config(FILE)} --model other")[0]["model"] == "other"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("model: a\nmax-modle-len: 5", r"line 2: .*Did you mean --max-model-len"),
        ("port: 1\nport: 2", "line 2: 'port' is given twice"),
        ("max-num-seqs: 1\nmax_num_seqs: 2", "line 2: 'max_num_seqs' is given twice"),
        ("port: [1, 2]", "line 1: --port takes one value"),
        ("enforce-eager: maybe", "line 1: --enforce-eager takes true or false"),
        ("config: other.yaml", "no option --config"),
        ("max-num: 1", "line 1: --max-num could be any of .*--max-num-seqs"),
        ("api-k:", "line 1: --api-key has no value"),
        ("- a\n- b", "must map flag names"),
        ("# nothing", "is empty"),
        ('api-key: "hunter2', r"line \d"),
        ("model: !!python/object/apply:os.getcwd []", "is not supported"),
        ("model: !!binary YQ==", "is not supported"),
        ('model: "\\ud83d"', "line 1: an escape stands for half of a character"),
        ("a:\n  b: 1\nc:\n\td: 2", "line 4: .* Indent with spaces only"),
        ("model: a\nnnodes: 2", "cannot honour --nnodes"),
    ],
)
def test_mistakes_in_a_file(config, text, complaint):
    with pytest.raises(ConfigError, match=complaint) as raised:
        parse(config(text))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("empty", ["", " null", " ~", " []", " # unset"])
@pytest.mark.parametrize("key", ["api-key", "API_KEY", "ssl-certfile", "ssl-cert-reqs", "uds"])
def test_an_option_that_restricts_access_needs_a_value(config, key, empty):
    with pytest.raises(ConfigError, match=r"line 2: --\S+ has no value.*variable unset"):
        parse(config(f"model: a\n{key}:{empty}\n"))


def test_the_command_line_may_give_the_key_that_the_file_lacks(config):
    assert parse(config("api-key:") + " a --api-key k") == ({"model": "a", "api_key": ["k"]}, [])


def test_any_other_option_without_a_value_gets_a_notice(config):
    options, [notice] = parse(config("model: a\nrevision:"))
    assert options == {"model": "a"}
    assert notice.endswith("line 2: --revision has no value, so its default is used.")


@pytest.mark.parametrize("text", ['api-key: ""', 'api-key: [k, " "]', 'ssl-certfile: ""'])
def test_an_empty_key_or_certificate_is_refused(config, text):
    options, _ = parse(config(text) + " a")
    with pytest.raises(ConfigError, match=r"is empty|cannot be ''"):
        build_section(AccessConfig, options)


def test_an_empty_list_of_keys_is_refused():
    with pytest.raises(ConfigError, match="has no key"):
        AccessConfig(api_key=[])


def test_an_empty_key_variable_is_refused_unless_the_flag_overrides_it(monkeypatch):
    started = []
    monkeypatch.setenv("VLLM_API_KEY", "")
    monkeypatch.setattr("llmkit.cli.serve.configure_logging", lambda *_, **__: None)
    monkeypatch.setattr("llmkit.server.lifecycle.run_server", lambda *args: started.append(args))
    with pytest.raises(ConfigError, match="VLLM_API_KEY is empty"):
        serve.__wrapped__({"model": "a"})
    serve.__wrapped__({"model": "a", "api_key": ["k"]})
    assert [setup.access.api_key for _, _, setup, _ in started] == [["k"]]


@pytest.mark.parametrize("other", ["", "port:\xa01\t\n"], ids=["valid", "needs repair"])
def test_a_block_scalar_keeps_its_white_space(config, other):
    options, _ = parse(config(f"{other}chat-template: |-\n  a:\xa0b\t\n  // c \nmodel: a\n"))
    assert options["chat_template"] == "a:\xa0b\t\n// c "


TEXTS = st.text(" \t\r\n\xa0\"'#:-=/{[a1é\U0001f600", max_size=10)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    text=TEXTS,
    inner=st.dictionaries(TEXTS, TEXTS | st.floats(allow_nan=False) | st.integers(-9, 9)),
    style=st.sampled_from([None, "|", ">", "'", '"']),
    flow=st.booleans(),
)
def test_what_yaml_dump_writes_is_read_back_exactly(tmp_path_factory, text, inner, style, flow):
    values = {"model": "a", "chat_template": text, "default_chat_template_kwargs": inner}
    dumped = yaml.dump(values, default_style=style, default_flow_style=flow, allow_unicode=True)
    # Around an unquoted value, a no-break space counts as a space.
    assume(style or not re.search(r"^ *\w+:\xa0|\xa0$", dumped, re.MULTILINE))
    (path := tmp_path_factory.getbasetemp() / "dumped.yaml").write_bytes(dumped.encode())
    assert parse(["--config", str(path)]) == (values, [])


def test_nested_numbers_are_those_that_yaml_versions_agree_on(config):
    text = "default-chat-template-kwargs: {a: [.5, +1, 1e-5, 0x10, !!str 5, '5', 010, 1:30]}"
    found = parse(config(text) + " a")[0]["default_chat_template_kwargs"]["a"]
    assert found == [0.5, 1, 1e-5, 16, "5", "5", "010", "1:30"]


def test_no_op_values_of_unsupported_flags_are_accepted_silently():
    line = """a -dcp 1 -dpl=1 --no-calculate-kv-scales --data-parallel-backend mp
    --no-enable-sleep-mode --cpu-offload-gb 0.0
    --task generate --disable-log-requests --kv-events-config {}"""
    assert parse(line) == ({"model": "a"}, [])


def test_flags_that_only_tune_get_a_notice_each():
    line = """--disable_custom_all_reduce a -O3 --gdn-prefill-backend triton -cc.mode=0
    --compilation-config 3 --cuda-graph-sizes 1 2 --structured-outputs-config.backend xgrammar"""
    options, notices = parse(line)
    assert options == {"model": "a"}
    assert [notice.partition(" has no effect: ")[0] for notice in notices] == [
        "--disable-custom-all-reduce",
        "--optimization-level",
        "--gdn-prefill-backend",
        "--compilation-config",
        "--cuda-graph-sizes",
        "--structured-outputs-config",
    ]


def test_all_refusals_come_in_one_message_without_their_values():
    line = """a -dcp 2 --enable-sleep-mode --logits-processors a b --data-parallel-backend ray
    --kv-events-config.publisher.url redis://:hunter2@cache --swap-space 4"""
    with pytest.raises(ConfigError) as raised:
        parse(line)
    names = [
        "decode-context-parallel-size other than 1",
        "enable-sleep-mode",
        "logits-processors",
        "kv-events",
    ]
    assert all(f"--{name}" in str(raised.value) for name in [*names, "data-parallel-backend"])
    assert not any(word in str(raised.value) for word in ("hunter2", "swap-space", "\n"))


def test_a_supported_option_overrides_the_table_of_unsupported_flags():
    assert "--disable-log-stats" in BY_NAME
    assert parse("a --disable-log-stats") == ({"model": "a", "disable_log_stats": True}, [])


def test_a_unique_prefix_is_its_flag(config):
    expected = parse("a --tensor-parallel-size 2 --no-enforce-eager --swap-space 4")
    assert parse("a --tensor-parallel 2 --no-enforce --swap 4") == expected
    assert parse("a " + config("tensor_parallel: 2\nenforce: false\nswap: 4")) == expected


def test_a_whole_name_is_never_a_prefix():
    assert parse("a --tokenizer b") == ({"model": "a", "tokenizer": "b"}, [])


def test_an_ambiguous_prefix_lists_its_flags_and_not_its_value():
    with pytest.raises(ConfigError) as raised:
        parse("a --api=hunter2")
    assert str(raised.value) == "--api could be any of --api-key, --api-server-count."


def test_none_on_the_command_line_overrides_the_file(config):
    line = config("quantization: int8\nhf-token: true") + " a --quantization None"
    assert parse(line) == ({"model": "a"}, [])


def test_a_bare_hub_token_flag_means_the_saved_login():
    assert parse("a --hf-token --seed 1") == ({"model": "a", "seed": "1"}, [])
    assert parse("a --hf-token abc")[0]["hf_token"] == "abc"


def test_a_stray_word_is_not_quoted():
    with pytest.raises(ConfigError, match=r"^The word after --api-key belongs to no flag\. See"):
        parse("a --api-key=one hunter2")


@given(
    names=st.lists(st.text(min_size=1), max_size=3),
    patch=st.dictionaries(st.text(max_size=3), st.integers(-5, 5) | st.text(), max_size=2),
    switch=st.booleans(),
    attached=st.booleans(),
)
def test_a_section_round_trips_through_its_flags(names, patch, switch, attached):
    sections = [
        ServerConfig(served_model_name=names, enable_request_id_headers=switch, port=1),
        FrontendConfig(override_generation_config=patch),
    ]
    words = [word for section in sections for word in as_flags(section, attached=attached)]
    options, _ = parse(["a", *words])
    assert [build_section(type(section), options) for section in sections] == sections


def test_origins_may_be_vllms_json_list():
    origins = ["https://a.example", "https://b.example"]
    for words in (origins, [json.dumps(origins)]):
        options, _ = parse(["a", "--allowed-origins", *words])
        assert build_section(AccessConfig, options).allowed_origins == origins


def test_the_example_deployment_has_flags_that_exist():
    folder = Path(__file__).parents[2] / "deploy"
    _, _, *entry = json.loads((folder / "Dockerfile").read_text().rpartition("ENTRYPOINT")[2])
    _, deployment, _ = yaml.safe_load_all((folder / "kubernetes.yaml").read_text())
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    options, notices = parse(entry + container["args"])
    assert (options["host"], notices) == ("0.0.0.0", [])
    assert options["dump_dir"] in [mount["mountPath"] for mount in container["volumeMounts"]]
