"""The verdict of --fail-above. Weight that was lost may belong to any function."""

from collections.abc import Iterable
from typing import NamedTuple

from ebpfprof.cli.report.question import EXCEEDED_STATUS
from ebpfprof.errors import ProfilerError
from ebpfprof.profile.losses import Losses
from ebpfprof.profile.model import Profile
from ebpfprof.profile.reasons import reason_in
from ebpfprof.profile.units import nanoseconds_in
from ebpfprof.report.diff import Change

_WITHOUT_NAMES = ("lost", "mappings-lost", "internal-error", "not-captured", "file-stalled")
_LONGEST_TICK_NS = 10_000_000  # the kernel throttles sampling until its next tick


class ExceededError(ProfilerError):
    exit_status = EXCEEDED_STATUS


class Doubt(NamedTuple):
    """How much a figure may lack on each side."""

    before: float = 0
    after: float = 0


def without_lost(profile: Profile) -> Profile:
    """Leaves out the samples whose functions are unknown through a failure of ours."""
    kept = [
        sample
        for sample in profile.samples
        if not sample.stack or reason_in(sample.stack[-1].function.name) not in _WITHOUT_NAMES
    ]
    return profile._replace(samples=kept)


def missing_weight(losses: Losses, unit: str, is_sampled: bool) -> float:
    """At most how much is in no sample at all. Lost calls and allocations have no bound."""
    if losses.events or (losses.samples and not is_sampled):
        return float("inf")
    if each := nanoseconds_in(unit):
        return losses.throttles * _LONGEST_TICK_NS / each
    return float("inf") if losses.throttles else 0


def check(figures: Iterable[tuple[Change, Doubt]], whole: int, threshold: float) -> None:
    """Raises unless nothing has grown past the threshold, wherever the lost weight belongs."""
    every = list(figures)
    past = [change for change, doubt in every if (change.growth - doubt.before) / whole > threshold]
    if past:
        others = f", and so did {len(past) - 1:,} more" if past[1:] else ""
        raise ExceededError(
            f"{past[0].name} grew by {past[0].growth / whole:.2%} of the base, "
            f"past the threshold of {threshold * 100:g}%{others}"
        )
    if any((change.growth + doubt.after) / whole > threshold for change, doubt in every):
        raise ProfilerError(
            f"too much was lost to tell whether anything grew by over {threshold * 100:g}%: "
            "record again, with a larger --ring-size or a lower -F"
        )
