"""The perf events of each CPU that is on line: triggers, and a ring of side-band records."""

import errno
import mmap
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ebpfprof.capture.bpf.programs import BpfPrograms
from ebpfprof.capture.options import NANOSECONDS, CaptureOptions
from ebpfprof.capture.preflight import kernel_version
from ebpfprof.capture.rings.ring import order_reads, read_position, wrapped_slice
from ebpfprof.capture.rings.sideband import time_at
from ebpfprof.capture.watcher import WatcherThread
from ebpfprof.errors import ProfilerError
from ebpfprof.linux import perf

_DUMMY_EVENT = 9
_RING_BYTES = 512 << 10  # what perf_event_mlock_kb grants by default
_MIN_RING_BYTES = 64 << 10
_ALL_RINGS_BYTES = 32 << 20  # they count as our memory, so many CPUs get smaller ones
_MAX_RECORD_BYTES = 8 << 10
_MAX_BACKLOG_BYTES = 16 << 20  # beyond that, the kernel has to drop records, and counts them
_HEAD_WORD = 128  # of struct perf_event_mmap_page
_TAIL_WORD = 129

Gap = tuple[int, int]  # the times between which records may be missing


class CpuEvents:
    """The sentry empties the rings as they fill. If anything is shed, it should be samples."""

    def __init__(
        self, options: CaptureOptions, programs: BpfPrograms, watcher: WatcherThread
    ) -> None:
        self._options = options
        self._programs = programs
        self._watcher = watcher
        self._ring_bytes = _ring_bytes(len(perf.cpus("online")))
        self._hotplug_seen_at = time.monotonic_ns()
        self._hotplug_steps = programs.hotplug_steps()
        # Timers run from the first, so that their phases do not depend on the recording's start.
        self._is_enabled = options.has_sampler and options.perf_event.is_clock
        self._restarted_at = time.monotonic()
        self._lock = threading.Lock()  # for all that follows
        self._cpus: dict[int, _Cpu] = {}
        self._backlog = bytearray()
        self._gaps: list[Gap] = []
        self.lost_records = 0  # it stays 0 before Linux 6.0
        self.listener: Callable[[bytes, bool], None] | None = None  # gets what `take_records` will

    def open(self) -> None:
        for number in perf.cpus("online"):
            self._open(number)

    def set_sampling(self, is_on: bool) -> None:
        self._is_enabled = is_on
        self._set_weight()
        for cpu in self._cpus.values():
            for perf_event in cpu.triggers:
                perf.set_enabled(perf_event, is_on)

    def set_rate(self, options: CaptureOptions) -> None:
        self._options = options
        self._set_weight()
        self._restart_triggers(split_lasts_s(options))

    def vary_periods(self) -> None:
        """Call it after work and not before: a period without samples follows."""
        lasted_s = time.monotonic() - self._restarted_at
        is_due = lasted_s >= split_lasts_s(self._options)
        if is_due and self._is_enabled and self._options.perf_event.is_clock:
            self._restart_triggers(lasted_s)

    def follow_hotplug(self) -> None:
        counters = self._programs.counters
        since, self._hotplug_seen_at = self._hotplug_seen_at, time.monotonic_ns()
        before, self._hotplug_steps = self._hotplug_steps, self._programs.hotplug_steps()
        if before == self._hotplug_steps:
            return
        # A step can fall between reading its time and clearing it, and then has none.
        firsts = zip(before, self._hotplug_steps, counters.by_cpu("hotplug_since"), strict=True)
        since = min(first or since for old, new, first in firsts if old != new)
        counters.set_all("hotplug_since", 0)
        online = perf.cpus("online")
        with self._lock:
            self._drain()
            for number, steps in enumerate(self._hotplug_steps):
                if steps != before[number]:
                    if cpu := self._cpus.pop(number, None):
                        cpu.close()
                    if number in online:
                        with suppress(OSError, ProfilerError):  # half way; another step follows
                            self._open(number)
            self._gaps.append((since, time.monotonic_ns()))  # a CPU may have run unobserved

    def take_records(self) -> tuple[bytes, list[Gap]]:
        """All since the last call."""
        with self._lock:
            self._drain()
            taken = bytes(self._backlog), self._gaps
            self._backlog, self._gaps = bytearray(), []
        return taken

    def close(self) -> None:
        while self._cpus:
            self._cpus.popitem()[1].close()

    def _set_weight(self) -> None:
        self._programs.counters.set_all("tick_weight", self._options.interval_ns * self._is_enabled)

    def _restart_triggers(self, every_s: float) -> None:
        self._restarted_at = time.monotonic()
        for cpu in self._cpus.values():
            with suppress(OSError):  # it has gone off line, and will be opened anew
                restart(cpu.triggers, self._options, every_s)

    def _make_room(self) -> None:
        with self._lock:
            if len(self._backlog) < _MAX_BACKLOG_BYTES:
                self._drain()

    def _drain(self) -> None:
        start, has_gap = len(self._backlog), False
        for cpu in self._cpus.values():
            records = cpu.take_records()
            self._backlog += records
            # The ring tells of a loss only with the next record, which may never come.
            if cpu.was_full:
                lost = cpu.take_losses()
                self.lost_records += lost
                if lost or not _counts_losses():
                    has_gap = True
                    since = time_at(records, cpu.ring_bytes - _MAX_RECORD_BYTES)
                    self._gaps.append((since, time.monotonic_ns()))
        if self.listener and len(self._backlog) > start:
            self.listener(bytes(self._backlog[start:]), has_gap)

    def _open(self, number: int) -> None:
        cpu = self._cpus[number] = _Cpu(number, self._options, self._ring_bytes)
        self._watcher.on(cpu.side_band, self._make_room)
        for perf_event in cpu.triggers:
            perf.share_ring(perf_event, cpu.side_band)  # to hear of throttling
            perf.set_program(perf_event, self._programs.sampler)
            perf.set_enabled(perf_event, self._is_enabled)


class _Cpu:
    def __init__(self, number: int, options: CaptureOptions, size: int = _RING_BYTES) -> None:
        with ExitStack() as cleanup:
            self.side_band, self._memory = _open_side_band(number, size, options.has_probes)
            cleanup.callback(os.close, self.side_band)
            self.ring_bytes = len(cleanup.enter_context(self._memory)) - mmap.PAGESIZE
            self._words = cleanup.enter_context(memoryview(self._memory).cast("Q"))
            self.triggers = (
                open_triggers(number, options) if options.has_sampler else []
            )
            for perf_event in self.triggers:
                cleanup.callback(os.close, perf_event)
            self.close = cleanup.pop_all().close
        self._lost = 0
        self.was_full = False  # or nearly, before the latest records were taken

    def take_losses(self) -> int:
        before, self._lost = self._lost, max(self._lost, perf.lost_records(self.side_band))
        return self._lost - before

    def take_records(self) -> bytes:
        head, tail = read_position(self._words, _HEAD_WORD), self._words[_TAIL_WORD]
        self.was_full = False
        if head == tail:
            return b""
        order_reads()
        length = (head - tail) % self.ring_bytes  # on a 32-bit kernel the head wraps at 4 GiB
        records = wrapped_slice(self._memory, mmap.PAGESIZE, self.ring_bytes, tail, length)
        order_reads()  # before the kernel may write over them
        self._words[_TAIL_WORD] = head
        # We may have been kept from running since the head was read.
        order_reads()
        written = (read_position(self._words, _HEAD_WORD) - tail) % (1 << 32)
        self.was_full = written > self.ring_bytes - _MAX_RECORD_BYTES
        return records


def _counts_losses() -> bool:
    return kernel_version() >= (6, 0)


def _ring_bytes(cpus: int) -> int:
    share = _ALL_RINGS_BYTES >> (cpus - 1).bit_length()
    return min(max(share, 2 * _MIN_RING_BYTES), _RING_BYTES)


def _open_side_band(cpu: int, size: int, is_urgent: bool) -> tuple[int, mmap.mmap]:
    """New code has no probes until we hear of it, so then each record wakes us."""
    flag = perf.Flag
    wanted = flag.MMAP | flag.MMAP2 | flag.COMM | flag.COMM_EXEC | flag.TASK | flag.WATERMARK
    wanted |= flag.KSYMBOL
    fd = perf.open_event(
        perf.SOFTWARE,
        _DUMMY_EVENT,
        cpu,
        wanted,
        wakeup_bytes=1 if is_urgent else size // 4,
        read_format=perf.READ_LOST if _counts_losses() else 0,
    )
    try:
        return fd, mmap.mmap(fd, mmap.PAGESIZE + size)
    except OSError as error:
        os.close(fd)
        if error.errno != errno.EPERM or size <= _MIN_RING_BYTES:
            raise
    return _open_side_band(cpu, size // 2, is_urgent)  # there is only so much locked memory


# MERGED: The perf events that run the sampler on a CPU.
#
# A timer with a fixed period would always meet the same phase of a program that has that period. So
# the clock has two timers, whose rates add up to the asked one. The rate is split at random, and
# anew every few hundred samples. Every sample weighs the same, whichever timer has taken it.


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
