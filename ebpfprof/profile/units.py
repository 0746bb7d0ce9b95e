"""The units of sample types, as their producers spell them and as we show them."""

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
    """0 if it is no unit of time."""
    return _NANOSECONDS.get(unit.lower(), 0)


def is_bytes(unit: str) -> bool:
    return unit.lower() in ("bytes", "byte")


def fitting(amount: float, scales: Sequence[tuple[float, str]]) -> tuple[float, str]:
    """The first of these sizes and symbols that the amount reaches, or else the last."""
    return next((scale for scale in scales if abs(amount) >= scale[0]), scales[-1])
