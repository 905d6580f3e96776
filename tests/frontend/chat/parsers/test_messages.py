import itertools
import json
from random import Random
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmkit.config.frontend import ReasoningParserName, ToolCallParserName
from llmkit.frontend.chat.call_ids import next_call_number
from llmkit.frontend.chat.parsers.formats import CALL_FORMATS, REASONING_FORMATS
from llmkit.frontend.chat.parsers.message import MessageParser, ReasoningCounter
from tests.support.tool_calls import (
    FORMATS,
    dumps,
    each_format,
    glm,
    hermes,
    kimi,
    layout_of,
    minimax,
    parse,
    qwen,
    read,
)

TEXTS = st.text('ab1 \n"\\{}[]<>/é😀', max_size=8)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": TEXTS,
        "count": st.integers(-9, 99),
        "loud": st.booleans(),
        "note": st.sampled_from([None, "12", "true"]),
        "place": st.dictionaries(TEXTS, TEXTS | st.lists(st.none(), max_size=1), max_size=2),
        "size": st.just("1"),
    },
)
CALLS = st.lists(
    st.tuples(st.just("say"), ARGUMENTS) | st.just(("wait", {})), min_size=1, max_size=3
)


@each_format
@settings(max_examples=25, derandomize=True)
@given(calls=CALLS, lead=st.sampled_from(["", "One moment."]))
def test_calls_read_back_as_they_were_written(parser, write, calls, lead):
    text = f"<think>\nHmm.\n</think>\n\n{lead}\n{write(calls)}\n"
    reasoning, content, found, whole = read(text, layout_of(parser, thinking="undecided"))
    assert (reasoning, content, whole) == ("Hmm.", lead, True)
    assert [(name, json.loads(arguments)) for name, arguments in found] == calls


@each_format
def test_a_call_that_is_cut_anywhere_is_content_or_a_beginning_of_itself(parser, write):
    text = write([("say", {"text": 'a"b', "count": 12})])
    [(_, arguments)] = read(text, layout_of(parser))[2]
    for end in range(len(text)):
        _, content, calls, whole = read(text[:end], layout_of(parser))
        if calls:
            assert (content, calls[0][0]) == ("", "say")
            assert calls[0][1] == arguments or not whole
            assert arguments.startswith(calls[0][1])
        else:
            assert content == text[:end].replace("<|python_tag|>", "")


@each_format
def test_where_damaged_text_is_cut_makes_no_difference(parser, write):
    random = Random(0)
    sample = "<think>\na\n</think>\n\nb " + write(
        [("say", {"text": "x\n", "count": 1}), ("wait", {})]
    )
    for _ in range(200):
        text = sample
        for _ in range(random.randrange(4)):  # replace a span with another span, or with nothing
            at, source = random.randrange(len(text) + 1), random.randrange(len(sample))
            patch = sample[source : source + random.choice([0, 1, 12, 30])]
            text = text[:at] + patch + text[at + random.choice([0, 1, 12, 999]) :]
        reply_format = layout_of(
            parser,
            thinking=random.choice(["open", "closed", "undecided"]),
            **{
                flag: random.random() < 0.5
                for flag in ("parallel", "constrained", "calls_come_first")
            },
        )
        cuts = [0, *sorted(random.choices(range(len(text) + 1), k=8)), len(text)]
        assert parse([text[a:b] for a, b in itertools.pairwise(cuts)], reply_format) == read(
            text, reply_format
        )


@each_format
def test_a_long_string_is_passed_on_before_it_ends(parser, write):
    text = write([("say", {"text": "first second"})])
    [piece] = MessageParser(layout_of(parser)).add(text.partition("second")[0]).calls
    assert (piece.name, piece.arguments) == ("say", '{"text": "first ')


@each_format
def test_without_parallel_calls_only_the_first_is_kept(parser, write):
    text = write([("wait", {}), ("say", {"count": 1})])
    assert read(text, layout_of(parser, parallel=False)) == ("", "", [("wait", "{}")], True)


@pytest.mark.parametrize(
    ("parser", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "say"}</tool_call>', {"a": 1}),
        ("hermes", r'<tool_call>{"name": "say", "arguments": "{\"a\": 1}"}</tool_call>', {"a": 1}),
        ("hermes", '<tool_call>{"name": "say"}', {}),
        ("hermes", hermes([("say", {"a": "</tool_call>"})]), {"a": "</tool_call>"}),
        ("llama3_json", '{"type": "function", "name": "say", "arguments": {}}', {}),
        ("mistral", '[TOOL_CALLS] say{"a": 1}', {"a": 1}),
        ("qwen3_xml", "<function=say><parameter=count>1</parameter></function>", {"count": 1}),
        ("qwen3_xml", "<function=say>\n<parameter=text>\na\n</function>", {"text": "a"}),
        ("qwen3_xml", qwen([("say", {"count": "many"})]), {"count": "many"}),
        ("qwen3_xml", qwen([("say", {"count": "NaN"})]), {"count": "NaN"}),
        ("qwen3_xml", qwen([("say", {"place": "{'a': None}"})]), {"place": {"a": None}}),
        ("glm45", glm([("say", {"undeclared": [1]})]), {"undeclared": [1]}),
        ("mistral", '[TOOL_CALLS]{"name": "say", "arguments": {"a": 1}}', {"a": 1}),
        ("kimi_k2", kimi([("say", {})]).replace("functions.", "").replace("{}", ""), {}),
        ("kimi_k2", kimi([("say", {"a": 1})]).replace("|>", "|> "), {"a": 1}),
        ("kimi_k2", kimi([("say", {})]).removeprefix("<|tool_calls_section_begin|>"), {}),
        ("minimax_m2", minimax([("say", {"count": 1})]).replace('"', "'"), {"count": 1}),
        (
            "minimax_m2",
            "<invoke name=say><parameter name=text>1</parameter></invoke>",
            {"text": "1"},
        ),
        ("pythonic", "[\n  say( a = (1, true,), ),\n]", {"a": [1, True]}),
    ],
)
def test_common_deviations_from_a_format_are_accepted(parser, text, arguments):
    _, content, [(name, found)], whole = read(text, layout_of(parser))
    assert (content, name, json.loads(found), whole) == ("", "say", arguments, True)


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", " Write <tool_call> and then </tool_call>.\n"),
        ("hermes", '<tool_call>{"name": 5, "arguments": {}}</tool_call>'),
        ("llama3_json", '{"name": "Ada", "parameters": {}} and {"name": "say"} and f() { x; }'),
        ("mistral", "[TOOL_CALLS] is a marker {here}"),
        ("qwen3_coder", "<tool_call>\nsay\n</tool_call> <function=other>"),
        ("glm45", "<tool_call>not a name</tool_call>"),
        ("kimi_k2", kimi([("say", {})]).replace("functions.say:0", "call_1")),
        ("minimax_m2", '<invoke name="other"></invoke>'),
        ("pythonic", "[1, 2] [other(a=1)] [say(hello)](link) say(a=1) [say"),
    ],
)
def test_what_is_no_call_stays_content(parser, text):
    assert read(text, layout_of(parser)) == ("", text, [], False)


def test_a_broken_call_does_not_swallow_the_next():
    text = '<tool_call>{"name": "say", "arguments": {"a": [1</tool_call>' + hermes([("wait", {})])
    assert read(text, layout_of("hermes"))[1:] == ("", [("say", '{"a": [1'), ("wait", "{}")], False)


@pytest.mark.parametrize("parser", ["hermes", "llama3_json"])
def test_an_answer_that_is_json_may_hold_what_looks_like_a_call(parser):
    text = dumps({"a": "<tool_call>", "b": {"name": "wait", "parameters": {}}})
    assert read(text, layout_of(parser, calls_come_first=True))[1:3] == (text, [])


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("undecided", "\n<think>a\n\nb\n</think>\n c\n", ("a\n\nb", " c\n")),
        ("undecided", " c <think>a</think>", ("", " c <think>a</think>")),
        ("undecided", "<think>a</thi", ("a</thi", "")),
        ("open", "a</think>c</think>", ("a", "c</think>")),
        ("open", "<think>a</think>c", ("a", "c")),
        ("closed", "\na</think>c", ("", "\na</think>c")),
    ],
)
def test_reasoning(thinking, text, expected):
    assert read(text, layout_of(thinking=thinking))[:2] == expected


def test_a_constrained_answer_keeps_its_first_line_break():
    assert read("a</think>\nb", layout_of(thinking="open", constrained=True))[1] == "\nb"


def test_qwen_may_go_from_reasoning_straight_to_a_call():
    text = "Use <tool_call> now.\n" + qwen([("wait", {})])
    found = read(text, layout_of("qwen3_coder", thinking="open"))
    assert found == ("Use <tool_call> now.", "", [("wait", "{}")], True)


def test_only_the_end_of_a_prompt_says_whether_reasoning_is_open():
    prompts = ["assistant\n<think>\n", "<think>\n\n</think>\n\n", "Explain <think>.\nassistant\n"]
    state_after = REASONING_FORMATS["qwen3"].state_after
    assert [state_after(p, "undecided") for p in prompts] == ["open", "closed", "undecided"]


@pytest.mark.parametrize(
    ("tokens", "count"),
    [
        (["<think>", "\n", "a", "<", "b", "</think>", "c"], 4),
        (["<th", "ink>", "a", "</", "think", ">", "c"], 1),
        (["a", "b"], 0),
    ],
)
def test_reasoning_tokens_are_those_between_the_markers(tokens, count):
    ids, reply_format = range(len(tokens)), layout_of(thinking="undecided")
    at_once, singly = (ReasoningCounter(reply_format, tokens.__getitem__) for _ in range(2))
    assert at_once.add(ids) == sum(singly.add([id_]) for id_ in ids) == count


def test_every_name_has_a_format_and_every_format_a_sample():
    assert set(get_args(ToolCallParserName)) == {*CALL_FORMATS, "openai"}
    assert set(get_args(ReasoningParserName)) == REASONING_FORMATS.keys()
    assert {CALL_FORMATS[name] for name, _ in FORMATS.values()} == set(CALL_FORMATS.values())


@each_format
@pytest.mark.parametrize("markers", ["qwen3", "seed_oss"])
@pytest.mark.parametrize(("after", "content"), [("", ""), ("\n{}\n\n", ""), ("{}Done.", "Done.")])
def test_a_call_that_begins_in_the_reasoning_is_a_call(parser, write, markers, after, content):
    markers = REASONING_FORMATS[markers]
    calls = write([("say", {"text": markers.end}), ("wait", {})])
    text = f"{markers.start}Hmm.\n{calls}{after.format(markers.end)}"
    found = read(text, layout_of(parser, reasoning=markers, thinking="undecided"))
    assert found == ("Hmm.", content, [("say", dumps({"text": markers.end})), ("wait", "{}")], True)


@pytest.mark.parametrize("before", ['{"name"', "</tool_call>"])
def test_the_reasoning_may_end_inside_a_call(before):
    text = "Hmm." + hermes([("wait", {})]).replace(before, "</think>" + before)
    assert read(text, layout_of("hermes", thinking="open")) == ("Hmm.", "", [("wait", "{}")], True)


@each_format
def test_reasoning_that_only_begins_a_call_stays_reasoning(parser, write):
    call = write([("wait", {})])
    reasoning = "Like\n" + call.removeprefix("<|python_tag|>").partition("wait")[0] + " so."
    found = read(f"{reasoning}</think>Well.\n{call}", layout_of(parser, thinking="open"))
    assert found == (reasoning, "Well.", [("wait", "{}")], True)


@pytest.mark.parametrize("name", ["llama", "pythonic"])
def test_reasoning_may_quote_a_call_that_has_no_marker(name):
    parser, write = FORMATS[name]
    reasoning = f"I could write {write([('wait', {})])} here."
    found = read(reasoning + "</think>No.", layout_of(parser, thinking="open"))
    assert found == (reasoning, "No.", [], False)


def test_under_a_grammar_a_call_ends_the_reasoning_only_if_the_grammar_begins_there():
    call, fields = hermes([("wait", {})]), {"thinking": "open", "constrained": True}
    assert read("a" + call, layout_of("hermes", **fields)) == ("a" + call, "", [], False)
    found = read("a" + call, layout_of("hermes", constrained_from="<tool_call>", **fields))
    assert found == ("a", "", [("wait", "{}")], True)


def test_the_tokens_of_a_call_are_not_reasoning():
    tokens = ["a", "<tool_call>", " b", "<tool_call>", '{"name": "wait"', "}", "c", "</think>"]
    counter = ReasoningCounter(layout_of("hermes", thinking="open"), tokens.__getitem__)
    assert counter.add(range(len(tokens))) == 3


@pytest.mark.parametrize(
    ("name", "states"),
    [
        ("qwen3", ["undecided", "undecided", "undecided"]),
        ("deepseek_r1", ["open", "open", "undecided"]),
        ("deepseek_v3", ["closed", "undecided", "closed"]),
    ],
)
def test_the_first_state_follows_the_thinking_switch(name, states):
    assert [REASONING_FORMATS[name].initial_state(on) for on in (None, True, False)] == states


@pytest.mark.parametrize(
    ("earlier", "first"), [([], 0), (["call_a", None], 2), (["functions.say:6"], 7)]
)
def test_kimis_ids_go_on_from_those_in_the_conversation(earlier, first):
    messages = [{"role": "user"}, {"tool_calls": [{"id": id_} for id_ in earlier]}]
    parser = MessageParser(layout_of("kimi_k2", first_call_number=next_call_number(messages)))
    calls = parser.add(kimi([("say", {}), ("wait", {})]), last=True).calls
    assert [c.id for c in calls] == [f"functions.say:{first}", f"functions.wait:{first + 1}"]
