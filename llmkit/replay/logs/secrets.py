"""Keeps secrets and users' text out of what is quoted from a log."""

import re

from llmkit.util.secrecy import CERTAIN_SECRET_NAME, KNOWN_SHAPE, URL_LOGIN

_HIDDEN = "(hidden)"
_MAX_KNOWN_SECRETS = 64
_VALUE = r"""\[[^\]]*\]?|'[^']*'?|"[^"]*"?|[^\s,)}]+"""
_SETTING = re.compile(
    rf"""(?i)({CERTAIN_SECRET_NAME}['"]?\s?[=:]\s?|--{CERTAIN_SECRET_NAME} """
    r"""|\btoken=|\bbearer |authorization: \w+ )"""
    f"({_VALUE})"
)
_URL_QUERY = r"""(?<=\w\?)\w+=[^\s'"]+"""
_SHAPED = re.compile(f"{URL_LOGIN.pattern}|{_URL_QUERY}|{KNOWN_SHAPE.pattern}")
_USER_TEXT = re.compile(
    r"""\b((?:prompt|prompt_token_ids|messages|content|input_value)['"]?[=:] ?)['"\[{].*"""
)


class Secrets:
    """Hides secrets that it recognises by name, by format, or from the server's arguments."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def learn(self, arguments: str) -> None:
        """Remember the secret values in the server's logged arguments."""
        for found in _SETTING.finditer(arguments):
            for value in re.findall(r"""[^\s'",\[\]]{6,}""", found[2]):
                if len(self._known) < _MAX_KNOWN_SECRETS:
                    self._known.add(value)

    def hide(self, text: str) -> str:
        text = _SHAPED.sub(_HIDDEN, _SETTING.sub(rf"\1{_HIDDEN}", text))
        for value in sorted(self._known, key=len, reverse=True):
            text = text.replace(value, _HIDDEN)
        return text

    def quote(self, message: str, longest: int = 600) -> str:
        """Return the message without secrets or users' text, cut to `longest` characters."""
        text = self.hide(_USER_TEXT.sub(rf"\1{_HIDDEN}", message))
        return text if len(text) <= longest else f"{text[: longest - 3]}..."
