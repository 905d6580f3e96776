"""Python's literals become JSON, and nothing else does."""

import ast
import json

import pytest

from llmkit.frontend.chat.parsers.python_arguments import MAX_DEPTH, literal_to_json
from tests.support.tool_calls import layout_of, parse, read


@pytest.mark.parametrize(
    "literal",
    [
        r"'\x41\101\0\u00e9\U0001F600\t\'\\'",
        r"r'\d\''",
        "'''it's\n\"so\"'''",
        "'a\\\nb'",
        "['', -1, +2., .5e1, 1_000, None, (), (1,)]",
        "{'a': {1: True}, }",
    ],
)
def test_a_literal_means_what_it_does_in_python(literal):
    _, content, [(_, arguments)], whole = read(f"[say(a={literal})]", layout_of("pythonic"))
    assert (content, whole) == ("", True)
    assert arguments == json.dumps({"a": ast.literal_eval(literal)}, ensure_ascii=False)


@pytest.mark.parametrize(
    "source",
    ["name", "print('a')", "2 ** 8", "1e999", "f'{1}'", r"'\xZZ'", r"'\UFFFFFFFF'", "{1, 2}"],
)
def test_what_is_no_literal_breaks_the_call_off(source):
    _, _, [(name, arguments)], whole = read(f"[say(a={source})]", layout_of("pythonic"))
    assert (name, whole) == ("say", False)
    with pytest.raises(ValueError):
        json.loads(arguments)
    with pytest.raises(ValueError):
        literal_to_json(source)


def test_nesting_and_numbers_are_limited():
    deepest = "[" * MAX_DEPTH + "]" * MAX_DEPTH
    assert literal_to_json(deepest) == deepest
    for source in (f"[{deepest}]", "[" * 5000, "9" * 5000):
        assert not parse([f"[say(a={source})]"], layout_of("pythonic"))[3]
