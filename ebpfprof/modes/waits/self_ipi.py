"""A perf event for each CPU, by which BPF makes that CPU interrupt itself (bpf/wait_stacks.h)."""

import mmap
import os
from contextlib import ExitStack, suppress
from struct import pack

from ebpfprof.capture.programs import Programs
from ebpfprof.linux import bpf, perf

_BPF_OUTPUT = 10


class SelfIpi:
    """Nobody listens. A ring that is mapped read-only overwrites itself, and so never fills."""

    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._hotplug_steps = programs.hotplug_steps()
        self._events = ExitStack()
        for cpu in perf.cpus("online"):
            self._open(cpu)

    def follow_hotplug(self) -> None:
        before, self._hotplug_steps = self._hotplug_steps, self._programs.hotplug_steps()
        if before != self._hotplug_steps:
            self._events.close()
            for cpu in perf.cpus("online"):
                with suppress(OSError):  # half way; another step follows
                    self._open(cpu)

    def close(self) -> None:
        self._events.close()

    def _open(self, cpu: int) -> None:
        # Without Flag.WATERMARK, the kernel counts records and not bytes.
        event = perf.open_event(perf.SOFTWARE, _BPF_OUTPUT, cpu, perf.Flag(0), wakeup_bytes=1)
        self._events.callback(os.close, event)
        self._events.enter_context(mmap.mmap(event, 2 * mmap.PAGESIZE, prot=mmap.PROT_READ))
        bpf.update_element(self._programs.maps["doorbells"], pack("=I", cpu), pack("=I", event))
