"""Rewrites the keywords that schema generators write, and llguidance lacks, into ones that it has.

A rewritten schema allows no value that the original forbids. A keyword that constrains the value
and has no rewrite is left in place, so that llguidance refuses it by name.
"""

from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_HOLDERS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("allOf", "anyOf", "oneOf"),
)
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}

_NATIVE_FORMATS = (
    *("date-time", "date", "time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_HEX, _BASE64, _BASE64_URL = "[0-9a-fA-F]", "[A-Za-z0-9+/]", "[A-Za-z0-9_-]"
_DECIMAL = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)$"
_FORMAT_PATTERNS = {
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    **{
        f"uuid{v}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{v}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        for v in range(1, 9)
    },
    "base64": f"^({_BASE64}{{4}})*({_BASE64}{{2}}==|{_BASE64}{{3}}=)?$",
    "base64url": f"^({_BASE64_URL}{{4}})*({_BASE64_URL}{{2}}==|{_BASE64_URL}{{3}}=)?$",
    "decimal": _DECIMAL,
    "fraction": "^-?[0-9]+(/[1-9][0-9]*)?$",
}
_ANY_IP = {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}
_FORMAT_REWRITES: dict[str, Schema] = {
    **{name: {"pattern": pattern} for name, pattern in _FORMAT_PATTERNS.items()},
    "url": {"format": "uri"},
    "ip": _ANY_IP,
    "ipvanyaddress": _ANY_IP,
}

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
# Generators' fixed patterns that use look-around: Zod's duration and hostname, pydantic's Decimal.
_PATTERN_REWRITES: dict[str, Schema] = {
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": {"format": "duration"},
    r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
    r"(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{0,61}[0-9a-zA-Z])?)*\.?$": {
        "pattern": rf"^{_LABEL}(\.{_LABEL})*$",
        "maxLength": 253,
    },
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": {"pattern": _DECIMAL},
}


def rewrite_schema(schema: Schema, root: Schema | None = None) -> None:
    """Rewrites a schema in place. No subschema moves, since a `$ref` may point to it."""
    root = schema if root is None or "$id" in schema else root
    for child in _subschemas(schema):
        rewrite_schema(child, root)
    if not isinstance(schema.get("allOf", []), list):
        raise ValueError("allOf must be a list of schemas")
    _rewrite_strings(schema)
    _rewrite_property_names(schema, root)
    _rewrite_unevaluated(schema)
    _require_discriminator(schema)
    if "not" in schema and _allows_anything(schema["not"]):  # `never` in Zod and TypeBox
        del schema["not"]
        _also_require(schema, False)
    if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)


def _subschemas(schema: Schema) -> Iterator[Schema]:
    """Yields the direct subschemas. A property's name or a `const` may look like a keyword."""
    found: list[object] = []
    for keyword in _SCHEMA_MAPS:
        if isinstance(members := schema.get(keyword), dict):
            found += members.values()
    for keyword in _SCHEMA_HOLDERS:
        held = schema.get(keyword)
        found += held if isinstance(held, list) else [held]
    yield from (each for each in found if isinstance(each, dict))


def _also_require(schema: Schema, other: Schema | bool) -> None:
    schema.setdefault("allOf", []).append(other)


def _allows_anything(schema: object) -> bool:
    return schema is True or (isinstance(schema, dict) and schema.keys() <= _ANNOTATIONS)


def _rewrite_strings(schema: Schema) -> None:
    name, pattern = schema.get("format"), schema.get("pattern")
    if isinstance(name, str) and name not in _NATIVE_FORMATS:
        del schema["format"]  # JSON Schema makes an unknown format an annotation
        # Zod writes a pattern that says exactly what it means by the format.
        if name in _FORMAT_REWRITES and pattern is None:
            _also_require(schema, _FORMAT_REWRITES[name])
    if isinstance(pattern, str) and pattern in _PATTERN_REWRITES:
        del schema["pattern"]
        _also_require(schema, _PATTERN_REWRITES[pattern])


def _rewrite_property_names(schema: Schema, root: Schema) -> None:
    names = schema.get("propertyNames")
    if isinstance(names, dict) and names.keys() - _ANNOTATIONS == {"$ref"}:
        names = follow_reference(root, names["$ref"])
    if (allowed := _object_with_keys({} if names is True else names)) is not None:
        del schema["propertyNames"]
        if allowed:
            _also_require(schema, allowed | {"additionalProperties": False})


def _object_with_keys(names: object) -> Schema | None:
    """Returns keywords that list the keys which `names` allows: {} for all, None if none can."""
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return None
    rules = {key: names[key] for key in names.keys() - _ANNOTATIONS - {"type"}}
    if not rules:
        return {}
    keys = rules.get("enum", [rules.get("const")])
    if len(rules) == 1 and isinstance(keys, list) and all(isinstance(k, str) for k in keys):
        return {"properties": dict.fromkeys(keys, True)}
    pattern = None
    if rules.keys() <= {"minLength", "maxLength"} and all(type(n) is int for n in rules.values()):
        pattern = rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    elif rules.keys() <= {"pattern", "format"}:
        pattern = rules.get("pattern") or _FORMAT_PATTERNS.get(str(rules.get("format")))
    return {"patternProperties": {pattern: True}} if isinstance(pattern, str) else None


def _rewrite_unevaluated(schema: Schema) -> None:
    """Rewrites `unevaluatedProperties`, with which TypeBox closes an intersection of objects."""
    if _allows_anything(schema.get("unevaluatedProperties")):
        del schema["unevaluatedProperties"]
    elif schema.get("unevaluatedProperties") is False:
        parts = [schema, *schema.get("allOf", [])]
        plain = _ANNOTATIONS | {"type", "properties", "required"}
        own = plain | {"allOf", "unevaluatedProperties", "$defs", "$id"}
        if all(
            isinstance(part, dict)
            and part.keys() <= (own if part is schema else plain)
            and isinstance(part.get("properties", {}), dict)
            for part in parts
        ):
            keys = {key: True for part in parts for key in part.get("properties", {})}
            del schema["unevaluatedProperties"]
            _also_require(schema, {"properties": keys, "additionalProperties": False})


def _require_discriminator(schema: Schema) -> None:
    """Makes the branches of pydantic's tagged union disjoint, when their tags have defaults."""
    discriminator, required = schema.get("discriminator"), schema.get("required", [])
    if "oneOf" in schema and isinstance(discriminator, dict) and isinstance(required, list):
        tag = discriminator.get("propertyName")
        if isinstance(tag, str) and tag not in required:
            schema["required"] = [tag, *required]


def follow_reference(root: object, reference: object) -> object:
    """Returns what a `$ref` such as `#/$defs/A` names within `root`, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    for step in reference.split("/")[1:]:
        root = root.get(step) if isinstance(root, dict) else None
    return root
