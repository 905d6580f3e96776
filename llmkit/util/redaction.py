"""Recognises secrets by their name, their format or their place in a URL, and hides them."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

# Names that always mean a secret, even in the middle of a sentence.
_CERTAIN_NAME = (
    r"(?:(?:api|access|private)[-_]?keys?|(?:hf|hub|auth|access|session)[-_]?token"
    r"|secret[a-z_-]{0,20}|pass(?:word|wd|phrase))"
)
# The names above, and words such as "token" that have other meanings in a sentence.
_LIKELY_NAME = (
    rf"(?:{_CERTAIN_NAME}"
    r"|(?<![a-z])(?:key|token|pass|credentials?|auth(?:orization)?|cookie|hft))"
)
# The broadest pattern, for places where hiding too much does no harm.
_POSSIBLE_NAME = rf"(?:{_LIKELY_NAME}|key|token|pass|credential|auth|header)"

_SHORTENED_FLAG = r"^--(?:api[-_]ke?|hf[-_]t(?:o|ok|oke)?)"  # a server accepts a flag's prefix
_SECRET_OPTION = re.compile(f"(?:{_LIKELY_NAME}|{_SHORTENED_FLAG})$", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(f"{_CERTAIN_NAME}|(?:{_LIKELY_NAME}|token)$", re.IGNORECASE)

_TOKEN_FORMAT = re.compile(r"\b(?:hf_[A-Za-z0-9]{12,}|sk-[\w-]{8,})")  # a hub token or an API key
_IN_URL = r'(?!://|"[,:}\]])\S'  # up to the next URL, or the end of a JSON string
# A password may hold an unescaped / or @. A login without a password is a token.
_URL_LOGIN = re.compile(
    rf'(?<=://)(?:(?P<user>[^\s/:"]*:)(?!\d+/)(?:{_IN_URL})+|(?:(?!/){_IN_URL})+)(?=@)'
)
_URL_LOGIN_OR_QUERY = re.compile(rf"""{_URL_LOGIN.pattern}|(?<=\w\?)\w+=[^\s'"]+""")
_SECRET_IN_QUERY = re.compile(rf"""([?&][\w.-]*?{_LIKELY_NAME}=)([^&\s'"\\]+)""", re.IGNORECASE)
# A secret's name and its value in running text, such as `api_key=['a']` or `Bearer a`.
_SECRET_SETTING = re.compile(
    rf"""({_CERTAIN_NAME}['"]?\s?[=:]\s?|--{_CERTAIN_NAME} """
    r"|\btoken=|\bbearer |authorization: \w+ )"
    r"""(\[[^\]]*\]?|'[^']*'?|"[^"]*"?|[^\s,)}]+)""",
    re.IGNORECASE,
)
_POSSIBLE_SECRET_IN_VALUE = re.compile(
    r"(?<=://).*(?=@)|^(?!\w+://)[^/].*(?=@)"  # a login, with a scheme or without
    r"|(?<=\?).+"  # a query
    rf"|[\w-]*{_POSSIBLE_NAME}[\w-]*[\"']?\s*[=:].*"  # a setting inside the value
    rf"|{_TOKEN_FORMAT.pattern}",
    re.IGNORECASE | re.DOTALL,
)
_FLAG = re.compile(r"--?[A-Za-z]")
_NAME_AND_VALUE = re.compile(r"([\w.-]+)(?:=|:\s+)(.+)", re.DOTALL)

# A shorter secret is hidden only after a name such as `key`. Hiding every "1" would ruin a log.
_MIN_DISTINCTIVE_LENGTH = 6
_MAX_SECRETS_FROM_LOGS = 64  # each one slows every later call, and a log may name any number


def is_secret_variable(name: str) -> bool:
    """Whether an environment variable's name suggests a secret, as API_KEY_2 and CITOKEN do."""
    return _SECRET_VARIABLE.search(name) is not None


def has_url_with_secret(text: str) -> bool:
    """Whether a text holds a URL with a login, or with a secret in its query."""
    # The last pattern finds a password with a space, at which the others stop.
    patterns = (_URL_LOGIN, _SECRET_IN_QUERY, "://[^/]*@")
    return "://" in text and any(re.search(pattern, text) for pattern in patterns)


def _is_secret_option(name: str) -> bool:
    """Whether a name ends in a word for a secret. --tokenizer and --api-key-file do not."""
    return _SECRET_OPTION.search(name) is not None


def replace_secrets(text: str, secrets: Iterable[str], placeholder: str = "***") -> str:
    """Replace secrets whose values are known, longest first, since one may contain another."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, placeholder)
    return text


class Redactor:
    """Replaces secrets with a placeholder, and remembers them to hide them in later text too.

    Each method handles one kind of input. `text` hides the least, and keeps JSON valid. `message`
    and `variable` hide more, and are for output that users paste into bug reports.
    """

    def __init__(self, placeholder: str = "REDACTED") -> None:
        self.placeholder = placeholder
        self._secrets: set[str] = set()

    def learn_environment(self, variables: Mapping[str, str]) -> None:
        """Remember the secrets in environment variables. A short value is more likely a setting."""
        for name, value in variables.items():
            if _is_secret_option(name) and len(value) >= 2 * _MIN_DISTINCTIVE_LENGTH:
                self._secrets.add(value)

    def learn_message(self, message: str) -> None:
        """Remember the secrets in a log message, such as a server's list of its arguments."""
        for setting in _SECRET_SETTING.finditer(message):
            for value in re.findall(r"""[^\s'",\[\]]+""", setting[2]):
                is_distinctive = len(value) >= _MIN_DISTINCTIVE_LENGTH
                if is_distinctive and len(self._secrets) < _MAX_SECRETS_FROM_LOGS:
                    self._secrets.add(value)

    def text(self, text: str) -> str:
        """Hide the secrets seen so far, and anything that has the format of a secret."""
        distinctive = {each for each in self._secrets if len(each) >= _MIN_DISTINCTIVE_LENGTH}
        text = replace_secrets(text, distinctive, self.placeholder)
        for secret in sorted(self._secrets - distinctive, key=len, reverse=True):
            if secret in text:
                named = rf"((?:{_LIKELY_NAME}|bearer)\W+){re.escape(secret)}(?!\w)"
                text = re.sub(named, rf"\1{self.placeholder}", text, flags=re.IGNORECASE)
        return self._hide_by_format(text, lambda _: self.placeholder)

    def document(self, value: Any) -> Any:
        """Apply `text` to every string value in a JSON document."""
        if isinstance(value, dict):
            return {key: self.document(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.document(each) for each in value]
        return self.text(value) if isinstance(value, str) else value

    def message(self, message: str) -> str:
        """Like `text`, but also hide what follows a secret's name, and URLs' users and queries."""
        message = _SECRET_SETTING.sub(rf"\1{self.placeholder}", message)
        message = _URL_LOGIN_OR_QUERY.sub(self.placeholder, message)
        return self.text(_TOKEN_FORMAT.sub(self.placeholder, message))

    def variable(self, name: str, value: str) -> str:
        """Return an environment variable's value, without any part that could be a secret."""
        if re.search(_POSSIBLE_NAME, name, re.IGNORECASE):
            return self.placeholder
        return _POSSIBLE_SECRET_IN_VALUE.sub(self.placeholder, value)

    def command(self, words: Sequence[str]) -> list[str]:
        """Return a command's words with their secrets hidden, and remember those secrets."""
        shown, secret_follows = [], False
        for word in words:
            is_flag = _FLAG.match(word)
            if is_flag:
                secret_follows = "=" not in word and _is_secret_option(word)
            shown.append(self._hide(word) if secret_follows and not is_flag else self._word(word))
        return shown

    def options(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Like `command`, for options that are given by name."""
        return {
            name: self._option(value, _is_secret_option(name)) for name, value in values.items()
        }

    def _option(self, value: Any, secret: bool) -> Any:
        if isinstance(value, dict):
            return {
                k: self._option(v, secret or _is_secret_option(str(k))) for k, v in value.items()
            }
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
        pair = _NAME_AND_VALUE.fullmatch(word)
        if pair and (" -" not in word or ":" in word[: pair.start(2)] or pair[2][0] == "{"):
            value = self._hide(pair[2]) if _is_secret_option(pair[1]) else self._word(pair[2])
            return word[: pair.start(2)] + value
        if len(inner := _words_of(word)) > 1:  # the script of sh -c or ssh
            shown_words = self.command(inner)
            return word if shown_words == inner else shlex.join(shown_words)
        return self._hide_by_format(word, self._hide)

    def _hide(self, secret: str) -> str:
        # "Bearer abc" may come back as "abc", and "a,b" as either key.
        first = re.sub(r"^(Bearer|Basic)\s+|(?<=\S)\s.*", "", secret, count=1, flags=re.DOTALL)
        self._secrets |= {secret, unquote(secret), *first.split(",")} - {""}
        return self.placeholder

    def _hide_by_format(self, text: str, hide: Callable[[str], str]) -> str:
        def hide_login(found: re.Match[str]) -> str:
            user = found["user"] or ""
            return user + hide(found[0].removeprefix(user))

        text = _URL_LOGIN.sub(hide_login, text)
        text = _SECRET_IN_QUERY.sub(lambda found: found[1] + hide(found[2]), text)
        return _TOKEN_FORMAT.sub(self.placeholder, text)


def _words_of(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()
