"""A set of labels as one string, which is much cheaper to group by than an array.

Each label is a line, NAME=VALUE, with a newline on either side, so a matcher is a substring.
"""

import re

_ESCAPED = re.compile(rb"\\(.)")


def encode(labels: dict[str, str]) -> bytes:
    return b"\n" + b"".join(line(*label) + b"\n" for label in sorted(labels.items()) if label[1])


def line(name: str, value: str) -> bytes:
    return raw(f"{name}={value}").replace(b"\\", b"\\\\").replace(b"\n", b"\\n")


def parse_line(text: bytes) -> tuple[str, str]:
    text = _ESCAPED.sub(lambda match: b"\n" if match[1] == b"n" else match[1], text)
    name, _, value = text.decode(errors="surrogateescape").partition("=")
    return name, value


def raw(text: str) -> bytes:
    """Stray bytes become themselves again. Other surrogates have no bytes to go back to."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace")
