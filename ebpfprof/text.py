"""Makes names from profiled programs safe to show and to encode."""


def printable(text: str) -> str:
    """Escapes control characters, and the non-UTF-8 bytes that paths hold as surrogates."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _escape(c) for c in text)


def valid_text(text: str) -> str:
    """Escapes the surrogates in a path, since protobuf and servers reject them."""
    if text.isascii():
        return text
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _escape(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) & 0xFF:02x}"
    return character.encode("unicode_escape").decode()
