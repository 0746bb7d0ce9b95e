"""The title, notes and figures around a flame graph."""

import time
from collections import Counter

from ebpfprof.profile.conventions import notes_of
from ebpfprof.profile.model import Profile, ValueType
from ebpfprof.profile.stacks import weights_by_labels
from ebpfprof.profile.units import SIZES, fitting, is_bytes, nanoseconds_in
from ebpfprof.text import printable

_TIME = ((1e9, "s"), (1e6, "ms"), (1e3, "µs"), (1, "ns"))
_MAX_NAMED_PROGRAMS = 3
_MIN_NAMED_SHARE = 0.05  # of the busiest one's weight
_LAST_DATE_NS = 2**63


def title(profile: Profile) -> str:
    """Names the busiest programs."""
    weights: Counter[str] = Counter()
    for labels, weight in weights_by_labels(profile, is_absolute=True).items():
        for key, value in labels:
            if key == "comm":
                weights[str(value)] += weight
    busiest = weights.most_common(_MAX_NAMED_PROGRAMS)
    named = [name for name, weight in busiest if weight >= busiest[0][1] * _MIN_NAMED_SHARE]
    names = ", ".join(named)
    if len(weights) > len(named):
        names += f" and {len(weights) - len(named):,} more"
    program = profile.mappings[0].path.rpartition("/")[2] if profile.mappings else ""
    return printable(names or program) or "Profile"


def when(profile: Profile) -> list[str]:
    """Returns the duration and the date, if they are known."""
    parts = []
    if profile.duration_ns > 0:
        parts.append(f"over {amount(profile.duration_ns, ValueType('', 'nanoseconds'))}")
    if 10**9 < profile.time_ns < _LAST_DATE_NS:
        parts.append(time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(profile.time_ns // 10**9)))
    return parts


def notes(profile: Profile) -> list[str]:
    return list(map(printable, notes_of(profile)))


def has_two_sides(profile: Profile) -> bool:
    """Flame graphs treat negative samples as a base, whether or not they have its label."""
    return any(min(sample.values) < 0 for sample in profile.samples)


def scales(measure: ValueType) -> list[tuple[float, str]]:
    """Returns the size and symbol of each unit, largest first. A count has no symbol."""
    if each := nanoseconds_in(measure.unit):
        return [(size / each, symbol) for size, symbol in _TIME]
    if is_bytes(measure.unit):
        return list(SIZES)
    return [(1, "" if measure.unit == "count" else printable(measure.unit))]


def amount(value: int, measure: ValueType) -> str:
    size, symbol = fitting(value, scales(measure))
    scaled = value / size
    digits = f"{scaled:,.0f}" if scaled >= 99.95 or scaled.is_integer() else f"{scaled:#.3g}"
    return f"{digits} {symbol}".rstrip()
