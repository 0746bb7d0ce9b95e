"""The units of sample types, in the spellings that profilers use."""

from collections.abc import Sequence

SIZES = ((1 << 40, "TiB"), (1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B"))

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
    """Returns 0 if the unit is not one of time."""
    return _NANOSECONDS.get(unit.lower(), 0)


def is_bytes(unit: str) -> bool:
    return unit.lower() in ("bytes", "byte")


def fitting(amount: float, scales: Sequence[tuple[float, str]]) -> tuple[float, str]:
    """Returns the first scale whose size the amount reaches, or else the last."""
    return next((scale for scale in scales if abs(amount) >= scale[0]), scales[-1])
