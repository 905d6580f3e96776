"""Whatever a grammar lets a model write, its parser must read as calls that fit their schemas."""

import json
import random

import pytest
from llguidance import LLMatcher, LLTokenizer
from transformers import PreTrainedTokenizerFast

from llmkit.frontend.chat.parsers.grammar import call_syntax_for, calls_grammar
from llmkit.frontend.chat.parsers.message import CALL_PARSERS, MessageParser, ReplyFormat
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
MARKERS = sorted({marker for parser in CALL_PARSERS.values() for marker in parser.markers})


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


@pytest.mark.parametrize("parser", [None, "hermes", "mistral"])
@pytest.mark.parametrize("otherwise", [None, "text", ANSWER], ids=["required", "text", "json"])
def test_every_allowed_output_is_read_as_valid_calls(vocabulary, parser, otherwise):
    tokenizer, tokens = vocabulary
    syntax = call_syntax_for(parser, tokenizer.added_ids)
    lead = "Well: " if otherwise == "text" and syntax.lead else ""
    opening = (
        "" if otherwise is None else lead + (syntax.lead or ('{"name": "f", "parameters": {',))[0]
    )
    reply_format = ReplyFormat(calls=syntax.parser, schemas=SCHEMAS, calls_come_first=not lead)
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
            parallel and (parser, otherwise) != (None, ANSWER)
        )
    answers = ["No.", ""] if otherwise == "text" else ['{"a": 0}', '{"name": "f", "a": 1}', "{ }"]
    for answer in answers:
        ids = [*tokenizer.encode(answer, add_special_tokens=False), EOS_ID]
        assert (matcher.validate_tokens(ids) == len(ids)) == (otherwise is not None), answer
