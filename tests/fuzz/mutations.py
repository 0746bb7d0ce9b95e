"""Numbers that parsers get wrong, and mutations that put them into valid input."""

import re

_BITS = (7, 8, 15, 16, 24, 30, 31, 32, 40, 47, 60, 62, 63, 63, 64)
_TOKEN = re.compile(rb"\w+|.", re.DOTALL)
_ODD_TEXTS = (
    *(b"\0", b"\n", b"\r", b"\t", b" ", b";", b":", b"(", b")", b"<", b"[", b"%s", b"{0}", b"\\"),
    *(b"\x1b[2J", b"\xff", b"\xed\xa0\x80", b"\xef\xbb\xbf", "\u0663\u00b2\u2028".encode(), b""),
    *(b"nan", b"1e999", b"0.5", b"-0", b"[" * 2000, b"9" * 5000, b"f" * 16, b"../", b"/"),
)


def number(rng):
    """Returns a number of either sign: often a small one, or one near a power of two."""
    near_a_power = (1 << rng.choice(_BITS)) + rng.choice((-4096, -16, -8, -2, -1, -1, 0, 0, 1))
    any_size = rng.getrandbits(rng.randrange(1, 65))
    extreme = rng.choice((2**62, 2**63 - 1, 2**63 - 8, 2**63, 2**64 - 1))
    small = rng.randrange(rng.choice((9, 300)))
    size = rng.choice((0, small, small, near_a_power, any_size, extreme))
    return -size if rng.random() < 0.2 else size


def word(value, size=8):
    return (value % 256**size).to_bytes(size, "little")


def leb128(value):
    """Signed LEB128, which also serves as a protobuf varint."""
    encoded = bytearray()
    while not -64 <= value < 64:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value & 0x7F])


def mutation_count(rng):
    """Usually few, so that the parser gets past the first mutation."""
    return rng.choice((1, 1, 2, 3, 8, 30))


def overwrite_fields(rng, data, spans=None, times=None):
    """Overwrites a few fields in place. Spans are (start, size), and all are equally likely."""
    data = bytearray(data)
    spans = [span for span in spans or [(0, len(data))] if span[1] > 0]
    for start, size in rng.choices(spans, k=times or mutation_count(rng)) if spans else ():
        width = rng.choice((1, 1, 1, 2, 4, 4, 8, 8))
        # Headers come first, and most fields are aligned.
        offset = rng.randrange(rng.choice((size, size, min(size, 48))))
        at = start + (offset - offset % width if rng.random() < 0.8 else offset)
        new = _replacement(rng, data, at, width, start + rng.randrange(size))
        data[at : at + len(new)] = new[: max(len(data) - at, 0)]
    return bytes(data)


def _replacement(rng, data, at, width, elsewhere):
    old = int.from_bytes(data[at : at + width], "little")
    match rng.randrange(8):
        case 0:
            return word(old ^ 1 << rng.randrange(8 * width), width)
        case 1:
            return word(old + rng.choice((-16, -8, -4, -2, -1, 1, 2, 4, 8, 16)), width)
        case 2:
            return rng.randbytes(width)
        case 3:
            return leb128(number(rng))
        case 4:  # probably another offset of the same kind, which creates cycles
            return data[elsewhere - (elsewhere - at) % width :][: rng.choice((width, 24))]
    return word(number(rng), width)


def mutate_bytes(rng, data):
    """Overwrites fields, truncates the data, or removes or repeats a range."""
    start = rng.randrange(len(data) + 1)
    end = start + rng.choice((1, 4, 16, 100))
    match rng.randrange(8):
        case 0:
            return data[:start]
        case 1:
            return data[:start] + data[end:]
        case 2:
            return data[:start] + data[start:end] * rng.choice((2, 3, 300)) + data[end:]
    return overwrite_fields(rng, data)


def mutate_text(rng, text):
    """Replaces a few words or punctuation marks."""
    tokens = _TOKEN.findall(text) or [b""]
    for _ in range(rng.choice((1, 1, 2, 6))):
        numbers = [at for at, token in enumerate(tokens) if token[:1].isdigit()]
        at = rng.choice(rng.choice((numbers, None)) or range(len(tokens)))
        run = b"".join(tokens[at : at + rng.randrange(1, 5)])[:20]
        written = rng.choice((b"%d", b"%x", b"%#x")) % number(rng)
        repeated = run * rng.choice((2, 1000))
        odd = rng.choice(_ODD_TEXTS)
        new = rng.choice((written, written, b"9" * 18, repeated, rng.choice(tokens), odd, odd))
        old, is_everywhere = tokens[at], len(new) < 99 and rng.random() < 0.3
        tokens = [
            new if n == at or (is_everywhere and t == old) else t for n, t in enumerate(tokens)
        ]
    return b"".join(tokens)


def mutate_records(rng, records):
    """Sometimes drops, repeats or moves one record."""
    records = list(records)
    if records and rng.random() < 0.3:
        record = records.pop(rng.randrange(len(records)))
        at = rng.randrange(len(records) + 1)
        records[at:at] = [record] * rng.choice((0, 1, 2, 20))
    return records


def mutate_json(rng, document):
    """Replaces one value, at any depth."""
    if isinstance(document, dict | list) and document and rng.random() < 0.9:
        copy = document.copy()
        key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        copy[key] = mutate_json(rng, copy[key])
        return copy
    odd = (None, True, "", "\ud800", "\x1b[2J", [], [[]], {}, 0.5, 1e999, 10**400)
    return rng.choice((number(rng), rng.choice(odd)))
