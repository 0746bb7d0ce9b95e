"""The units of sample types, as their producers spell them."""

_NANOSECONDS = {
    word: size
    for words, size in (
        ("nanoseconds nanosecond ns", 1),
        ("microseconds microsecond us", 10**3),
        ("milliseconds millisecond ms", 10**6),
        ("seconds second s", 10**9),
    )
    for word in words.split()
}


def nanoseconds_in(unit: str) -> int:
    """0 if it is no unit of time."""
    return _NANOSECONDS.get(unit.lower(), 0)


def is_bytes(unit: str) -> bool:
    return unit.lower() in ("bytes", "byte")
