"""Formats weights in a profile's unit."""

from typing import NamedTuple

from ebpfprof.profile.units import SIZES, fitting, is_bytes, nanoseconds_in

_TIME_UNITS = (("h", 3600e9), ("min", 60e9), ("s", 1e9))
_LATENCIES = ((1e9, "s"), (1e6, "ms"), (1e3, "us"))
_COUNTS = ((10**12, "T"), (10**9, "G"), (1, ""))
_WIDTH = 11
_EXACT_WIDTH = 15


def time_text(nanoseconds: float) -> str:
    if not nanoseconds:
        return "0"
    for unit, size in _TIME_UNITS:
        if abs(nanoseconds) >= size * (1 if unit == "s" else 2):
            return f"{nanoseconds / size:,.2f} {unit}"
    return (
        f"{nanoseconds / 1e6:.2f} ms" if abs(nanoseconds) >= 1e5 else f"{nanoseconds / 1e3:.2f} us"
    )


def latency_text(nanoseconds: int | None) -> str:
    """Has more digits than `time_text`, for single calls."""
    if nanoseconds is None:
        return "-"
    size, symbol = fitting(nanoseconds, _LATENCIES)
    return f"{nanoseconds / size:.3f} {symbol}"


def size_text(count: int) -> str:
    """Has few digits, since heap sizes are estimates."""
    size, symbol = fitting(count, SIZES[1:])
    return f"{count / size:.{int(size > 1)}f} {symbol}"


def amount_text(amount: float, unit: str) -> str:
    if each := nanoseconds_in(unit):
        return time_text(amount * each)
    size, symbol = fitting(amount, SIZES if is_bytes(unit) else _COUNTS)
    if size > 1:
        return f"{amount / size:,.2f} {symbol}"
    return f"{round(amount):,} {symbol if amount else ''}".rstrip()


class WeightFormat(NamedTuple):
    """Formats weights, and their shares of a whole."""

    unit: str
    whole: int
    is_exact: bool = False  # whole numbers in the unit, for scripts
    is_change: bool = False  # positive weights get a + sign
    divisor: int = 1  # the weights and the whole are multiples of their true values

    @property
    def width(self) -> int:
        return _EXACT_WIDTH if self.is_exact else _WIDTH

    def amount(self, weight: int) -> str:
        value = weight if self.divisor == 1 else weight / self.divisor
        text = str(round(value)) if self.is_exact else amount_text(value, self.unit)
        return f"+{text}" if self.is_change and weight > 0 else text

    def share(self, weight: int) -> str:
        return format(weight / (self.whole or 1), "+.1%" if self.is_change and weight else ".1%")

    def cells(self, weight: int) -> str:
        return f"{self.amount(weight):>{self.width}} {self.share(weight):>7}"

    def cells_or_blank(self, weight: int) -> str:
        return self.cells(weight) if weight else self.heading("")

    def heading(self, title: str) -> str:
        """Pads the title to the width of `cells`."""
        return title.rjust(self.width + 8)
