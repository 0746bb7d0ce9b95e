"""The perf events that run the sampler on a CPU.

A timer with a fixed period would always meet the same phase of a program that has that period. So
the clock has two timers, whose rates add up to the asked one. The rate is split at random, and
anew every few hundred samples. Every sample weighs the same, whichever timer has taken it.
"""

import errno
import os

from ebpfprof.capture.options import NANOSECONDS, CaptureOptions
from ebpfprof.errors import ProfilerError
from ebpfprof.linux import perf

# The slower timer's share. Within these bounds, neither period is a multiple of the asked one.
_LEAST_SHARE, _MOST_SHARE = 0.34, 0.49
_SAMPLES_PER_SPLIT = 200
_SHORTEST_SPLIT_S = 1.0


def open_triggers(cpu: int, options: CaptureOptions) -> list[int]:
    """They are disabled."""
    opened: list[int] = []
    try:
        for rate in _rates(options, options.frequency):
            opened.append(_open(cpu, options, rate))  # noqa: PERF401 - kept for closing
    except BaseException:
        for fd in opened:
            os.close(fd)
        raise
    return opened


def restart(triggers: list[int], options: CaptureOptions, every_s: float) -> None:
    """A timer that is restarted loses half a period on average. The rate makes up for that."""
    for fd, rate in zip(triggers, _rates(options, options.frequency + 1 / every_s), strict=False):
        perf.set_rate(fd, rate)


def split_lasts_s(options: CaptureOptions) -> float:
    return max(_SAMPLES_PER_SPLIT / options.frequency, _SHORTEST_SPLIT_S)


def _rates(options: CaptureOptions, hertz: float) -> list[int]:
    """A hardware counter takes a frequency, and any other event a period."""
    if not options.perf_event.is_clock:
        return [options.frequency if options.perf_event.is_hardware else 1]
    chance = int.from_bytes(os.urandom(4)) / (1 << 32)
    share = _LEAST_SHARE + chance * (_MOST_SHARE - _LEAST_SHARE)
    return [round(NANOSECONDS / (hertz * part)) for part in (share, 1 - share)]


def _open(cpu: int, options: CaptureOptions, rate: int) -> int:
    perf_event, flags = options.perf_event, perf.Flag.DISABLED
    if not perf_event.is_hardware:
        flags |= perf.Flag.EXCLUDE_IDLE
        return perf.open_event(perf.SOFTWARE, perf_event.config, cpu, flags, rate=rate)
    try:
        flags |= perf.Flag.FREQUENCY
        return perf.open_event(perf.HARDWARE, perf_event.config, cpu, flags, rate=rate)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EOPNOTSUPP, errno.ENODEV, errno.EINVAL):
            raise
        raise ProfilerError(
            f"this machine has no counter for {perf_event.name} (most virtual machines have none): "
            "use --event cpu-clock"
        ) from None
