"""Attaches a BPF program to offsets in a file, for one process.

It uses a multi-uprobe link where the kernel has them, and otherwise a perf event per probe.
"""

import errno
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from struct import Struct, pack
from typing import NamedTuple

from ebpfprof.capture.bpf.loaders import BpfSource
from ebpfprof.capture.bpf.programs import BpfPrograms
from ebpfprof.capture.preflight import has_room_for_probes
from ebpfprof.errors import ProfilerError
from ebpfprof.linux import bpf, perf, procfs
from ebpfprof.uprobes.attaching.files import Cookies, ProbedFile

MAX_LINKED_PROBES = 200_000  # in one file
MAX_SINGLE_PROBES = 4_000  # in all; removing each takes the kernel a tenth of a second

_UPROBE_PMU = "/sys/bus/event_source/devices/uprobe/type"
_MAX_REFUSALS = 32  # after so many, the kernel is refusing the whole file
_CLOSERS = 16
_THREADS = 1 << 12
_REFUSED_INSTRUCTION = (errno.EINVAL, errno.ENOEXEC, errno.EOPNOTSUPP, 524)  # the last is ENOTSUPP

_INSTRUCTION = Struct("<BBhi")  # opcode, source and destination registers, offset, constant
_RETURN_0 = _INSTRUCTION.pack(0xB7, 0, 0, 0) + _INSTRUCTION.pack(0x95, 0, 0, 0)

GONE = "the process ended first"
TOO_MANY_REMEDY = "choose fewer functions or processes"


class TooManyProbesError(Exception):
    pass


class UprobeLinks:
    """Every probe is bound to a pid, so that other processes with the same file are not slowed."""

    def __init__(self, programs: BpfPrograms, source: str, *own_settings: int) -> None:
        try:
            with open(_UPROBE_PMU) as file:
                self._pmu = int(file.read())
        except FileNotFoundError:
            raise ProfilerError(
                "this kernel has no uprobes: it needs CONFIG_UPROBE_EVENTS, and /sys mounted"
            ) from None
        self.is_multi = _has_multi_uprobes()
        self.single_probes = 0
        self._programs = programs
        self._stubs: dict[int, int] = {}
        threads = 1 if self.is_multi else _THREADS
        programs.add_maps(
            {"cookies": (bpf.LRU_HASH, 8, 8, threads), "stub_target": (bpf.PROGRAM_ARRAY, 4, 4, 1)}
        )
        attach_type = bpf.MULTI_UPROBE if self.is_multi else 0
        wanted = BpfSource(source, {"on_probe": bpf.PROBE_PROGRAM}, attach_type)
        self._program = programs.load(wanted, self.is_multi, *own_settings)["on_probe"]
        if not self.is_multi:
            bpf.update_element(programs.maps["stub_target"], bytes(4), pack("=I", self._program))
        self._closers = ThreadPoolExecutor(_CLOSERS, "detach")
        self._closing: set[Future[None]] = set()

    def attach(self, fd: int, pid: int, cookies: Cookies) -> list[int]:
        """Returns descriptors for `detach`. Offsets that the kernel refuses leave `cookies`."""
        room = MAX_LINKED_PROBES if self.is_multi else MAX_SINGLE_PROBES - self.single_probes
        if len(cookies) > room:
            raise TooManyProbesError(f"{len(cookies):,} probes are needed, and {room:,} possible")
        attached: list[int] = []
        offsets, refusals = list(cookies), 0
        groups = [offsets] if self.is_multi else [[offset] for offset in reversed(offsets)]
        try:
            while groups:
                group = groups.pop()
                if not has_room_for_probes(fd):
                    raise TooManyProbesError("ulimit -n allows no more probes")
                try:
                    attached.append(self._link(fd, pid, {each: cookies[each] for each in group}))
                except OSError as error:
                    if error.errno not in _REFUSED_INSTRUCTION or refusals == _MAX_REFUSALS:
                        raise
                    if len(group) > 1:
                        groups += [group[len(group) // 2 :], group[: len(group) // 2]]
                    else:
                        refusals += 1
                        del cookies[group[0]]
        except (OSError, TooManyProbesError):
            self.detach(attached)
            raise
        return attached

    def detach(self, descriptors: list[int]) -> None:
        """Closes in the background, since each close waits for all CPUs to leave the program."""
        if not self.is_multi:
            self.single_probes -= len(descriptors)
        for fd in descriptors:
            future = self._closers.submit(os.close, fd)
            self._closing.add(future)
            future.add_done_callback(self._closing.discard)

    def finish_detaching(self) -> None:
        wait(self._closing.copy())

    def close(self) -> None:
        self._closers.shutdown()
        while self._stubs:
            os.close(self._stubs.popitem()[1])

    def _link(self, fd: int, pid: int, cookies: Cookies) -> int:
        path = f"/proc/self/fd/{fd}"
        if self.is_multi:
            return bpf.attach_uprobes(self._program, path, pid, cookies)
        [(offset, cookie)] = cookies.items()
        stub = self._stub(cookie)
        event = perf.open_uprobe(self._pmu, path, offset, pid)
        try:
            perf.set_program(event, stub)
        except OSError:
            os.close(event)
            raise
        self.single_probes += 1
        return event

    def _stub(self, cookie: int) -> int:
        if cookie not in self._stubs:
            maps = self._programs.maps
            code = _stub_code(cookie, maps["cookies"], maps["stub_target"])
            self._stubs[cookie] = bpf.load_program("probe_stub", bpf.PROBE_PROGRAM, code)
        return self._stubs[cookie]


def _has_multi_uprobes() -> bool:
    """Whether the kernel has working multi-uprobe links.

    Early versions fired in only one thread. The fixed ones also refuse a negative pid.
    """
    try:
        program = bpf.load_program("nothing", bpf.PROBE_PROGRAM, _RETURN_0, bpf.MULTI_UPROBE)
    except OSError:
        return False
    errors = []
    for pid in (0, -1):
        try:
            os.close(bpf.attach_uprobes(program, "/", pid, {0: 0}))  # a folder cannot be probed
        except OSError as error:
            errors.append(error.errno)
    os.close(program)
    return errors == [errno.EBADF, errno.EINVAL]


def _stub_code(cookie: int, cookies_map: int, program_array: int) -> bytes:
    """Linux 5.10 has no BPF cookies, so a stub per probe stores one and calls the real program."""
    instructions = [
        (0xBF, 0x16, 0, 0),  # r6 = the context
        (0x85, 0x00, 0, 14),  # r0 = current_pid_and_tgid()
        (0x7B, 0x0A, -8, 0),  # the key
        (0x62, 0x0A, -16, cookie & 0xFFFFFFFF),  # the value
        (0x62, 0x0A, -12, cookie >> 32),
        (0x18, 0x11, 0, cookies_map),  # map_update(cookies, &key, &value, 0)
        (0x00, 0x00, 0, 0),
        (0xBF, 0xA2, 0, 0),
        (0x07, 0x02, 0, -8),
        (0xBF, 0xA3, 0, 0),
        (0x07, 0x03, 0, -16),
        (0xB7, 0x04, 0, 0),
        (0x85, 0x00, 0, 2),
        (0xBF, 0x61, 0, 0),  # tail_call(the context, stub_target, 0)
        (0x18, 0x12, 0, program_array),
        (0x00, 0x00, 0, 0),
        (0xB7, 0x03, 0, 0),
        (0x85, 0x00, 0, 12),
    ]
    return b"".join(_INSTRUCTION.pack(*each) for each in instructions) + _RETURN_0


class Attachment(NamedTuple):
    """One file's probes in one process, or why they are not attached."""

    descriptors: list[int]
    since: int
    failure: str = ""
    remedy: str = ""
    is_partial: bool = False  # only some probes are attached, as during a pause


_LEADERLESS = Attachment(
    [],
    0,
    "the kernel ties probes to a main thread, and that has exited",
    "start the program under ebpfprof",
)


def attach(links: UprobeLinks, pid: int, file: ProbedFile, cookies: Cookies) -> Attachment:
    try:
        descriptors = links.attach(file.fd, pid, cookies) if cookies else []
        now = time.monotonic_ns()
        if not procfs.is_leaderless(pid):
            return Attachment(descriptors, now, is_partial=len(cookies) < len(file.cookies))
        links.detach(descriptors)
        return _LEADERLESS
    except ProcessLookupError:
        return _LEADERLESS if procfs.is_leaderless(pid) else Attachment([], 0, GONE)
    except TooManyProbesError as error:
        return Attachment([], 0, str(error), TOO_MANY_REMEDY)
    except OSError as error:
        is_denied = isinstance(error, PermissionError)
        remedy = "run with sudo" if is_denied else "try a copy on a local file system"
        failure = f"the kernel refused to probe {file.path} ({error.strerror})"
        return Attachment([], 0, failure, remedy)
