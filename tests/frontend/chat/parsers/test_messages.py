import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmkit.frontend.chat.parsers.message import (
    CALL_PARSERS,
    MessageParser,
    ReasoningCounter,
    ReplyFormat,
)
from llmkit.frontend.chat.parsers.reasoning import thinking_after

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "loud": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "place": {"$ref": "#/$defs/Place"},
    "size": {"enum": ["1", "2"]},
}
SCHEMAS = {"say": {"properties": PROPERTIES, "$defs": {"Place": {"type": "object"}}}, "wait": {}}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def hermes(calls):
    bodies = [dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def llama(calls):
    return "; ".join(dumps({"name": name, "parameters": arguments}) for name, arguments in calls)


def qwen(calls):
    def one(name, arguments):
        bare = {k: dumps(v) if isinstance(v, dict | list) else v for k, v in arguments.items()}
        body = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in bare.items())
        return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"

    return "\n".join(one(*call) for call in calls)


def glm(calls, gap="\n"):
    def one(name, arguments):
        bare = {k: v if isinstance(v, str) else dumps(v) for k, v in arguments.items()}
        tags = [f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>" for k, v in bare.items()]
        return gap.join([f"<tool_call>{name}", *tags, "</tool_call>"])

    return gap.join(one(*call) for call in calls)


def mistral_list(calls):
    return "[TOOL_CALLS]" + dumps(
        [{"name": n, "arguments": a, "id": "abc123XYZ"} for n, a in calls]
    )


def mistral(calls, call_id=""):
    return "".join(f"[TOOL_CALLS]{n}{call_id}[ARGS]{dumps(a)}" for n, a in calls)


# Each writes calls as its models' chat templates do.
FORMATS = {
    "hermes": ("hermes", hermes),
    "llama": ("llama3_json", llama),
    "llama-tagged": ("llama3_json", lambda calls: "<|python_tag|>" + llama(calls)),
    "qwen": ("qwen3_coder", qwen),
    "glm-4.5": ("glm45", glm),
    "glm-4.7": ("glm45", lambda calls: glm(calls, "")),
    "mistral-list": ("mistral", mistral_list),
    "mistral": ("mistral", mistral),
    "mistral-ids": ("mistral", lambda calls: mistral(calls, "[CALL_ID]abc123XYZ")),
}
each_format = pytest.mark.parametrize(("parser", "write"), FORMATS.values(), ids=FORMATS)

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


def layout_of(parser=None, **fields):
    return ReplyFormat(calls=CALL_PARSERS.get(parser), schemas=SCHEMAS, **fields)


def parse(pieces, reply_format):
    """(reasoning, content, calls, whether they are whole), gathered as a client would."""
    parser = MessageParser(reply_format)
    parts = [*map(parser.add, pieces[:-1]), parser.add(pieces[-1], last=True)]
    calls = []
    for piece in itertools.chain.from_iterable(part.calls for part in parts):
        if piece.id:
            calls.append((piece.name, ""))
        assert piece.index == len(calls) - 1
        calls[-1] = (calls[-1][0], calls[-1][1] + piece.arguments)
    reasoning, content = ("".join(getattr(p, k) for p in parts) for k in ("reasoning", "content"))
    return reasoning, content, calls, parser.made_calls


def read(text, reply_format):
    whole = parse([text], reply_format)
    assert parse([*text, ""], reply_format) == whole
    return whole


@each_format
@settings(max_examples=25)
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
@settings(max_examples=40)
@given(st.randoms(use_true_random=True))
def test_where_damaged_text_is_cut_makes_no_difference(parser, write, random):
    sample = "<think>\na\n</think>\n\nb " + write(
        [("say", {"text": "x\n", "count": 1}), ("wait", {})]
    )
    for _ in range(5):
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
    assert [thinking_after(p, "undecided") for p in prompts] == ["open", "closed", "undecided"]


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
