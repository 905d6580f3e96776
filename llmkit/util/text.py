"""Decodes users' files, and escapes text before it reaches a terminal or a spreadsheet."""

import json
import re

# Control characters but tab and newline, line separators, direction overrides and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A spreadsheet that expects another delimiter ignores the quotes, and so may begin a cell
# after any semicolon, tab or newline.
_FORMULA = re.compile(r"""(^|[;\t\n])(?=(?:[^\S\t\n]|")*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def decode_text(data: bytes) -> str:
    """Decode a file in any Unicode encoding, or raise a ValueError that names the first bad line.

    A legacy code page is never guessed, because a wrong guess would change a prompt silently.
    """
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise ValueError(f"line {line}: it is not UTF-8 or UTF-16. Save it as UTF-8.") from None


def printable(text: object) -> str:
    """Return the text with characters that could control a terminal written as escapes."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def as_cell(text: str) -> str:
    """Escape text for a CSV cell, so that a spreadsheet cannot read it as a formula."""
    return _FORMULA.sub(r"\1'", printable(text))
