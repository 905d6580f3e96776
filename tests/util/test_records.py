import csv
import gzip
import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmkit.util import records
from llmkit.util.records import Record, RecordError, read_records, scan_records
from llmkit.util.text import decode_text

ROWS = [("Hello, world", 5), ('Say "héllo"; then\nstop', 1024), ("三", 7)]
OBJECTS = [{"prompt": text, "output_tokens": count} for text, count in ROWS]
JSONL = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in OBJECTS)


def table(delimiter=",", header=("prompt", "output_tokens"), rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def write(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path):
    found = read_records(path, ["prompt"], text_field="prompt")
    return [(each.text("prompt"), each.integer("output_tokens", 1, 9999)) for each in found]


SAVED = {
    "jsonl": ("a.jsonl", JSONL),
    "no last newline": ("a.jsonl", JSONL.rstrip()),
    "blank lines": ("a.jsonl", "\n" + JSONL.replace("\n", "\n  \n")),
    "joined, each with a BOM": ("a.jsonl", "\ufeff" + JSONL.replace("}\n", "}\n\ufeff")),
    "keys in another case": ("a.jsonl", JSONL.replace("output_tokens", "Output Tokens")),
    "jsonl named txt": ("a.txt", JSONL),
    "array": ("a.json", json.dumps(OBJECTS)),
    "indented array named jsonl": ("a.jsonl", json.dumps(OBJECTS, indent=2)),
    "indented objects": ("a.jsonl", "\n".join(json.dumps(each, indent=2) for each in OBJECTS)),
    "csv": ("a.csv", table()),
    "semicolons": ("a.CSV", table(";")),
    "tabs named txt": ("a.txt", table("\t")),
    "header case": ("a.csv", table(header=(" PROMPT", "Output Tokens "))),
    "title rows": ("a.csv", "sep=;\nMy prompts, May;\n\n" + table(";")),
    "empty rows": ("a.csv", table() + ",\n\n,\n"),
    "pandas index": ("a.csv", table(",", ("", "prompt", "output_tokens"), [(0, *r) for r in ROWS])),
    "spreadsheet numbers": ("a.csv", table().replace("1024", '"1,024"').replace(",5", ",5.0")),
}
ENCODED = {
    "plain": str.encode,
    "BOM and CRLF": lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.lstrip("\ufeff").encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, saved):
    name, text = SAVED[saved]
    for how, encode in ENCODED.items():
        # A line break in a quoted cell is exact, so it is the one that the file was saved with.
        in_cell = {"BOM and CRLF": "\r\n", "CR": "\r"}.get(how, "\n") if "{" not in text else "\n"
        expected = [(prompt.replace("\n", in_cell), count) for prompt, count in ROWS]
        assert read(write(tmp_path, name, encode(text))) == expected, how


def scan(folder, name, content):
    """The fields of each record, and the warnings."""
    path, warnings = write(folder, name, content), []
    found = read_records(path, ["prompt"], text_field="prompt", warn=warnings.append)
    return [each.fields for each in found], " ".join(warnings)


CELLS = st.text(" \t\r\n\"',;|\\a\xa0\ufeff\x1a\x1f\x85\u2028é三", max_size=6)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    rows=st.lists(st.tuples(CELLS, st.just("id"), CELLS), min_size=1, max_size=4),
    saved=st.sampled_from([",csv", ";csv", "|csv", "\ttsv", "\ttxt"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_the_csv_module_writes_is_read_back_exactly(
    tmp_path_factory, rows, saved, quoting, encoding
):
    names, text = ("prompt", "n", "stop"), io.StringIO()
    csv.writer(text, delimiter=saved[0], quoting=quoting).writerows([names, *rows])
    found = scan(tmp_path_factory.getbasetemp(), f"a.{saved[1:]}", text.getvalue().encode(encoding))
    assert found == ([dict(zip(names, row, strict=True)) for row in rows], "")


@pytest.mark.parametrize(
    ("content", "cells"),
    [
        ('prompt,stop\n"  indented","\n"\n', ["  indented", "\n"]),
        ("prompt,stop\n  indented, \n", ["  indented", " "]),
        ('prompt,stop\na, "b, c" \n', ["a", "b, c"]),
        ('prompt, stop\n a , " b "\n', ["a", " b "]),
        ('prompt\n"  a\r\n"\n', ["  a\r\n"]),
        ("topic,prompt\nTotal,Add these up\n", ["Total", "Add these up"]),
    ],
)
def test_cells_are_trimmed_only_if_unquoted_and_under_a_padded_header(tmp_path, content, cells):
    [fields], _ = scan(tmp_path, "a.csv", content)
    assert list(fields.values()) == cells


@pytest.mark.parametrize(
    "content",
    [
        "One\nTwo\nDefine this word:\tprompt\nFour",
        "One\nTwo\nDefine this word:\tprompt",
        "One\nprompt\tis a noun\nThree",
        "Define model, prompt, token\nHello, world\nThree",
        "Define model, prompt",
        "prompt\nTwo",
        "id\tquestion\n1\tWhy?",
        '{"a": 1} means what?\nTwo',
        '{"prompt": "a"} means what?',
        '{"a": 1} means what?\nTwo\n{"prompt": "Three"}\nFour',
        pytest.param('{"Is this JSON?' + "\nAnother line" * 8000, id="an open quote"),
        '{"a": 1}\nWhat does that mean?',
        '[{"a": 1}] is a list of what?\n{"b": 2}',
        'Is this valid?\n{"prompt": "a"}',
    ],
)
def test_text_that_resembles_another_format_is_all_prompts_with_a_warning(tmp_path, content):
    found, warnings = scan(tmp_path, "a.txt", content)
    assert found == [{"prompt": line} for line in content.split("\n")]
    assert "Every line of" in warnings


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.lists(st.sampled_from(["prompt", "a", "\t", ",", " ", '{"a": 1}']), min_size=1)))
def test_no_line_of_a_text_file_is_dropped_silently(tmp_path_factory, pieces):
    lines = [line for line in map("".join, pieces) if line.strip(" \t,")]
    path, warnings = write(tmp_path_factory.getbasetemp(), "a.txt", "\n".join(lines)), []
    try:
        found = list(scan_records(path, ["prompt"], text_field="prompt", warn=warnings.append))
    except RecordError:
        return
    unread = set(range(1, len(lines) + 1)) - {each.line for each in found}
    is_header = unread == {1} and "prompt" in lines[0]
    assert not unread or is_header or any("skipped" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("content", "prompts", "warning"),
    [
        ("My list\t\nMay\t\n\t\nid\tprompt\n1\ta\n", ["a"], "skipped lines 1 to 2 as a title"),
        ("prompt\tseed\na\nb\nc\t1\n", ["a", "b", "c"], ""),
        ("prompt\tseed\n" + "a" * 70_000 + "\t1\n", ["a" * 70_000], ""),
        ("id,prompt\n1,a\n", ["a"], "is read as a table"),
        ("id\tprompt\n1\ta\n\ufeffid\tprompt\n2\tb\n", ["a", "b"], "line 3 repeats the header"),
        (json.dumps([{"prompt": "a" * 70_000}]), ["a" * 70_000], ""),
    ],
    ids=["titles", "short rows", "a long row", "commas", "joined", "a long array"],
)
def test_a_table_or_json_named_txt_is_read_as_one(tmp_path, content, prompts, warning):
    found, warnings = scan(tmp_path, "a.txt", content)
    assert [fields["prompt"] for fields in found] == prompts
    assert warning in warnings if warning else not warnings


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "One, two\r\n\r\n[three] {four}\n", ["One, two", "[three] {four}"]),
        ("a.csv", 'prompt\nOne, two\n"Three\nfour"\n', ["One, two", "Three\nfour"]),
        ("a.json", '["One", "Two"]', ["One", "Two"]),
    ],
)
def test_bare_texts_become_the_text_field(tmp_path, name, content, texts):
    found = read_records(write(tmp_path, name, content), ["prompt"], text_field="prompt")
    assert [each.text("prompt") for each in found] == texts


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": \n', "line 5: not JSON"),
        ("a.jsonl", JSONL + "12\n", "line 4: expected a JSON object, not 12"),
        ("a.jsonl", '{"promt": "a"}', "line 1: 'prompt' is missing"),
        ("a.jsonl", '{"prompt": 3}', "line 1: 'prompt' must be text"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "line 1: 'prompt' holds half of a character"),
        ("a.jsonl", '{"prompt": "a", "output_tokens": true}', "whole number from 1 to 9999"),
        ("a.jsonl", '{"prompt": "a", "output_tokens": NaN}', "whole number from 1 to 9999"),
        ("a.jsonl", '{"prompt": ' + "[" * 100_000, "line 1: the JSON is nested too deeply"),
        ("a.json", json.dumps(OBJECTS, indent=1)[:-2], "line 13: the file ends before its array"),
        ("a.json", json.dumps(OBJECTS, indent=1).replace("1024", "x"), "line 8: not JSON"),
        ("a.csv", "question,n\na,1\n", "line 1: no header row has 'prompt'"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 1: two columns are named"),
        ("a.csv", table() + "a, b,3\n", "line 6: there are more cells than columns"),
        ("a.csv", table() + '"a,3\nb,4\n', "line 6: a quote is not closed"),
        ("a.csv", table() + "a,1.000\n", "line 6: 'output_tokens' is \"1.000\", which is ambig"),
        ("a.csv", table() + "Total,1036\n", "line 6: this is a spreadsheet's row of totals"),
        ("a.csv", table() + "a,2.5\n", "line 6: 'output_tokens' must be a whole number"),
        ("a.csv", "prompt,output_tokens\ncafé,1".encode("cp1252"), "line 2: there is a NUL, or"),
        ("a.csv", "prompt,café\na,1".encode("cp1252"), "line 1: there is a NUL, or"),
        ("a.txt", '{"prompt": "a"\n{"prompt": "b"}', "line 1: not JSON"),
        (
            "a.json",
            json.dumps(OBJECTS, indent=1).replace("1024", "x").replace("\n", "\r"),
            "line 8",
        ),
        ("a.xlsx", b"PK\x03\x04rest", "it is a workbook"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "it cannot be read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_names_the_file_the_line_and_the_cause(tmp_path, name, content, complaint):
    path = write(tmp_path, name, content)
    with pytest.raises(RecordError) as raised:
        read(path)
    assert str(raised.value).startswith(str(path))
    assert complaint in str(raised.value)


@pytest.mark.parametrize(
    ("name", "content", "kinds"),
    [
        ("a.jsonl", b'oops\n{"prompt":"a"}\n\n"\xff"\n{"prompt":"b"}', [-1, 2, -4, 5]),
        ("a.csv", b'prompt,n\n"a\nb",1\n"c"d,2\ne,1,2\nf,3', [2, -4, -5, 6]),
    ],
)
def test_a_scan_goes_on_after_a_bad_line(tmp_path, name, content, kinds):
    found = scan_records(write(tmp_path, name, content), ["prompt"])
    assert [each.line if isinstance(each, Record) else -each.line for each in found] == kinds


@settings(max_examples=40)
@given(st.lists(st.dictionaries(st.text(), st.text() | st.floats(allow_nan=False))), st.booleans())
def test_an_array_reads_the_same_wherever_the_buffer_ends(tmp_path_factory, objects, indented):
    text = json.dumps(objects, indent=1 if indented else None)
    path = write(tmp_path_factory.getbasetemp(), "array.json", text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records.files, "_CHUNK", 3)
        assert [each.fields for each in read_records(path, ["prompt"])] == objects


@given(st.binary() | st.text('[]{}",;:\n a1\\').map(str.encode), st.sampled_from(["csv", "json"]))
def test_any_bytes_give_records_or_a_clear_error(tmp_path_factory, data, suffix):
    path = write(tmp_path_factory.getbasetemp(), f"any.{suffix}", data)
    try:
        found = list(scan_records(path, ["a"], text_field="a"))
    except RecordError as error:
        assert str(path) in str(error)
    else:
        assert [each.line for each in found] == sorted(each.line for each in found)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    row = {"prompt": "word " * 2000}
    parts = {"a.json": json.dumps([row] * 800), "a.jsonl": f"{json.dumps(row)}\n" * 800}
    path = write(tmp_path, name, parts.get(name) or "prompt\n" + f"{row['prompt']}\n" * 800)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_records(path, ["prompt"])) == 800
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


@settings(derandomize=True, deadline=None)
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_unicode_text_is_decoded_exactly(text, encoding):
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize(
    "data",
    ["a\ncafé".encode("cp1252"), b"\xef\xbb\xbfa\n\xe9", "\u010a\nb".encode("utf-16")[:-1]],
)
def test_bytes_that_do_not_decode_are_refused_with_their_line(data):
    with pytest.raises(ValueError, match=r"^line 2: it is not UTF-8"):
        decode_text(data)
