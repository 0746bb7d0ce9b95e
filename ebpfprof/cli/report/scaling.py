"""By how much a base is scaled before it is compared."""

from fractions import Fraction
from typing import NamedTuple

from ebpfprof.cli.report.subject import Subject
from ebpfprof.errors import ProfilerError
from ebpfprof.profile.comments import SPAN

_LEVELS = "inuse_"  # what is held at one moment has no rate
_NOTABLE_RATIO = 1.05


class Scaling(NamedTuple):
    factor: Fraction = Fraction(1)
    sentence: str = ""  # goes wherever the figures go
    unscaled: tuple[str, ...] = ()  # sample types

    def factor_for(self, sample_type: str) -> Fraction:
        return Fraction(1) if sample_type in self.unscaled else self.factor


def scaling_of(choice: str | None, now: Subject, base: Subject) -> Scaling:
    """Without a choice, spans of time are compared by rate, and all else as measured."""
    if not base.weight:
        raise ProfilerError("the base weighs nothing: choose another, or another --sample-type")
    if choice == "total":
        factor = Fraction(now.weight or base.weight, base.weight)
        return Scaling(factor, _sentence(factor, "total"))
    has_durations = min(now.duration_ns, base.duration_ns) > 0
    # A side that does not say how it ended was most likely recorded as the other was.
    are_spans = {now.extent, base.extent} - {""} == {SPAN} and has_durations
    if choice == "none" or (choice is None and not are_spans):
        return Scaling()
    if not has_durations:
        raise ProfilerError(
            "a profile does not say how long it ran: give --diff-scale total or none"
        )
    factor = Fraction(now.duration_ns, base.duration_ns)
    levels = () if choice else tuple(name for name in now.sample_types if name.startswith(_LEVELS))
    measure = f"recorded time, except for {' and '.join(levels)}" if levels else "recorded time"
    return Scaling(factor, _sentence(factor, measure), levels)


def unscaled_text(choice: str | None, now: Subject, base: Subject) -> str:
    short, long = sorted((now.duration_ns, base.duration_ns))
    may_be_spans = not (now.extent or base.extent) or SPAN in (now.extent, base.extent)
    if choice is None and may_be_spans and 0 < short * _NOTABLE_RATIO < long:
        return (
            "Compared as measured, though the durations differ: --diff-scale time compares rates."
        )
    return "Compared as measured."


def _sentence(factor: Fraction, measure: str) -> str:
    return f"The base is scaled by {float(factor):.4g}, to the same {measure}."
