"""Whatever a grammar lets a model write, its parser must read as calls that fit their schemas."""

import json
import random

import pytest
from llguidance import LLMatcher, LLTokenizer
from transformers import PreTrainedTokenizerFast

from llmkit.frontend.chat.parsers.formats import CALL_FORMATS
from llmkit.frontend.chat.parsers.grammar import calls_grammar
from llmkit.frontend.chat.parsers.message import MessageParser, ReplyFormat
from llmkit.frontend.constraints.translate import translate
from llmkit.frontend.tokenization.tokenizer import Tokenizer
from tests.support.checkpoints import EOS_ID


def holding(value):
    """Both tools use the same reference, which each must resolve within its own schema."""
    schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/A"}}, "required": ["a"]}
    return schema | {"additionalProperties": False, "$defs": {"A": {"const": value}}}


VALUES = {"f": '</tool_call>"}', "fé": [1]}
SCHEMAS = {name: holding(value) for name, value in VALUES.items()}
ANSWER = {"type": "object", "properties": {"name": {}, "a": {}}, "additionalProperties": False}
MARKERS = sorted({marker for parser in CALL_FORMATS.values() for marker in parser.markers})
# One name for each grammar.
ENFORCED = {each.enforced({}): name for name, each in reversed(CALL_FORMATS.items())}.values()


@pytest.fixture(scope="module", params=[[], MARKERS], ids=["spelled-out", "tokens"])
def vocabulary(request, tiny_model):
    pretrained = PreTrainedTokenizerFast.from_pretrained(tiny_model)
    pretrained.add_tokens(request.param, special_tokens=True)
    text = pretrained.backend_tokenizer.to_str()
    return Tokenizer(pretrained), LLTokenizer(text, eos_token=EOS_ID)


def wander(matcher, tokenizer, opening, seed):
    """Random tokens among those that are allowed, after `opening`."""
    ids, choose = tokenizer.encode(opening, add_special_tokens=False), random.Random(seed).choice
    assert matcher.consume_tokens(ids), matcher.get_error()
    while not matcher.is_stopped():
        ids.append(choose([i for i, allowed in enumerate(matcher.compute_logit_bias()) if allowed]))
        assert matcher.consume_token(ids[-1]), matcher.get_error()
    return b"".join(tokenizer.token_bytes(id_) for id_ in ids if id_ != EOS_ID).decode()


@pytest.mark.parametrize("parser", ENFORCED)
@pytest.mark.parametrize("otherwise", [None, "text", ANSWER], ids=["required", "text", "json"])
def test_every_allowed_output_is_read_as_valid_calls(vocabulary, parser, otherwise):
    tokenizer, tokens = vocabulary
    syntax = CALL_FORMATS[parser].enforced(tokenizer.added_ids)
    lead = "Well: " if otherwise == "text" and syntax.opening_marker else ""
    first = syntax.first_words[0].replace("{", '{"name": "f", "parameters": {')
    opening = "" if otherwise is None else lead + first
    reply_format = ReplyFormat(calls=syntax, schemas=SCHEMAS, calls_come_first=not lead)
    for parallel in (False, True):
        lark = calls_grammar(
            syntax, SCHEMAS, tokenizer.added_ids, parallel=parallel, otherwise=otherwise
        )
        matcher = LLMatcher(tokens, translate("grammar", lark))
        counts = set()
        for seed in range(8):
            text = wander(matcher.deep_copy(), tokenizer, opening, seed)
            parsed = MessageParser(reply_format).add(text, last=True)
            assert parsed.content == lead.strip(), text
            assert all(json.loads(c.arguments) == {"a": VALUES[c.name]} for c in parsed.calls)
            counts.add(len(parsed.calls))
        assert min(counts) >= 1 and (max(counts) > 1) == (
            parallel and (parser, otherwise) != ("llama3_json", ANSWER)
        )
    answers = ["No.", ""] if otherwise == "text" else ['{"a": 0}', '{"name": "f", "a": 1}', "{ }"]
    for answer in answers:
        ids = [*tokenizer.encode(answer, add_special_tokens=False), EOS_ID]
        assert (matcher.validate_tokens(ids) == len(ids)) == (otherwise is not None), answer


@pytest.mark.parametrize("parser", CALL_FORMATS)
def test_an_enforced_call_has_only_the_models_own_markers(parser):
    own = CALL_FORMATS[parser]
    lark = calls_grammar(own.enforced({}), {"f": {}}, {}, parallel=True, otherwise="text")
    assert {marker for marker in MARKERS if marker in lark} <= set(own.markers)
    assert own.enforced({}).openings[0] == own.openings[0]


def test_a_pythonic_call_and_an_answer_may_both_begin_with_a_bracket(vocabulary):
    tokenizer, tokens = vocabulary
    syntax, answer = CALL_FORMATS["pythonic"].enforced({}), {"type": "array"}
    lark = calls_grammar(syntax, SCHEMAS, {}, parallel=True, otherwise=answer)
    matcher = LLMatcher(tokens, translate("grammar", lark))
    for text in ("[ 1, false]", '[fé(**{"a": [1]})]'):
        ids = [*tokenizer.encode(text, add_special_tokens=False), EOS_ID]
        assert matcher.validate_tokens(ids) == len(ids), text
