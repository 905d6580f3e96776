"""Gemma 4's arguments and reasoning. `read` also checks each text split at every character."""

import json
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmkit.frontend.chat.parsers.formats import CALL_FORMATS, REASONING_FORMATS
from llmkit.frontend.chat.parsers.message import ReasoningCounter, ReplyFormat
from tests.support.tool_calls import gemma, layout_of, parse, read

Q = '<|"|>'
CHANNEL = REASONING_FORMATS["gemma4"]
TEXTS = st.lists(
    st.sampled_from([*'a ,:"\\{}[]\n😀', "<", '<|"', '"|>', "<tool_call|>", "<channel|>"]),
    max_size=5,
).map("".join)
TEXTS = TEXTS.filter(lambda text: Q not in text)  # the notation has no way to write it
VALUES = st.recursive(
    TEXTS | st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a:, ", max_size=2), inner),
    max_leaves=8,
)


def reply(parser="gemma4", thinking="undecided", **fields):
    return layout_of(parser, reasoning=CHANNEL, thinking=thinking, **fields)


@settings(max_examples=100, derandomize=True)
@given(value=VALUES)
def test_any_value_reads_back_wherever_the_text_is_split(value):
    text = "<|channel>thought\nHmm.\n<channel|>" + gemma([("wait", {"a": value})])
    whole = reasoning, content, [(_, arguments)], is_whole = read(text, reply())
    assert (reasoning, content, json.loads(arguments), is_whole) == ("Hmm.", "", {"a": value}, True)
    at = len(text) * 3 // 4
    assert parse([text[:at], text[at:]], reply()) == whole


def test_random_output_never_raises_and_whole_calls_are_json():
    random = Random(0)
    pieces = [
        *"{}[](),:=\"'\\ ",
        Q,
        Q,
        "a:",
        "count:",
        "1",
        "1e999",
        "NaN",
        "None",
        "<|",
        "\\ud800",
    ]
    pieces += ["<tool_call|>", "<|tool_call>call:say{", "<|channel>", "thought\n", "<channel|>"]
    for _ in range(1500):
        text = "<|tool_call>call:say{" + "".join(random.choices(pieces, k=random.randrange(12)))
        thinking = random.choice(["open", "undecided"])
        _, _, calls, is_whole = read(text + "}<tool_call|>", reply(thinking=thinking))
        for _, arguments in calls if is_whole else ():
            assert isinstance(json.loads(arguments.encode(), parse_constant=pytest.fail), dict)


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        (f"call:say{{ text : {Q} a\\n{Q} ,\n b: [ 1 , ] , }}", {"text": " a\\n", "b": [1]}),
        (f"call:say{{{Q}a{Q}:1,\"b\": \"x,\\ny\",'c':'z'}}", {"a": 1, "b": "x,\ny", "c": "z"}),
        (f"call:say{{count:{Q}3{Q},loud:{Q}true{Q}}}", {"count": 3, "loud": True}),
        (f"call:say{{count:{Q}many{Q},a:{Q}3{Q}}}", {"count": "many", "a": "3"}),
        ("call:say{text:12,size:1,a:two words}", {"text": "12", "size": "1", "a": "two words"}),
        ("call:say{text:null,a:None,b:True}", {"text": None, "a": None, "b": True}),
        ("call:say{place:{text:12},a[b] c:1}", {"place": {"text": 12}, "a[b] c": 1}),
        (f"call:say(text:{Q}:){Q},count=2)", {"text": ":)", "count": 2}),
        ("call:say{count:1", {"count": 1}),
        ("call:say{count:1}}", {"count": 1}),
        (":say{}", {}),
        ("say{}", {}),
        ("call:say", {}),
    ],
)
def test_deviations_from_the_notation_are_accepted(call, arguments):
    _, content, [(name, found)], is_whole = read(f"<|tool_call>{call}<tool_call|>", reply())
    assert (content, name, json.loads(found), is_whole) == ("", "say", arguments, True)


def test_a_name_and_a_declared_key_may_have_colons():
    schemas = {"web:get": {"properties": {"xml:lang": {}}}}
    text = f"<|tool_call>call:web:get{{xml:lang:{Q}en{Q}}}<tool_call|>"
    calls = read(text, ReplyFormat(calls=CALL_FORMATS["gemma4"], schemas=schemas))[2]
    assert calls == [("web:get", '{"xml:lang": "en"}')]


@pytest.mark.parametrize("broken", ["a}", "a:}", "a:[1}", f"a:b{Q}}}", "a:" + "[" * 2000])
def test_a_broken_call_neither_leaks_nor_swallows_the_next(broken):
    text = f"<|tool_call>call:say{{{broken}<tool_call|>" + gemma([("wait", {})])
    _, content, [_, second], is_whole = read(text, reply())
    assert (content, second, is_whole) == ("", ("wait", "{}"), False)


@pytest.mark.parametrize("parser", ["gemma4", None])
@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("undecided", "<|channel>thought\nthought\na\n<channel|>b", ("thought\na", "b")),
        ("undecided", "<|channel>thought\n<channel|>b", ("", "b")),
        ("undecided", "<|channel>thought<channel|>b", ("", "b")),
        ("undecided", "<|channel>thoughts<channel|>b", ("thoughts", "b")),
        ("undecided", "<|channel>thought", ("", "")),
        ("undecided", "thought\nb", ("", "thought\nb")),
        ("undecided", "a<|channel>thought\n<channel|>b<channel|>", ("", "ab")),
        ("open", "a<channel|>b", ("a", "b")),
        ("open", "<|channel>thought\na<channel|>b", ("a", "b")),
    ],
)
def test_reasoning(parser, thinking, text, expected):
    assert read(text, reply(parser, thinking))[:2] == expected


def test_an_answer_under_a_grammar_keeps_what_looks_like_a_marker():
    assert read('"<channel|>"', reply(None, constrained=True))[1] == '"<channel|>"'


def test_a_call_may_follow_the_reasoning_with_no_end_marker():
    text = "<|channel>thought\nHmm." + gemma([("wait", {})])
    assert read(text, reply()) == ("Hmm.", "", [("wait", "{}")], True)


def test_the_state_after_each_ending_of_the_template():
    ends = [
        "<|turn>model\n",
        "<|channel>thought\n<channel|>",
        "<tool_response|><|channel>thought\n",
    ]
    assert [CHANNEL.state_after(e, "undecided") for e in ends] == ["undecided", "closed", "open"]


def test_the_label_is_not_counted_as_reasoning():
    tokens = ["<|channel>", "thought", "\n", "a", "b", "<channel|>", "c"]
    assert ReasoningCounter(reply(), tokens.__getitem__).add(range(len(tokens))) == 2
