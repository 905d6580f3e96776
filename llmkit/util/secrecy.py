"""How a secret is known: by its name, by its shape, or by its place in a URL."""

import re

# These name a secret wherever they stand, even in a sentence.
SURE_NAME = (
    r"(?:(?:api|access|private)[-_]?keys?|(?:hf|hub|auth|access|session)[-_]?token"
    r"|secret[a-z_-]{0,20}|pass(?:word|wd|phrase))"
)
# With those that a sentence uses for other things too.
ANY_NAME = (
    rf"(?:{SURE_NAME}|(?<![a-z])(?:key|token|pass|credentials?|auth(?:orization)?|cookie|hft))"
)
# For where it costs nothing to hide too much.
SUSPECT_PART = rf"(?:{ANY_NAME}|key|token|pass|credential|auth|header)"

KNOWN_SHAPE = re.compile(r"\b(?:hf_[A-Za-z0-9]{12,}|sk-[\w-]{8,})")  # a hub token or an API key

_IN_URL = r'(?!://|"[,:}\]])\S'  # up to the next URL, or the end of a JSON string
# A password may hold an unescaped / or @. A login without one is a token.
URL_LOGIN = re.compile(
    rf'(?<=://)(?:(?P<user>[^\s/:"]*:)(?!\d+/)(?:{_IN_URL})+|(?:(?!/){_IN_URL})+)(?=@)'
)

_ENDS_IN_NAME = re.compile(f"{ANY_NAME}$", re.IGNORECASE)
_IN_VARIABLE = re.compile(f"{SURE_NAME}|(?:{ANY_NAME}|token)$", re.IGNORECASE)


def is_secret(name: str) -> bool:
    """The last word decides: --max-num-batched-tokens, --tokenizer and --api-key-file are none."""
    return _ENDS_IN_NAME.search(name) is not None


def is_secret_variable(name: str) -> bool:
    """People name their own variables, as in API_KEY_2 and CITOKEN."""
    return _IN_VARIABLE.search(name) is not None
