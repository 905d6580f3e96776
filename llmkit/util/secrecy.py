"""Patterns that recognise a secret by its name, its format, or its position in a URL."""

import re

# Names that always mean a secret, even in the middle of a sentence.
CERTAIN_SECRET_NAME = (
    r"(?:(?:api|access|private)[-_]?keys?|(?:hf|hub|auth|access|session)[-_]?token"
    r"|secret[a-z_-]{0,20}|pass(?:word|wd|phrase))"
)
# The names above, and words such as "token" that have other meanings in a sentence.
ANY_NAME = (
    rf"(?:{CERTAIN_SECRET_NAME}"
    r"|(?<![a-z])(?:key|token|pass|credentials?|auth(?:orization)?|cookie|hft))"
)
# The broadest pattern, for places where hiding too much does no harm.
POSSIBLE_SECRET_NAME = rf"(?:{ANY_NAME}|key|token|pass|credential|auth|header)"

KNOWN_SHAPE = re.compile(r"\b(?:hf_[A-Za-z0-9]{12,}|sk-[\w-]{8,})")  # a hub token or an API key

_IN_URL = r'(?!://|"[,:}\]])\S'  # up to the next URL, or the end of a JSON string
# A password may hold an unescaped / or @. A login without one is a token.
URL_LOGIN = re.compile(
    rf'(?<=://)(?:(?P<user>[^\s/:"]*:)(?!\d+/)(?:{_IN_URL})+|(?:(?!/){_IN_URL})+)(?=@)'
)

_ENDS_IN_NAME = re.compile(f"{ANY_NAME}$", re.IGNORECASE)
_IN_VARIABLE = re.compile(f"{CERTAIN_SECRET_NAME}|(?:{ANY_NAME}|token)$", re.IGNORECASE)


def is_secret(name: str) -> bool:
    """Whether an option's name ends in a word for a secret.

    --max-num-batched-tokens, --tokenizer and --api-key-file do not.
    """
    return _ENDS_IN_NAME.search(name) is not None


def is_secret_variable(name: str) -> bool:
    """Whether an environment variable's name suggests a secret, as API_KEY_2 and CITOKEN do."""
    return _IN_VARIABLE.search(name) is not None
