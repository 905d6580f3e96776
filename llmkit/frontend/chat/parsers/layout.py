"""`CallFormat`: the declaration of a tool call format, from which its parser and grammar follow."""

import dataclasses
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

Schemas = Mapping[str, Mapping[str, Any]]  # each tool's parameters, by its name
Words = tuple[str, ...]

_OBJECT = re.compile(r'\{"name": "NAME", "\w+": ARGUMENTS\}')
_NAME = re.compile(r'"?NAME(?::INDEX)?"?')


class ArgumentTags(NamedTuple):
    """The tags around one argument whose value is plain text."""

    before_key: str
    after_key: str
    before_value: str  # empty if the value directly follows `after_key`
    after_value: str
    on_own_lines: bool  # a line break on each side of the value is not part of it


class CallWords(NamedTuple):
    """A layout without its white space, which the parser ignores."""

    lead: Words
    before_name: Words  # or before the JSON object that holds the name
    after_name: Words
    after_arguments: Words
    separator: Words
    trail: Words


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallFormat:
    """How a model writes its tool calls: `lead call (separator call)* trail`.

    Each text is spelled as in the model's chat template. In `call`, NAME stands for the function's
    name, ARGUMENTS for its arguments, and INDEX for the call's number in the conversation.
    """

    markers: Words = ()  # all that a tokenizer may hold as special tokens
    lead: str = ""
    call: str
    separator: str = ""
    trail: str = ""
    # "json", "python" for keyword arguments, "gemma" for Gemma 4's notation, or the layout of one
    # argument with its KEY and VALUE.
    arguments: str = "json"

    # Words that the model may leave out. Without its first word, a call must name one of the tools.
    optional: Words = ()
    hint: str = ""  # a marker that may come first, and means nothing
    id_marker: str = ""  # a marker after the name, followed by an id that is ignored
    ids: Literal["long", "short", "numbered"] = "long"  # the call ids that the template needs back

    # An earlier layout that has the same first marker. The parser reads both. The grammar uses it
    # if the tokenizer lacks a marker that `call` has.
    older: "CallFormat | None" = None
    # The format to enforce, if that is not this one with its arguments as JSON.
    enforced_as: "CallFormat | None" = None

    def enforced(self, added_ids: Mapping[str, int]) -> "CallFormat":
        """Returns the format that a grammar makes the model write.

        A JSON schema can be enforced only on JSON. No word is optional, because the parser must
        not find a call in what the grammar took for text.
        """
        chosen = self.enforced_as or self
        if self.older and any(m in self.call and m not in added_ids for m in self.markers):
            chosen = self.older
        return dataclasses.replace(chosen, arguments="json", optional=(), older=None)

    def split(self, text: str) -> Words:
        """Splits a part of the layout into its markers and the texts between them."""
        markers = "|".join(map(re.escape, self.markers)) or "(?!)"
        return tuple(filter(None, re.split(f"({markers})", text)))

    @cached_property
    def is_object(self) -> bool:
        """Whether the name and the arguments are members of one JSON object."""
        return bool(_OBJECT.search(self.call))

    @cached_property
    def words(self) -> CallWords:
        if self.is_object:
            (before, after), between = _OBJECT.split(self.call), ""
        else:
            before, rest = _NAME.split(self.call)
            between, after = rest.split("ARGUMENTS")
        parts = (self.lead, before, between, after, self.separator, self.trail)
        return CallWords(*map(self._words, parts))

    @cached_property
    def first_words(self) -> Words:
        """The words up to the first call's name, or up to the brace of its object."""
        return self.words.lead + self.words.before_name + (("{",) if self.is_object else ())

    @cached_property
    def openings(self) -> Words:
        """The words with which a call can begin."""
        words = self.first_words
        required = next(i for i, word in enumerate(words) if word not in self.optional)
        return words[: required + 1] + ((self.hint,) if self.hint else ())

    @property
    def opening_marker(self) -> str:
        """The marker that sets calls apart from text, or an empty string if there is none."""
        return self.first_words[0] if self.first_words[0] in self.markers else ""

    @cached_property
    def tags(self) -> ArgumentTags | None:
        if self.arguments in ("json", "python", "gemma"):
            return None
        before, between, after = re.split(r'"?KEY"?|VALUE', self.arguments)
        after_key, *before_value = self._words(between)
        on_own_lines = between.endswith("\n")
        return ArgumentTags(before, after_key, "".join(before_value), after.strip(), on_own_lines)

    def _words(self, text: str) -> Words:
        return tuple(word for piece in self.split(text) for word in piece.split())
