"""Random walks through the masks: whatever is sampled, the output obeys."""

import asyncio
import json
import random
import re

import numpy as np
import pytest

from llmkit import EngineError, RequestError, SamplingParams, StructuredOutputsParams
from llmkit.frontend.constraints.compiler import MAX_SOURCE_LENGTH
from llmkit.frontend.constraints.constraint_set import ConstraintSetBuilder
from llmkit.frontend.constraints.guide import Guide
from llmkit.frontend.constraints.params import Reasoning
from tests.support.checkpoints import BOS_ID, EOS_ID, PAD_ID, TINY_LLAMA

VOCAB = TINY_LLAMA["vocab_size"] + 40  # padded beyond the tokenizer's, as many are
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 3, "maximum": 40}, "é": {"enum": ["a", 1]}},
    "required": ["n", "é"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def maker(byte_level):
    return ConstraintSetBuilder(byte_level, VOCAB, frozenset([EOS_ID]))


@pytest.fixture
def make(maker):
    def call(constraint=None, reasoning=None, **params):
        params = SamplingParams(
            structured_outputs=constraint and StructuredOutputsParams(**constraint), **params
        )
        rules = asyncio.run(maker.make(params, reasoning))
        Guide.check_start(rules)
        return rules

    return call


@pytest.fixture
def encode(byte_level):
    return lambda text: byte_level.encode(text, add_special_tokens=False)


@pytest.fixture
def texts(byte_level):
    def call(rules, count=20):
        walks = [walk(rules, seed) for seed in range(count)]
        assert all(tokens[-1] in rules.stop_ids for tokens in walks)
        return [b"".join(map(byte_level.token_bytes, tokens[:-1])).decode() for tokens in walks]

    return call


def allowed(rules, *tokens):
    guide = Guide(rules)
    for token in tokens:
        guide.advance(token)
    return ids_in(guide.mask())


def ids_in(mask):
    return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0].tolist()


def walk(rules, seed, most=400):
    guide, draw, tokens = Guide(rules), random.Random(seed), []
    while len(tokens) < most and not (tokens and tokens[-1] in rules.stop_ids):
        tokens.append(draw.choice(ids_in(guide.mask())))
        guide.advance(tokens[-1])
    return tokens


def test_json_obeys_its_schema(make, texts):
    for value in map(json.loads, texts(make({"json": SCHEMA}))):
        assert value.keys() == {"n", "é"} and 3 <= value["n"] <= 40 and value["é"] in ("a", 1)
    for text in texts(make({"json": json.dumps(SCHEMA), "disable_any_whitespace": True})):
        assert text == json.dumps(json.loads(text), ensure_ascii=False)


def test_json_object_is_an_object_and_its_white_space_ends(make, encode):
    rules, [space] = make({"json_object": True}), encode(" ")
    assert allowed(rules) == encode("{")
    assert space not in allowed(rules, *encode("{"), *[space] * 40)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{2,4}/[a-c]é"}, "[0-9]{2,4}/[a-c]é"),
        ({"regex": ""}, ""),
        ({"choice": ["the", "then", 'a "b"\n', "🙂", ""]}, 'the|then|a "b"\n|🙂|'),
        ({"grammar": 'root ::= "(" root ")" | [xy]'}, r"\(*[xy]\)*"),
        ({"grammar": 'start: "%json " a // %json\na: %json {"const": "#"}'}, '%json "#"'),
        ({"grammar": f'start: <|im_start|> "a" <[{PAD_ID}]>'}, r"<\|im_start\|>a<\|pad\|>"),
    ],
)
def test_text_obeys_its_constraint(make, texts, constraint, pattern):
    assert all(re.fullmatch(pattern, text) for text in texts(make(constraint)))


def test_every_choice_can_come_and_there_may_be_many(make, texts):
    assert set(texts(make({"choice": ["the", "then", ""]}), 60)) == {"the", "then", ""}
    many = [f"item {number * 7}" for number in range(5000)]
    assert set(texts(make({"choice": many}))) <= set(many)


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {"type": "null"}


def chain(length):
    return "start: a0\n" + "".join(f"a{i}: a{i + 1}\n" for i in range(length)) + f'a{length}: "x"'


LOOSE = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}


@pytest.mark.parametrize(
    ("constraint", "complaint"),
    [
        ({"json": LOOSE}, "x-guidance"),
        ({"grammar": f"start: %json {json.dumps(LOOSE)}".replace("x-", r"\u0078-")}, "x-guidance"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"oneOf": [{"type": "number"}, {"type": "integer"}]}}, "oneOf .* supported.$"),
        ({"json": {"type": "string", "minLength": 3, "maxLength": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "#"}}, "no token"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"maximum": float("nan")}}, "not JSON"),
        ({"json": "{"}, "line 1 column 2"),
        ({"json": nested(100)}, "100 levels"),
        ({"json": "[" * 100_000}, "nested too deeply"),
        ({"regex": "a" * (MAX_SOURCE_LENGTH + 1)}, "at most 1048576"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "a\\"}, "backslash"),
        ({"grammar": "root ::= ("}, "GBNF"),
        ({"grammar": "start: <|missing|>"}, "missing"),
        ({"grammar": "start: a\na[temperature=0.5]: /b+/"}, "temperature"),
        ({"grammar": chain(20_000)}, "chained too deeply"),
        pytest.param({"regex": "a?" * 60_000}, "to compile", marks=pytest.mark.full),
        ({"regex": "a", "choice": ["a"]}, "has regex and choice"),
        ({"json_object": False}, "has none"),
        ({"choice": []}, "at least one"),
        ({"structural_tag": "{}"}, "structural_tag"),
        ({"json_object": True, "whitespace_pattern": " "}, "whitespace_pattern"),
        ({"regex": "a", "disable_any_whitespace": True}, "is for JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused(make, constraint, complaint):
    with pytest.raises(RequestError, match=complaint) as caught:
        make(constraint)
    assert caught.value.param == "structured_outputs" and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        ({"json": {"type": "text"}}, "Invalid type: text"),
        ({"grammar": 'start: "a" %json {"type": "text"}'}, "Invalid type: text"),
        ({"regex": "a("}, 'invalid regex "a(": unclosed group'),
        ({"grammar": "root ::= a\n\n\na ::= [z-a]"}, 'invalid regex "[z-a]": invalid character'),
        ({"grammar": 'start: a b\na: %json {\n"const": 1\n}\nb: c'}, 'line 5: unknown name: "c"'),
    ],
)
def test_an_error_points_only_into_text_that_the_user_wrote(make, constraint, reason):
    with pytest.raises(RequestError) as caught:
        make(constraint)
    assert str(caught.value).startswith(f"The structured output cannot be enforced: {reason}")


def test_the_limits_are_above_real_use(make, texts):
    assert texts(make({"grammar": chain(200)}), 1) == ["x"]
    assert allowed(make({"json": nested(99)}))


def test_a_grammar_is_compiled_once_and_off_the_loop(maker):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="once"))

    async def main():
        first, second, third = (asyncio.create_task(maker.make(params, None)) for _ in range(3))
        await asyncio.sleep(0)
        assert not first.done()
        first.cancel()  # its client has left
        assert (await second).grammar is (await third).grammar
        assert (await maker.make(params, None)).grammar is second.result().grammar

    asyncio.run(main())


def test_a_tokenizer_that_llguidance_cannot_use_costs_only_grammars(sentencepiece):
    maker = ConstraintSetBuilder(sentencepiece, 300, frozenset())
    assert allowed(asyncio.run(maker.make(SamplingParams(allowed_token_ids=[7]), None))) == [7]
    constraint = StructuredOutputsParams(regex="a")
    with pytest.raises(RequestError, match="no EOS"):
        asyncio.run(maker.make(SamplingParams(structured_outputs=constraint), None))


def test_the_end_is_put_off_only_while_the_grammar_can_go_on(make, texts):
    constraint = {"regex": "1{1,5}"}
    assert set(texts(make(constraint, min_tokens=3))) == {"111", "1111", "11111"}
    assert set(texts(make(constraint, min_tokens=9))) == {"11111"}
    assert set(texts(make(constraint, ignore_eos=True))) == {"11111"}


def test_a_stop_token_cannot_cut_the_output_short(make, texts, encode):
    rules = make({"regex": "[12]{3}"}, stop_token_ids=encode("2"))
    assert set(texts(rules)) == {"111"}
    assert allowed(rules, *encode("111")) == sorted([EOS_ID, *encode("2")])


def test_filters_narrow_a_grammar_and_a_dead_end_is_an_error(make, texts, encode):
    assert set(texts(make({"regex": "[12]{3}"}, allowed_token_ids=encode("2")))) == {"222"}
    with pytest.raises(RequestError, match="allow no token"):
        make({"regex": "[12]{3}"}, allowed_token_ids=encode("3"))
    guide = Guide(make({"regex": "[12][34]"}, allowed_token_ids=encode("1")))
    guide.advance(*encode("1"))
    assert guide.mask() is None
    with pytest.raises(EngineError, match=r"after 1 tokens: .* allow no token"):
        guide.advance(EOS_ID)


def test_a_matcher_that_fails_later_does_not_end_the_output_quietly(make, encode):
    guide = Guide(make({"grammar": 'start: /[12]/ loop | "3"\nloop: loop'}))
    with pytest.raises(EngineError, match="cannot go on"):
        guide.advance(*encode("1"))
        guide.advance(EOS_ID)


def test_a_token_outside_its_mask_is_never_passed_on(make):
    with pytest.raises(EngineError, match="forbids"):
        Guide(make(allowed_token_ids=[7])).advance(8)


def test_bad_words_and_allowed_ids(make, encode):
    rules = make(bad_words=["7", "123"])
    everything = set(range(VOCAB))
    assert everything - set(allowed(rules)) == set(encode("7"))
    assert everything - set(allowed(rules, *encode("112"))) == set(encode("73"))
    rules = make(allowed_token_ids=[EOS_ID, 9], min_tokens=1)
    assert (allowed(rules), allowed(rules, 9)) == ([9], [EOS_ID, 9])
    with pytest.raises(RequestError, match="from 0 to"):
        make(allowed_token_ids=[VOCAB])


def test_a_grammar_applies_only_to_the_answer_and_cannot_be_skipped(make, encode):
    rules = make({"regex": "[12]{3}"}, Reasoning(end_token_ids=(8, 8, 9)))
    for reasoning in ([], [30, 8, 8], [8, 9]):
        assert set(range(VOCAB)) - set(allowed(rules, *reasoning)) == {EOS_ID}
    assert allowed(rules, 30, 8, 8, 8, 9) == encode("12")


def test_a_model_may_choose_not_to_reason(make, encode):
    reasoning = Reasoning(start_token_ids=(BOS_ID, 5), end_token_ids=(PAD_ID,))
    rules = make({"regex": "[12]{3}"}, reasoning)
    assert allowed(rules) == [BOS_ID, *encode("12")]
    assert allowed(rules, *encode("121")) == [EOS_ID]
    assert allowed(rules, BOS_ID) == [5]
    assert allowed(rules, BOS_ID, 5, 40, PAD_ID) == encode("12")


def test_a_call_ends_the_reasoning_and_begins_the_grammar(make, encode):
    reasoning = Reasoning(end_token_ids=(BOS_ID,), call_token_id=PAD_ID, budget=20)
    rules = make({"grammar": f'start: <[{PAD_ID}]> "1"'}, reasoning)
    spelled_out = [token for letter in "<|pad|>" for token in encode(letter)]
    assert allowed(rules, 40, PAD_ID) == allowed(rules, 40, *spelled_out) == encode("1")
    assert len(allowed(make(reasoning=reasoning), PAD_ID, *[40] * 20)) == VOCAB  # nothing is forced


def test_a_budget_forces_the_end_of_the_reasoning(make):
    rules = make(reasoning=Reasoning(start_token_ids=(5,), end_token_ids=(8, 9), budget=2))
    assert allowed(rules, 5, 30, 30) == [8]
    assert allowed(rules, 5, 30, 30, 8) == allowed(rules, 5, 30, 8) == [9]
    assert len(allowed(rules, 5, 30, 8, 9)) == len(allowed(rules, 30, 30, 30)) == VOCAB


@pytest.mark.parametrize(
    "constraint", [{"choice": ["a<|im_start|>b"]}, {"regex": r"a<\|im_start\|>b"}]
)
def test_fixed_text_may_spell_a_special_token(make, texts, constraint):
    assert set(texts(make(constraint), 3)) == {"a<|im_start|>b"}
