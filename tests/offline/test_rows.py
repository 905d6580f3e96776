import csv
import io
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmkit.config.batch import RowOptions
from llmkit.errors import LLMKitError, RequestError
from llmkit.offline.formats import BatchLines, CsvRows, PlainLines
from llmkit.offline.requests import RequestBuilder
from llmkit.offline.row_runner import RowOutcome
from llmkit.offline.source import InputFile, InputRow
from llmkit.protocol.openai.requests import CompletionRequest
from llmkit.util.records import Record

USAGE = {"prompt_tokens": 1, "completion_tokens": 2}


def requests(folder, name, content, seed=0, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    source = InputFile(folder / name, options.get("prompt_column", "prompt"))
    maker = RequestBuilder(
        options=RowOptions(**options),
        is_batch=source.is_batch,
        seed=seed,
        has_chat_template=True,
        longest_answer=99,
    )
    return [maker.make(*row) for row in source.rows()]


def reply(*texts):
    choices = [{"text": text, "finish_reason": "stop"} for text in texts]
    return RowOutcome(json.dumps({"choices": choices, "usage": USAGE}).encode())


def row(**fields):
    return InputRow(1, Record(Path("in"), 4, fields))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeff\r\nsame\r\n\r\nsame"),
        ("a.jsonl", '{"prompt": "same", "seed": null}\n{"Prompt": "same", "seed": -1}\n'),
        ("a.json", '[{"prompt": "same"}, {"messages": [{"role": "user", "content": "same"}]}]'),
        ("a.csv", "model;prompt;priority;seed\r\nT;same;high;\r\n;;;\r\nS;same;;".encode("utf-16")),
    ],
)
def test_every_kind_of_file_makes_the_same_requests(tmp_path, name, content):
    clean = requests(tmp_path, "clean.txt", "same\nsame\n")
    assert requests(tmp_path, name, content) == clean
    reseeded = requests(tmp_path, name, content, seed=1)
    assert len({request.seed for request in clean + reseeded}) == 4


def test_a_rows_own_values_beat_the_flags(tmp_path):
    table = (
        "prompt;Temperature;seed;ignore_eos;system;stop\n"
        'a;0,5;9007199254740993;TRUE;mine;"[""x"", ""y""]"\nb;;;;;12\n'
    )
    own, usual = requests(tmp_path, "a.csv", table, temperature=0.9, system="flag")
    assert (own.temperature, own.seed, own.ignore_eos) == (0.5, 2**53 + 1, True)
    assert (own.stop, own.messages[0]["content"]) == (["x", "y"], "mine")
    assert (usual.temperature, usual.stop, usual.messages[0]["content"]) == (0.9, "12", "flag")


def test_text_cells_are_exact_and_other_cells_may_be_padded(tmp_path):
    table = (
        'prompt,system,stop,seed,ignore_eos,top_p\n"  a\n"," b ","\n", 9007199254740993, TRUE , \n'
    )
    [made] = requests(tmp_path, "a.csv", table)
    assert [message["content"] for message in made.messages] == [" b ", "  a\n"]
    assert (made.stop, made.seed, made.ignore_eos, made.top_p) == ("\n", 2**53 + 1, True, None)


def test_a_python_list_is_not_taken_for_one_stop(tmp_path):
    with pytest.raises(LLMKitError, match="line 2: 'stop' looks like a Python list"):
        requests(tmp_path, "a.csv", "prompt;stop\na;['x', 'y']\n")


def test_skipped_titles_are_logged_once(tmp_path, caplog):
    assert len(requests(tmp_path, "a.csv", "My prompts\nid,prompt\n1,a\n")) == 1
    assert caplog.text.count("skipped line 1 as a title") == 1


def test_a_raw_row_runs_until_the_model_or_its_stop_ends_it(tmp_path):
    line = '{"q": " a ", "stop": "\\n", "seed": 1}'
    made = requests(tmp_path, "a.jsonl", line, raw=True, prompt_column="q")
    assert made == [CompletionRequest(prompt=" a ", stop="\n", seed=1, max_tokens=99)]


def test_a_prompt_that_looks_like_a_header_hides_no_line(tmp_path):
    assert len(requests(tmp_path, "a.txt", "first\nDefine these: model, prompt, token\nlast")) == 3


def test_an_open_quote_says_how_far_it_reached(tmp_path):
    (tmp_path / "a.csv").write_text('id,prompt\n1,"a\n2,b\n3,c\n')
    [(_, error)] = InputFile(tmp_path / "a.csv", "prompt").rows()
    assert (error.line, "up to line 4" in error.cause) == (2, True)


def test_a_change_of_the_input_is_noticed(tmp_path):
    (path := tmp_path / "a.txt").write_text("a\n")
    source = InputFile(path, "prompt")
    source.check_unchanged()
    path.write_text("a\nb\n")
    with pytest.raises(LLMKitError, match="changed while"):
        source.check_unchanged()


@given(st.text(' \t\r\n\xa0;,"=+-@\uff1da\0', max_size=12), st.sampled_from(",;\t"))
def test_no_text_becomes_a_formula_whatever_delimiter_the_reader_expects(text, delimiter):
    table = CsvRows([text], ",")
    written = table.header + table.encode(row(**{text: text}), "", reply(text))
    written = written.decode("utf-8-sig")
    assert [len(cells) for cells in csv.reader(io.StringIO(written))] == [10, 10]
    for cells in csv.reader(io.StringIO(written), delimiter=delimiter):
        assert not any(re.match(r"\s*[=+\-@\uff1d]", cell) for cell in cells)


def test_a_table_keeps_numbers_lines_and_columns_of_the_same_name():
    table = CsvRows(["output", "input_output"], ",")
    line = table.encode(row(output="-5", input_output={"a": 1}), "", reply('a, "b"\nc'))
    [read] = csv.DictReader(io.StringIO((table.header + line).decode("utf-8-sig")))
    assert (read["line"], read["output"]) == ("4", 'a, "b"\nc')
    assert (read["input_input_output"], read["input_output"]) == ("-5", '{"a":1}')


def test_a_plain_line_has_the_whole_reply_only_if_it_holds_more():
    one = json.loads(PlainLines().encode(row(id=1), "", reply("a")))
    fixed = {"line": 4, "input": {"id": 1}, "finish_reason": "stop", "error": None}
    assert one == {"output": "a", **fixed, **USAGE}
    two = json.loads(PlainLines().encode(row(), "", reply("a", "b")))
    assert [choice["text"] for choice in two["response"]["choices"]] == ["a", "b"]


@pytest.mark.parametrize("form", [BatchLines(), PlainLines()])
def test_values_that_json_cannot_carry_still_make_a_line(form):
    odd = row(custom_id=["\ud800", float("nan")])
    assert b'["?",null]' in form.encode(odd, "", RowOutcome(error=RequestError("bad \ud800")))
