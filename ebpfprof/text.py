"""Names come from the profiled programs, and must stay text wherever they are shown."""


def printable(text: str) -> str:
    """Escapes control characters, and the stray bytes that paths hold as surrogates."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _escape(c) for c in text)


def valid_text(text: str) -> str:
    """Paths hold their stray bytes as surrogates, which neither protobuf nor any server takes."""
    if text.isascii():
        return text
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _escape(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) & 0xFF:02x}"
    return character.encode("unicode_escape").decode()
