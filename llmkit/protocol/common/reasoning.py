"""Carries reasoning in a field that clients send back unread, so that the server keeps no state.

It is encoded, not encrypted.
"""

import base64

_PREFIX = "llmkit-1:"  # clients store these, so the format has a version


def encode_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def decode_reasoning(field: str | None) -> str:
    """Returns the reasoning, or nothing if another server wrote the field."""
    if not field or not field.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(field.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
