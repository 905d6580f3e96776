"""Keeps secrets and users' text out of what is quoted from a log."""

import re

from llmkit.util.secrecy import KNOWN_SHAPE, SURE_NAME, URL_LOGIN

_HIDDEN = "(hidden)"
_MOST_KNOWN = 64
_VALUE = r"""\[[^\]]*\]?|'[^']*'?|"[^"]*"?|[^\s,)}]+"""
_SETTING = re.compile(
    rf"""(?i)({SURE_NAME}['"]?\s?[=:]\s?|--{SURE_NAME} |\btoken=|\bbearer |authorization: \w+ )"""
    f"({_VALUE})"
)
_URL_QUERY = r"""(?<=\w\?)\w+=[^\s'"]+"""
_SHAPED = re.compile(f"{URL_LOGIN.pattern}|{_URL_QUERY}|{KNOWN_SHAPE.pattern}")
_USER_TEXT = re.compile(
    r"""\b((?:prompt|prompt_token_ids|messages|content|input_value)['"]?[=:] ?)['"\[{].*"""
)


class Secrets:
    """Hides secrets by their names and shapes, and by the values that the server started with."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def learn(self, arguments: str) -> None:
        for found in _SETTING.finditer(arguments):
            for value in re.findall(r"""[^\s'",\[\]]{6,}""", found[2]):
                if len(self._known) < _MOST_KNOWN:
                    self._known.add(value)

    def hide(self, text: str) -> str:
        text = _SHAPED.sub(_HIDDEN, _SETTING.sub(rf"\1{_HIDDEN}", text))
        for value in sorted(self._known, key=len, reverse=True):
            text = text.replace(value, _HIDDEN)
        return text

    def quote(self, message: str, longest: int = 600) -> str:
        text = self.hide(_USER_TEXT.sub(rf"\1{_HIDDEN}", message))
        return text if len(text) <= longest else f"{text[: longest - 3]}..."
