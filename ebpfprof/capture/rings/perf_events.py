"""The perf events of each online CPU: those that run the sampler, and one for the sideband.

A timer with a fixed period would always hit the same phase of a program that has that period. So
cpu-clock uses two timers whose rates add up to the requested one. The rate is split at random, and
again every few hundred samples. Every sample has the same weight, whichever timer took it.
"""

import errno
import mmap
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ebpfprof.capture.bpf.programs import BpfPrograms
from ebpfprof.capture.options import NANOSECONDS, CaptureOptions
from ebpfprof.capture.rings.ring import PerfRing
from ebpfprof.capture.rings.sideband import Gap
from ebpfprof.capture.watcher import WatcherThread
from ebpfprof.errors import ProfilerError
from ebpfprof.linux import perf
from ebpfprof.linux.host import kernel_version

_DUMMY_EVENT = 9  # PERF_COUNT_SW_DUMMY
_MAX_RING_BYTES = 512 << 10  # what perf_event_mlock_kb grants by default
_MIN_RING_BYTES = 64 << 10
_ALL_RINGS_BYTES = 32 << 20  # they count as our memory, so many CPUs get smaller rings
_MAX_BACKLOG_BYTES = 16 << 20  # beyond this, the kernel drops records and counts them

# The slower timer's share. Within these bounds, neither period is a multiple of the requested one.
_MIN_SHARE, _MAX_SHARE = 0.34, 0.49
_SAMPLES_PER_SPLIT = 200
_MIN_SPLIT_S = 1.0


class CpuEvents:
    """Opens the events, follows CPU hotplug, and collects the sideband records.

    The watcher thread empties the rings as they fill: a lost sideband record harms many samples.
    """

    def __init__(
        self, options: CaptureOptions, programs: BpfPrograms, watcher: WatcherThread
    ) -> None:
        self.lost_records = 0  # stays 0 before Linux 6.0
        self._options = options
        self._programs = programs
        self._watcher = watcher
        self._ring_bytes = sideband_ring_bytes(len(perf.cpus("online")))
        self._hotplug_checked_at = time.monotonic_ns()
        self._hotplug_steps = programs.hotplug_steps()
        # Timers run from now on, so that their phases do not depend on the recording's start.
        self._is_enabled = options.has_sampler and options.perf_event.is_clock
        self._restarted_at = time.monotonic()
        self._subscribers: list[Callable[[bytes, bool], None]] = []
        self._lock = threading.Lock()  # guards the fields below
        self._cpus: dict[int, _Cpu] = {}
        self._backlog = bytearray()
        self._gaps: list[Gap] = []
        with ExitStack() as on_error:
            on_error.callback(self.close)
            for number in perf.cpus("online"):
                self._open(number)
            on_error.pop_all()

    def subscribe(self, callback: Callable[[bytes, bool], None]) -> None:
        """The callback gets records as soon as they are read, and whether any were lost."""
        self._subscribers.append(callback)

    def has_records(self) -> bool:
        """Whether `take_records` would return anything."""
        with self._lock:
            self._drain()
            return bool(self._backlog or self._gaps)

    def take_records(self) -> tuple[bytes, list[Gap]]:
        """Returns the sideband records and the gaps since the last call."""
        with self._lock:
            self._drain()
            taken = bytes(self._backlog), self._gaps
            self._backlog, self._gaps = bytearray(), []
        return taken

    def set_sampling(self, is_on: bool) -> None:
        self._is_enabled = is_on and self._options.has_sampler
        self._set_weight()
        for cpu in self._cpus.values():
            for event in cpu.sampling_events:
                perf.set_enabled(event, is_on)

    def set_rate(self, options: CaptureOptions) -> None:
        self._options = options
        self._set_weight()
        self._restart_timers(_split_duration_s(options))

    def vary_periods(self) -> None:
        """Splits the rate again when that is due. Call it after work: no samples follow a while."""
        elapsed_s = time.monotonic() - self._restarted_at
        is_due = elapsed_s >= _split_duration_s(self._options)
        if is_due and self._is_enabled and self._options.perf_event.is_clock:
            self._restart_timers(elapsed_s)

    def follow_hotplug(self) -> None:
        """Reopens the events of the CPUs that have gone offline or come online."""
        counters = self._programs.counters
        checked_at, self._hotplug_checked_at = self._hotplug_checked_at, time.monotonic_ns()
        before, self._hotplug_steps = self._hotplug_steps, self._programs.hotplug_steps()
        if before == self._hotplug_steps:
            return
        changed = [cpu for cpu, steps in enumerate(self._hotplug_steps) if steps != before[cpu]]
        # A step has no time if it fell between the last reading and clearing of that field.
        first_step_at = counters.by_cpu("hotplug_since")
        since = min(first_step_at[cpu] or checked_at for cpu in changed)
        counters.set_all("hotplug_since", 0)
        online = perf.cpus("online")
        with self._lock:
            self._drain()
            for number in changed:
                if cpu := self._cpus.pop(number, None):
                    cpu.close()
                if number in online:
                    with suppress(OSError, ProfilerError):  # not up yet; another step will follow
                        self._open(number)
            self._gaps.append((since, time.monotonic_ns()))  # a CPU may have run without events

    def close(self) -> None:
        while self._cpus:
            self._cpus.popitem()[1].close()

    def _open(self, number: int) -> None:
        cpu = self._cpus[number] = _Cpu(number, self._options, self._ring_bytes)
        self._watcher.watch(cpu.sideband_event, self._make_room)
        for event in cpu.sampling_events:
            perf.share_ring(event, cpu.sideband_event)  # for the records of throttling
            perf.set_program(event, self._programs.sampler)
            perf.set_enabled(event, self._is_enabled)

    def _set_weight(self) -> None:
        self._programs.counters.set_all("tick_weight", self._options.interval_ns * self._is_enabled)

    def _restart_timers(self, every_s: float) -> None:
        self._restarted_at = time.monotonic()
        hertz = self._options.frequency + 1 / every_s  # each of two timers loses half a period
        for cpu in self._cpus.values():
            with suppress(OSError):  # the CPU is offline, and `follow_hotplug` will reopen it
                rates = _rates(self._options, hertz)
                for event, rate in zip(cpu.sampling_events, rates, strict=False):
                    perf.set_rate(event, rate)

    def _make_room(self) -> None:
        with self._lock:
            if len(self._backlog) < _MAX_BACKLOG_BYTES:
                self._drain()

    def _drain(self) -> None:
        start, has_gap = len(self._backlog), False
        for cpu in self._cpus.values():
            self._backlog += cpu.ring.take_records()
            # The ring reports a loss only along with the next record, which may never come.
            if cpu.ring.full_since is not None:
                lost = max(perf.lost_records(cpu.sideband_event) - cpu.lost_records, 0)
                cpu.lost_records += lost
                self.lost_records += lost
                if lost or not _can_read_lost_count():
                    has_gap = True
                    self._gaps.append((cpu.ring.full_since, time.monotonic_ns()))
        if len(self._backlog) > start:
            for callback in self._subscribers:
                callback(bytes(self._backlog[start:]), has_gap)


class _Cpu:
    """The open events of one CPU."""

    def __init__(self, number: int, options: CaptureOptions, ring_bytes: int) -> None:
        self.sampling_events: list[int] = []
        self.lost_records = 0
        with ExitStack() as cleanup:
            # New code gets its probes only once its record is read, so then each record wakes us.
            self.sideband_event, self.ring = _open_sideband(number, ring_bytes, options.has_probes)
            cleanup.callback(os.close, self.sideband_event)
            cleanup.callback(self.ring.close)
            for rate in _rates(options, options.frequency) if options.has_sampler else ():
                self.sampling_events.append(_open_sampling_event(number, options, rate))
                cleanup.callback(os.close, self.sampling_events[-1])
            self.close = cleanup.pop_all().close


def sideband_ring_bytes(cpu_count: int) -> int:
    """The size of each CPU's ring."""
    share = _ALL_RINGS_BYTES >> (cpu_count - 1).bit_length()
    return min(max(share, 2 * _MIN_RING_BYTES), _MAX_RING_BYTES)


def _can_read_lost_count() -> bool:
    return kernel_version() >= (6, 0)


def _open_sideband(cpu: int, size: int, wakes_at_once: bool) -> tuple[int, PerfRing]:
    flag = perf.Flag
    records = flag.MMAP | flag.MMAP2 | flag.COMM | flag.COMM_EXEC | flag.TASK | flag.KSYMBOL
    fd = perf.open_event(
        perf.SOFTWARE,
        _DUMMY_EVENT,
        cpu,
        records | flag.WATERMARK,
        wakeup_bytes=1 if wakes_at_once else size // 4,
        read_format=perf.READ_LOST if _can_read_lost_count() else 0,
    )
    try:
        return fd, PerfRing(mmap.mmap(fd, mmap.PAGESIZE + size))
    except OSError as error:
        os.close(fd)
        if error.errno != errno.EPERM or size <= _MIN_RING_BYTES:
            raise
    return _open_sideband(cpu, size // 2, wakes_at_once)  # the limit on locked memory is low


def _open_sampling_event(cpu: int, options: CaptureOptions, rate: int) -> int:
    event, flags = options.perf_event, perf.Flag.DISABLED
    if not event.is_hardware:
        flags |= perf.Flag.EXCLUDE_IDLE
        return perf.open_event(perf.SOFTWARE, event.config, cpu, flags, rate=rate)
    try:
        flags |= perf.Flag.FREQUENCY
        return perf.open_event(perf.HARDWARE, event.config, cpu, flags, rate=rate)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EOPNOTSUPP, errno.ENODEV, errno.EINVAL):
            raise
        raise ProfilerError(
            f"this machine has no counter for {event.name} (most virtual machines have none): "
            "use --event cpu-clock"
        ) from None


def _rates(options: CaptureOptions, hertz: float) -> list[int]:
    """One for each event of a CPU: a frequency for a hardware counter, and otherwise a period."""
    if not options.perf_event.is_clock:
        return [options.frequency if options.perf_event.is_hardware else 1]
    chance = int.from_bytes(os.urandom(4)) / (1 << 32)  # `random` is slow to import
    share = _MIN_SHARE + chance * (_MAX_SHARE - _MIN_SHARE)
    return [round(NANOSECONDS / (hertz * part)) for part in (share, 1 - share)]


def _split_duration_s(options: CaptureOptions) -> float:
    return max(_SAMPLES_PER_SPLIT / options.frequency, _MIN_SPLIT_S)
