"""The letters with which a byte-level vocabulary spells bytes."""


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write visible Latin-1 bytes as is, and the rest from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = sorted(set(range(256)).difference(visible))
    return {chr(byte): byte for byte in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}


BYTE_OF_LETTER = _byte_level_alphabet()
