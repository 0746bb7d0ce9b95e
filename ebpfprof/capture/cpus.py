"""The perf events of each CPU that is on line: a trigger, and a ring of side-band records."""

import errno
import mmap
import os
import select
from collections.abc import Iterator
from contextlib import ExitStack

from ebpfprof.capture import perf
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.programs import Programs
from ebpfprof.capture.ring import order_reads, wrapped_slice
from ebpfprof.errors import ProfilerError

_DUMMY_EVENT = 9
_ALL_RINGS_BYTES = 4 << 20
_MAX_RING_BYTES = 2 << 20
_USUAL_RING_BYTES = 512 << 10  # what perf_event_mlock_kb grants by default
_MIN_RING_BYTES = 64 << 10
_HEAD_WORD = 128  # of struct perf_event_mmap_page
_TAIL_WORD = 129


class Cpus:
    def __init__(self, options: CaptureOptions, programs: Programs, wakeups: select.epoll) -> None:
        self._options = options
        self._programs = programs
        self._wakeups = wakeups
        self._cpus: dict[int, _Cpu] = {}
        self._hotplug_steps = programs.hotplug_steps()
        self._last_words: list[bytes] = []  # of CPUs that have been closed
        self._is_sampling = False

    def open(self) -> None:
        online = perf.cpus("online")
        for number in online:
            self._open(number, len(online))

    def set_sampling(self, is_on: bool) -> None:
        self._is_sampling = is_on
        for cpu in self._cpus.values():
            perf.set_enabled(cpu.trigger, is_on)

    def follow_hotplug(self) -> bool:
        """Returns whether any CPU has come or gone, and so may have run unobserved."""
        before, self._hotplug_steps = self._hotplug_steps, self._programs.hotplug_steps()
        if before == self._hotplug_steps:
            return False
        online = perf.cpus("online")
        for number, steps in enumerate(self._hotplug_steps):
            if steps != before[number]:
                if cpu := self._cpus.pop(number, None):
                    self._last_words.append(cpu.take_records())
                    cpu.close()
                if number in online:
                    self._open(number, len(online))
        return True

    def take_records(self) -> Iterator[bytes]:
        while self._last_words:
            yield self._last_words.pop()
        yield from filter(None, [cpu.take_records() for cpu in self._cpus.values()])

    def close(self) -> None:
        while self._cpus:
            self._cpus.popitem()[1].close()

    def _open(self, number: int, count: int) -> None:
        share = 1 << (_ALL_RINGS_BYTES // count).bit_length() - 1
        try:
            cpu = _Cpu(number, min(max(share, _USUAL_RING_BYTES), _MAX_RING_BYTES), self._options)
        except OSError as error:
            if error.errno == errno.ENODEV:  # half way on or off line; its next step will show
                return
            raise
        self._cpus[number] = cpu
        self._wakeups.register(cpu.side_band, select.EPOLLIN | select.EPOLLET)
        perf.set_program(cpu.trigger, self._programs.sampler)
        perf.set_enabled(cpu.trigger, self._is_sampling)


class _Cpu:
    def __init__(self, number: int, ring_bytes: int, options: CaptureOptions) -> None:
        with ExitStack() as cleanup:
            self.side_band, self._memory = _open_side_band(number, ring_bytes)
            cleanup.callback(os.close, self.side_band)
            cleanup.enter_context(self._memory)
            self._words = cleanup.enter_context(memoryview(self._memory).cast("Q"))
            self.trigger = _open_trigger(number, options)
            cleanup.callback(os.close, self.trigger)
            perf.share_ring(self.trigger, self.side_band)  # to hear of throttling
            self.close = cleanup.pop_all().close

    def take_records(self) -> bytes:
        head, tail = self._words[_HEAD_WORD], self._words[_TAIL_WORD]
        if head == tail:
            return b""
        order_reads()
        size = len(self._memory) - mmap.PAGESIZE
        records = wrapped_slice(self._memory, mmap.PAGESIZE, size, tail, head - tail)
        self._words[_TAIL_WORD] = head
        return records


def _open_side_band(cpu: int, size: int) -> tuple[int, mmap.mmap]:
    flag = perf.Flag
    wanted = flag.MMAP | flag.MMAP2 | flag.COMM | flag.COMM_EXEC | flag.TASK | flag.WATERMARK
    wanted |= flag.KSYMBOL | flag.CGROUP
    fd = perf.open_event(perf.SOFTWARE, _DUMMY_EVENT, cpu, wanted, wakeup_bytes=size // 4)
    try:
        return fd, mmap.mmap(fd, mmap.PAGESIZE + size)
    except OSError as error:
        os.close(fd)
        if error.errno != errno.EPERM or size <= _MIN_RING_BYTES:
            raise
    return _open_side_band(cpu, size // 2)  # there is only so much locked memory


def _open_trigger(cpu: int, options: CaptureOptions) -> int:
    trigger, flags = options.trigger, perf.Flag.DISABLED
    if not trigger.is_hardware:
        period = options.interval_ns if trigger.is_clock else 1
        flags |= perf.Flag.EXCLUDE_IDLE
        return perf.open_event(perf.SOFTWARE, trigger.config, cpu, flags, rate=period)
    try:
        flags |= perf.Flag.FREQUENCY
        return perf.open_event(perf.HARDWARE, trigger.config, cpu, flags, rate=options.frequency)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EOPNOTSUPP, errno.ENODEV, errno.EINVAL):
            raise
        raise ProfilerError(
            f"this machine has no counter for {trigger.name} (most virtual machines have none): "
            "use --event cpu-clock"
        ) from None
