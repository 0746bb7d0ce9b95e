"""Numbers that parsers get wrong, and ways of putting them into sound input."""

import re

_BITS = (7, 8, 15, 16, 24, 30, 31, 32, 40, 47, 60, 62, 63, 63, 64)
_TOKEN = re.compile(rb"\w+|.", re.DOTALL)
_ODD_TEXTS = (
    *(b"\0", b"\n", b"\r", b"\t", b" ", b";", b":", b"(", b")", b"<", b"[", b"%s", b"{0}", b"\\"),
    *(b"\x1b[2J", b"\xff", b"\xed\xa0\x80", b"\xef\xbb\xbf", "\u0663\u00b2\u2028".encode(), b""),
    *(b"nan", b"1e999", b"0.5", b"-0", b"[" * 2000, b"9" * 5000, b"f" * 16, b"../", b"/"),
)


def number(dice):
    """Small, or near a power of two, and of either sign."""
    near_a_power = (1 << dice.choice(_BITS)) + dice.choice((-4096, -16, -8, -2, -1, -1, 0, 0, 1))
    any_size = dice.getrandbits(dice.randrange(1, 65))
    extreme = dice.choice((2**62, 2**63 - 1, 2**63 - 8, 2**63, 2**64 - 1))
    small = dice.randrange(dice.choice((9, 300)))
    size = dice.choice((0, small, small, near_a_power, any_size, extreme))
    return -size if dice.random() < 0.2 else size


def word(value, size=8):
    return (value % 256**size).to_bytes(size, "little")


def leb128(value):
    """Also protobuf's varint."""
    encoded = bytearray()
    while not -64 <= value < 64:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value & 0x7F])


def how_many(dice):
    """Mostly so few that the parser gets past the first."""
    return dice.choice((1, 1, 2, 3, 8, 30))


def overwritten(dice, data, spans=None, times=None):
    """With all else in its place. Spans are starts and sizes, and all are equally likely."""
    data = bytearray(data)
    spans = [span for span in spans or [(0, len(data))] if span[1] > 0]
    for start, size in dice.choices(spans, k=times or how_many(dice)) if spans else ():
        width = dice.choice((1, 1, 1, 2, 4, 4, 8, 8))
        # Headers come first, and most fields are aligned.
        offset = dice.randrange(dice.choice((size, size, min(size, 48))))
        at = start + (offset - offset % width if dice.random() < 0.8 else offset)
        new = _replacement(dice, data, at, width, start + dice.randrange(size))
        data[at : at + len(new)] = new[: max(len(data) - at, 0)]
    return bytes(data)


def _replacement(dice, data, at, width, elsewhere):
    old = int.from_bytes(data[at : at + width], "little")
    match dice.randrange(8):
        case 0:
            return word(old ^ 1 << dice.randrange(8 * width), width)
        case 1:
            return word(old + dice.choice((-16, -8, -4, -2, -1, 1, 2, 4, 8, 16)), width)
        case 2:
            return dice.randbytes(width)
        case 3:
            return leb128(number(dice))
        case 4:  # likely another offset of the same kind, which makes for circles
            return data[elsewhere - (elsewhere - at) % width :][: dice.choice((width, 24))]
    return word(number(dice), width)


def mangled(dice, data):
    """Overwritten, or else with a run taken out or repeated."""
    start = dice.randrange(len(data) + 1)
    end = start + dice.choice((1, 4, 16, 100))
    match dice.randrange(8):
        case 0:
            return data[:start]
        case 1:
            return data[:start] + data[end:]
        case 2:
            return data[:start] + data[start:end] * dice.choice((2, 3, 300)) + data[end:]
    return overwritten(dice, data)


def reworded(dice, text):
    """The same for text, a word or a sign at a time."""
    tokens = _TOKEN.findall(text) or [b""]
    for _ in range(dice.choice((1, 1, 2, 6))):
        numbers = [at for at, token in enumerate(tokens) if token[:1].isdigit()]
        at = dice.choice(dice.choice((numbers, None)) or range(len(tokens)))
        run = b"".join(tokens[at : at + dice.randrange(1, 5)])[:20]
        written = dice.choice((b"%d", b"%x", b"%#x")) % number(dice)
        repeated = run * dice.choice((2, 1000))
        odd = dice.choice(_ODD_TEXTS)
        new = dice.choice((written, written, b"9" * 18, repeated, dice.choice(tokens), odd, odd))
        old, is_everywhere = tokens[at], len(new) < 99 and dice.random() < 0.3
        tokens = [
            new if n == at or (is_everywhere and t == old) else t for n, t in enumerate(tokens)
        ]
    return b"".join(tokens)


def rearranged(dice, records):
    """With one left out, repeated or moved."""
    records = list(records)
    if records and dice.random() < 0.3:
        record = records.pop(dice.randrange(len(records)))
        at = dice.randrange(len(records) + 1)
        records[at:at] = [record] * dice.choice((0, 1, 2, 20))
    return records


def with_other_values(dice, document):
    """For what JSON can hold. One value changes, at any depth."""
    if isinstance(document, dict | list) and document and dice.random() < 0.9:
        copy = document.copy()
        key = dice.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        copy[key] = with_other_values(dice, copy[key])
        return copy
    odd = (None, True, "", "\ud800", "\x1b[2J", [], [[]], {}, 0.5, 1e999, 10**400)
    return dice.choice((number(dice), dice.choice(odd)))
