"""The BPF programs and their maps, loaded and ready."""

import os
import resource
from contextlib import ExitStack, suppress
from struct import Struct

from ebpfprof.capture import bpf, loaders, marks, perf
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.ring import Ring
from ebpfprof.capture.settings import make_settings
from ebpfprof.errors import ProfilerError

SLOT_OVERHEAD = 4 * 4096
STATE = Struct("=QQ24x")  # samples taken, samples lost
STACK_PAGE = Struct("=QQ")

_STACK_TOPS = 8192
_USUAL_RECORD_BYTES = 4 << 10
_MIN_RING_BYTES = 8 << 20
_MAX_RING_BYTES = 256 << 20

_KERNEL_STACK_SIZES = (16 << 10, 8 << 10, 32 << 10, 64 << 10)
_MARKER = 0x5EB9F9F5


class Programs:
    """All of it hangs on descriptors in `cleanup`, so nothing outlives this process."""

    def __init__(self, options: CaptureOptions, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        _lift_limit(resource.RLIMIT_MEMLOCK)  # Linux 5.10 counts maps against it
        _lift_limit(resource.RLIMIT_NOFILE)
        ring_bytes = _ring_bytes(options)
        settings = make_settings(options, wakeup_bytes=ring_bytes // 4)
        maps = self._create_maps(options, ring_bytes)
        self.loader, programs = loaders.load(options.loader, maps, settings)
        for fd in programs.values():
            self._own(fd)

        self.sampler = programs["on_sample"]
        self.ring_fd = maps["samples"]
        self.stack_tops_fd = maps["stack_tops"]
        self.ring = Ring(self.ring_fd, ring_bytes)
        cleanup.callback(self.ring.close)
        self.marks = marks.Marks(
            cleanup.enter_context(bpf.map_memory(maps["targets"], marks.PID_LIMIT))
        )
        self._state = cleanup.enter_context(bpf.map_memory(maps["shared_state"], STATE.size))

        _calibrate(programs["calibrate"])
        self._own(bpf.attach_raw_tracepoint("sched_process_fork", programs["on_fork"]))
        self._own(bpf.attach_raw_tracepoint("sched_process_exec", programs["on_exec"]))

    def counts(self) -> tuple[int, int]:
        """How many samples were taken, and how many of those the ring had no room for."""
        taken, lost = STATE.unpack_from(self._state)
        return taken, lost

    def _create_maps(self, options: CaptureOptions, ring_bytes: int) -> dict[str, int]:
        blocks = marks.PID_LIMIT // marks.PIDS_PER_BLOCK
        slots = perf.cpus("possible")[-1] + 1
        shapes = {
            "samples": (bpf.RINGBUF, 0, 0, ring_bytes),
            "targets": (bpf.ARRAY, 4, marks.PIDS_PER_BLOCK, blocks, bpf.MMAPABLE),
            "shared_state": (bpf.ARRAY, 4, STATE.size, 1, bpf.MMAPABLE),
            "stack_tops": (bpf.LRU_HASH, STACK_PAGE.size, 8, _STACK_TOPS),
            # Indexed by CPU, since a per-CPU array refuses values this large.
            "sampler_slots": (bpf.ARRAY, 4, options.stack_limit + SLOT_OVERHEAD, slots),
        }
        return {name: self._own(bpf.create_map(name, *shape)) for name, shape in shapes.items()}

    def _own(self, fd: int) -> int:
        self._cleanup.callback(os.close, fd)
        return fd


def _ring_bytes(options: CaptureOptions) -> int:
    """Room for half a second of samples from every CPU, and for a run of the largest."""
    steady = len(perf.cpus("online")) * options.frequency * _USUAL_RECORD_BYTES // 2
    wanted = max(_MIN_RING_BYTES, steady, 16 * options.stack_limit)
    return min(1 << (wanted - 1).bit_length(), _MAX_RING_BYTES)


def _calibrate(program: int) -> None:
    """A task's user registers are saved near the top of its kernel stack. Finds where."""
    for stack_size in _KERNEL_STACK_SIZES:
        for distance in range(stack_size - 64, stack_size - 512, -4):
            if bpf.run_program(program, (distance, _MARKER), _MARKER):
                return
    raise ProfilerError("cannot find where this kernel saves registers: it needs a newer ebpfprof")


def _lift_limit(which: int) -> None:
    hard = resource.getrlimit(which)[1]
    for limit in (hard, resource.RLIM_INFINITY):
        with suppress(ValueError, OSError):
            resource.setrlimit(which, (limit, limit))
