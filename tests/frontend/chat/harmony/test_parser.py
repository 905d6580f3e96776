"""Replies in the harmony format, well formed or not, however they are split or cut."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmkit.frontend.chat.events import ReasoningEvent, ToolCallEvent
from llmkit.frontend.chat.harmony.markers import MARKERS
from llmkit.frontend.chat.harmony.parser import HarmonyFormat

SCHEMAS = {"weather": {"required": ["city"]}, "clock": {}, "all": {}}
FORMAT = HarmonyFormat(schemas=SCHEMAS, open_header="assistant")
NEXT = "<|end|><|start|>assistant"
THINK, SAY, ANSWER = (f"<|channel|>{c}<|message|>" for c in ("analysis", "commentary", "final"))
OSLO = '{"city": "Oslo"}'
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}"


def parse(pieces, reply_format=FORMAT):
    """The reply's blocks as (kind or function, text), and whether its calls are whole."""
    parser, blocks = reply_format.new_parser(), []
    events = [*map(parser.events, pieces), parser.events("", last=True)]
    for event in itertools.chain(*events):
        if isinstance(event, ToolCallEvent):
            kind, text, is_new = event.name, event.arguments, bool(event.id)
            assert is_new or blocks[-1][0] not in ("reasoning", "text")
        else:
            kind, text = "reasoning" if isinstance(event, ReasoningEvent) else "text", event.text
            is_new = not blocks or blocks[-1][0] != kind
        blocks.append((kind, text) if is_new else (blocks[-1][0], blocks.pop()[1] + text))
    return blocks, parser.made_calls


def read(text, reply_format=FORMAT):
    whole = parse([text], reply_format)
    assert parse(text, reply_format) == whole
    return whole


def test_each_channel_has_its_place_and_the_order_is_kept():
    text = f"{THINK}Hm.{NEXT}{THINK}So.{NEXT}{SAY}I look.{NEXT}{THINK}Now.{NEXT}{CALL}"
    blocks = [("reasoning", "Hm.\nSo."), ("text", "I look."), ("reasoning", "\nNow.")]
    assert read(text) == ([*blocks, ("weather", OSLO)], True)
    assert read(f"{SAY}Well.{NEXT}{ANSWER} a < b\n<|return|>") == (
        [("text", "Well.\n a < b\n")],
        False,
    )


@pytest.mark.parametrize("channel", ["commentary", "analysis"])
@pytest.mark.parametrize("kind", ["", " json", " code", " <|constrain|>json", "<|constrain|> json"])
@pytest.mark.parametrize(
    "header", [" to=functions.weather<|channel|>{}", "<|channel|>{} to=functions.weather"]
)
def test_a_call_is_read_on_either_channel_and_in_either_part(header, channel, kind):
    call = f"{header.format(channel)}{kind}<|message|>{OSLO}"
    assert read(call) == ([("weather", OSLO)], True)
    assert read(f"{THINK}Hm.{NEXT}{call}<|call|>")[0] == [("reasoning", "Hm."), ("weather", OSLO)]


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.weather<|channel|>commentary json<|message|>",
        "<|channel|>commentary to=assistant<|channel|>analysis to=functions.weather<|message|>",
        "<|channel|>commentary to=functions.weatherjson<|message|>",
        "<|channel|>commentary to=functions.weather?]<|message|>",
        "<|channel|>commentary to=weather<|message|>",
        "<|channel|>commentary <|constrain|>functions.weather<|message|>",
        "<|channel|>commentary to=functions.weather json ",
        "<|start|>assistant<|start|>assistant to=functions.weather<|message|>",
    ],
)
def test_a_malformed_header_still_gives_a_clean_name(header):
    assert read(header + OSLO) == ([("weather", OSLO)], True)


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("Hello there.", [("text", "Hello there.")]),
        ("<|channel|>final Hello.", [("text", "Hello.")]),
        ("<|channel|>analysis<|channel|>final<|message|>Hi.", [("text", "Hi.")]),
        ("<|channel|>other<|message|>Hi<|message|>.", [("text", "Hi.")]),
        (f"{THINK}Hm.{ANSWER}Hi.", [("reasoning", "Hm."), ("text", "Hi.")]),
        (f"{THINK}Hm.<|end|>{ANSWER}Hi.", [("reasoning", "Hm."), ("text", "Hi.")]),
        ("<|channel|>analysis to=python code<|message|>1 + 1", [("reasoning", "1 + 1")]),
        (" to=functions.other<|message|>{}", [("other", "{}")]),
        (" to=functions.all<|message|>", [("all", "{}")]),
        (' to=functions.clock<|message|>{"a": "<|end|>"}', [("clock", '{"a": "<|end|>"}')]),
    ],
)
def test_odd_replies(text, blocks):
    assert read(text)[0] == blocks


@pytest.mark.parametrize("arguments", ["", '{"city": "Os', "Oslo"])
def test_broken_arguments_are_returned_but_are_not_a_whole_call(arguments):
    assert read(CALL.replace(OSLO, arguments)) == ([("weather", arguments)], False)


def test_a_call_is_reasoning_if_no_tool_may_be_called():
    assert read(CALL, HarmonyFormat()) == ([("reasoning", OSLO)], False)


def test_a_constrained_answer_may_spell_a_marker():
    answer = '"<|end|><|channel|>"'
    blocks, _ = read(f"{THINK}Hm.{NEXT}{ANSWER}{answer}", HarmonyFormat(constrained=True))
    assert blocks == [("reasoning", "Hm."), ("text", answer)]


def test_a_reply_that_is_cut_anywhere_keeps_its_text_and_shows_no_header():
    def header(*words):
        return [(None, each) for word in words for each in ([word] if word in MARKERS else word)]

    role = ("<|end|>", "<|start|>", "assistant")
    tokens = [
        *header("<|channel|>", "analysis", "<|message|>"),
        *(("reasoning", each) for each in "a<|b"),
        *header(*role, "<|channel|>", "commentary", "<|message|>"),
        *(("text", each) for each in "to <"),
        *header(*role, " to=functions.weather", "<|channel|>", "commentary json "),
        *header("<|constrain|>", "json", "<|message|>"),
        *(("weather", each) for each in OSLO),
    ]
    for length in range(len(tokens) + 1):
        kept = tokens[:length]
        blocks = dict(read("".join(text for _, text in kept))[0])
        for kind in ("reasoning", "text", "weather"):
            assert blocks.pop(kind, "") == "".join(text for of, text in kept if of == kind)
        assert not blocks


WORDS = [*MARKERS, NEXT, THINK, SAY, ANSWER, CALL, "assistant", "analysis", "final", " json"]
WORDS += [" to=functions.clock", " to=", "{", "}", " ", "\n", "é", "text"]


@given(st.lists(st.sampled_from(WORDS), max_size=25), st.lists(st.integers(0, 300)), st.booleans())
def test_no_split_changes_the_result_and_no_marker_leaks(words, cuts, constrained):
    text, bounds = "".join(words), [0, *sorted(cuts), None]
    reply_format = HarmonyFormat(schemas=SCHEMAS, open_header="assistant", constrained=constrained)
    whole = read(text, reply_format)
    assert parse([text[a:b] for a, b in itertools.pairwise(bounds)], reply_format) == whole
    assert constrained or "<|" not in repr(whole)


def test_only_the_bodies_of_reasoning_are_counted():
    tokens = ["<|channel|>", "analysis", "<|message|>", "a", "b", "<|end|>", "<|start|>"]
    tokens += ["assistant", "<|channel|>", "final", "<|message|>", "c"]
    assert FORMAT.new_counter(tokens.__getitem__).add(range(len(tokens))) == 2
