"""Converts a tool's argument from bare text to JSON of the type that its schema asks for."""

import json
from collections.abc import Mapping
from typing import Any

from llmkit.frontend.chat.parsers.python_arguments import literal_to_json
from llmkit.frontend.constraints.schemas import follow_reference

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_PYTHON_STARTS = ("True", "False", "None", "[", "{")
_MAX_SCHEMAS = 256  # references may form a cycle


def types_of(schema: Mapping[str, Any], key: str) -> set[str]:
    """Returns the JSON types that a property may have, or none if the schema does not say."""
    properties = schema.get("properties")
    pending = [properties.get(key)] if isinstance(properties, dict) else []
    types: set[object] = set()
    for count, node in enumerate(pending):  # it grows as it is read
        if count > _MAX_SCHEMAS or not isinstance(node, dict):
            continue
        types.update(each for each in _listed(node.get("type", [])) if isinstance(each, str))
        examples = _listed(node.get("enum", [])) + ([node["const"]] if "const" in node else [])
        types.update(_TYPES.get(type(each)) for each in examples)
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _listed(node.get(keyword, []))
        if isinstance(reference := node.get("$ref"), str):
            pending.append(follow_reference(schema, reference))
    return {"number" if each == "integer" else str(each) for each in types}


def read_value(text: str, types: set[str]) -> str:
    """Returns the text as JSON. Text of the wrong type stays a string, for the client to judge."""
    try:
        value = _literal(text.strip())
        kind = _TYPES.get(type(value))
        if kind != "string" and (kind in types or "string" not in types):
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
            written.encode()  # an escape may have spelled a lone surrogate
            return written
    except (ValueError, RecursionError):
        pass
    return json.dumps(text, ensure_ascii=False)


def _literal(text: str) -> object:
    """Parses JSON or a Python literal. Models learn `True` and `None` from their templates."""
    try:
        return json.loads(text)
    except ValueError:
        return json.loads(literal_to_json(text)) if text.startswith(_PYTHON_STARTS) else text


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]
