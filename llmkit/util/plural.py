"""Numbers with their nouns, for messages."""


def counted(number: int, noun: str) -> str:
    """Return a number and its noun, such as "1 token" or "1,024 tokens"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
