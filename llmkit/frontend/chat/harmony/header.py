"""Reads the header of a message. Models often write it badly, so no header is an error."""

import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from llmkit.frontend.chat.harmony.markers import MARKERS, ROLE

_CHANNEL = re.compile(r"<\|channel\|>\s*(analysis|commentary|final)")
_RECIPIENT = re.compile(r"(?:to=|(?=functions\.))(?P<namespace>functions\.)?(?P<name>[^\s<{]*)")
_NOT_TOOLS = (ROLE, "user", "all")
# The next word of the header, or punctuation, which a model may attach to a name.
_NAME_SUFFIX = re.compile(r"(?:json|code|commentary|analysis|\W)\Z")
_MAX_SUFFIXES = 4
_PUNCTUATION = "\"'`.,:;?!()[]>|="
_HEADER_WORDS = re.compile(
    r"""(?:assistant)?
    (?: \s*<\|channel\|>\s*(?:analysis|commentary|final|[a-z]*)
      | \s*<\|constrain\|>\s*\w*
      | \s*to=[^\s<{]*(?:\s+(?:json|code)\b)?
      | \s+json(?=\s*(?:[{<]|\Z))
    )*""",
    re.VERBOSE,
)
_CUT_WORDS = (ROLE, "to=", "json", "code", *MARKERS)


class Header(NamedTuple):
    """What a message's body is."""

    kind: Literal["reasoning", "commentary", "final", "call"]
    name: str = ""  # of the function, if it is a call


def read_header(text: str, tools: Collection[str]) -> Header:
    """Reads a header. `tools` has the names of the functions that the model may call.

    A message to a recipient that the client cannot run, such as the built-in browser, counts as
    reasoning, so that its text is neither lost nor shown as the answer.
    """
    recipients = [
        found
        for found in _RECIPIENT.finditer(text)
        if found["name"] and (found["namespace"] or found["name"] not in _NOT_TOOLS)
    ]
    for found in recipients if tools else ():
        name = _clean_name(found["name"], tools)
        if name in tools or (name and found["namespace"]):
            return Header("call", name)
    channel = (_CHANNEL.findall(text) or ["final"])[-1]
    if recipients or channel == "analysis":
        return Header("reasoning")
    return Header("commentary" if channel == "commentary" else "final")


def split_unmarked(text: str) -> tuple[str, str]:
    """Splits a message that has no `<|message|>` into its header and its body.

    The body is empty if the text is only a header that was cut off.
    """
    found = _HEADER_WORDS.match(text)
    assert found
    header, body = found[0], text[found.end() :].lstrip()
    if any(word.startswith(body) for word in _CUT_WORDS):
        return header, ""
    return header, body if header else text


def _clean_name(written: str, tools: Collection[str]) -> str:
    name = written
    for _ in range(_MAX_SUFFIXES):
        if name in tools:
            return name
        name = _NAME_SUFFIX.sub("", name)
    return written.strip(_PUNCTUATION)
