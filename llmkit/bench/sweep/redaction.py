"""Finds the secrets in commands and options, and takes them out of whatever is stored or shown."""

import json
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from llmkit.bench.sweep.commands import is_flag
from llmkit.util.secrecy import ANY_NAME, KNOWN_SHAPE, URL_LOGIN, is_secret

HIDDEN = "REDACTED"

_PAIR = re.compile(r"([\w.-]+)(?:=|:\s+)(.+)", re.DOTALL)
_QUERY_PAIR = re.compile(rf"""([?&][\w.-]*?{ANY_NAME}=)([^&\s'"\\]+)""", re.IGNORECASE)
# A secret shorter than this is hidden only after a name such as `key`. Hiding every "1" would ruin
# a log.
_MIN_DISTINCTIVE_LENGTH = 6


class Redactor:
    """Learns secrets from the environment, commands and options, and hides them in any text."""

    def __init__(self) -> None:
        self._secrets = {value for name, value in os.environ.items() if is_secret(name)}
        self._secrets = {
            value for value in self._secrets if len(value) >= 2 * _MIN_DISTINCTIVE_LENGTH
        }

    def command(self, words: Sequence[str]) -> list[str]:
        """The words with their secrets hidden. From now on, `text` hides those too."""
        shown, secret_follows = [], False
        for word in words:
            if is_flag(word):
                secret_follows = "=" not in word and is_secret(word)
            shown.append(
                self._hide(word) if secret_follows and not is_flag(word) else self._word(word)
            )
        return shown

    def options(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Like `command`, for options that are given by name."""
        return {name: self._option(value, is_secret(name)) for name, value in values.items()}

    def text(self, text: str) -> str:
        """Hide the secrets seen so far, and anything that has the form of a secret."""
        for secret in sorted(self._secrets, key=len, reverse=True):
            if len(secret) >= _MIN_DISTINCTIVE_LENGTH:
                text = text.replace(secret, HIDDEN)
            elif secret in text:
                named = rf"((?:{ANY_NAME}|bearer)\W+){re.escape(secret)}(?!\w)"
                text = re.sub(named, rf"\1{HIDDEN}", text, flags=re.IGNORECASE)
        return _hide_by_pattern(text, lambda _: HIDDEN)

    def document(self, value: Any) -> Any:
        """Apply `text` to every string value in a JSON document."""
        if isinstance(value, dict):
            return {key: self.document(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.document(each) for each in value]
        return self.text(value) if isinstance(value, str) else value

    def _option(self, value: Any, secret: bool) -> Any:
        if isinstance(value, dict):
            return {k: self._option(v, secret or is_secret(str(k))) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._option(each, secret) for each in value]
        if secret and value is not None and not isinstance(value, bool):
            return self._hide(str(value))
        return self._word(value) if isinstance(value, str) else value

    def _word(self, word: str) -> str:
        if word.startswith("{"):
            try:
                document = json.loads(word)
                shown = self.options(document)
                return word if shown == document else json.dumps(shown)
            except (ValueError, RecursionError):
                pass
        # `TOKEN=a b` may be a script, or a value with a space.
        pair = _PAIR.fullmatch(word)
        if pair and (" -" not in word or ":" in word[: pair.start(2)] or pair[2][0] == "{"):
            value = self._hide(pair[2]) if is_secret(pair[1]) else self._word(pair[2])
            return word[: pair.start(2)] + value
        if len(inner := _words_of(word)) > 1:  # the script of sh -c or ssh
            shown_words = self.command(inner)
            return word if shown_words == inner else shlex.join(shown_words)
        return _hide_by_pattern(word, self._hide)

    def _hide(self, secret: str) -> str:
        # "Bearer abc" may come back as "abc", and "a,b" as either key.
        first = re.sub(r"^(Bearer|Basic)\s+|(?<=\S)\s.*", "", secret, count=1, flags=re.DOTALL)
        self._secrets |= {secret, unquote(secret), *first.split(",")} - {""}
        return HIDDEN


def _words_of(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def _hide_by_pattern(text: str, hide: Callable[[str], str]) -> str:
    def login(found: re.Match[str]) -> str:
        user = found["user"] or ""
        return user + hide(found[0].removeprefix(user))

    text = URL_LOGIN.sub(login, text)
    text = _QUERY_PAIR.sub(lambda found: found[1] + hide(found[2]), text)
    return KNOWN_SHAPE.sub(HIDDEN, text)
