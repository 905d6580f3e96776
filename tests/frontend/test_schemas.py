"""Schemas as generators write them are enforced, and what cannot be enforced is still refused."""

import json
from pathlib import Path

import pytest
from llguidance import LLMatcher, LLTokenizer

from llmkit.config.frontend import FrontendConfig
from llmkit.frontend.chat.conversation import Conversation, ToolDefinition, ToolPolicy
from llmkit.frontend.chat.tools import plan_tools
from llmkit.frontend.constraints.translate import translate

# Each line has a generator's unedited output, a value that it allows and one that it forbids.
LINES = Path(__file__).with_name("generated_schemas.jsonl").read_text().splitlines()
SAMPLES = {sample["from"]: sample for sample in map(json.loads, LINES)}
BYTES = LLTokenizer("byte")


def variant(name):
    schema = {"type": "object", "properties": {name: {"type": "integer", "format": "int32"}}}
    return schema | {"required": [name], "additionalProperties": False}


def allows(lark, text):
    matcher = LLMatcher(BYTES, lark, log_level=0)
    assert not matcher.is_error() and not matcher.get_grammar_warnings(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_a_generators_schema_is_enforced_in_an_answer_and_in_a_call(sample):
    conversation = Conversation(
        messages=[],
        tools=[ToolDefinition("f", parameters=sample["schema"])],
        tool_policy=ToolPolicy("required"),
    )
    grammar = plan_tools(conversation, FrontendConfig(), {}).constraint.params.grammar
    as_answer = translate("json", json.dumps(sample["schema"]))
    as_call = translate("grammar", grammar)
    for value, expected in ((sample["valid"], True), (sample["invalid"], False)):
        assert allows(as_answer, json.dumps(value)) == expected
        assert allows(as_call, json.dumps({"name": "f", "parameters": value})) == expected


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "integer", "format": "uint8", "minimum": 0}, 1, -1),  # as schemars writes a u8
        (  # an enum, in the shape that schemars gives it
            {"oneOf": [{"type": "string", "const": "A"}, variant("B"), variant("C")]},
            {"C": 1},
            {"B": 1, "C": 1},
        ),
        ({"type": "string", "format": "ip"}, "::1", "a"),
        ({"properties": {"a": {"not": {}}}}, {}, {"a": 1}),
        ({"type": "array", "uniqueItems": True, "maxItems": 1}, [1], [1, 1]),
        ({"const": {"format": "x", "not": {}}}, {"format": "x", "not": {}}, {}),
        ({"properties": {"format": {"const": 1}, "not": {}}}, {"format": 1}, {"format": 2}),
        ({"properties": {"A": {}}, "propertyNames": {"pattern": "^a"}}, {"ab": 1}, {"A": 1}),
        (
            {
                "properties": {
                    "a": {"propertyNames": {"const": "k"}, "additionalProperties": {"const": 1}},
                    "b": {"$ref": "#/properties/a/additionalProperties"},
                }
            },
            {"a": {"k": 1}, "b": 1},
            {"b": 2},
        ),
    ],
)
def test_a_rewrite_keeps_the_meaning(schema, valid, invalid):
    lark = translate("json", json.dumps(schema))
    assert allows(lark, json.dumps(valid)) and not allows(lark, json.dumps(invalid))


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"not": {"type": "string"}}, "not"),
        ({"uniqueItems": True, "maxItems": 2}, "uniqueItems"),
        ({"propertyNames": {"format": "email"}}, "propertyNames"),
        ({"propertyNames": {"pattern": "a", "minLength": 2}}, "propertyNames"),
        ({"propertyNames": {"$ref": "other.json#/a"}, "a": {}}, "other.json"),
        ({"propertyNames": {"minLength": "1"}}, "propertyNames"),
        ({"anyOf": [{}], "unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"type": "string", "pattern": "(?=a)a"}, "look-around"),
    ],
)
def test_a_keyword_that_constrains_and_has_no_rewrite_is_refused_by_name(schema, keyword):
    lark = translate("json", json.dumps(schema))
    failed, messages = LLMatcher.validate_grammar_with_warnings(lark)
    reasons = [line for line in messages[0].splitlines() if "%json" not in line]
    assert failed and keyword in "".join(reasons)


def test_a_malformed_keyword_that_a_rewrite_needs_is_named():
    with pytest.raises(ValueError, match="allOf must be a list"):
        translate("json", json.dumps({"format": "uuid4", "allOf": 1}))
