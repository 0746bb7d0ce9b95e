"""Reads the vDSO from processes of our own, since a target may have exited."""

import ctypes
import os
import signal
import time
from contextlib import suppress
from struct import pack

from ebpfprof.arch import host_arch
from ebpfprof.arch.descriptor import IdleProgram
from ebpfprof.events import Mapped
from ebpfprof.linux import procfs

_LOAD_ADDRESS = 0x100000
_HEADER_BYTES = 52
_SEGMENT_BYTES = 32
_TIMEOUT_S = 2


def own_vdso() -> bytes:
    mapped = _vdso_of(os.getpid())
    return ctypes.string_at(mapped.start, mapped.end - mapped.start) if mapped else b""


def vdso_of_32_bit_processes() -> bytes:
    """Starts a 32-bit process for a moment, and reads its vDSO. Empty if that fails."""
    program = host_arch().kernel.idle_32_bit_program
    if program is None:
        return b""
    with suppress(OSError), open(os.memfd_create("idle"), "wb") as file:
        file.write(_executable(program))
        file.flush()
        pid = os.posix_spawn(f"/proc/self/fd/{file.fileno()}", ["idle"], {})
        try:
            return _read_vdso(pid)
        finally:
            os.kill(pid, signal.SIGKILL)
            with suppress(ChildProcessError):  # our parent may have left SIGCHLD ignored
                os.waitpid(pid, 0)
    return b""


def _read_vdso(pid: int) -> bytes:
    deadline = time.monotonic() + _TIMEOUT_S
    while time.monotonic() < deadline:
        mapped = _vdso_of(pid)  # exec maps it a little after posix_spawn returns
        if mapped and mapped.end <= 1 << 32:
            with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                return os.pread(memory.fileno(), mapped.end - mapped.start, mapped.start)
        time.sleep(0.001)
    return b""


def _vdso_of(pid: int) -> Mapped | None:
    return next((mapped for mapped in procfs.mappings(pid) if mapped.path == "[vdso]"), None)


def _executable(program: IdleProgram) -> bytes:
    """An ELF header, one segment that loads the whole file, and the code."""
    code_at = _HEADER_BYTES + _SEGMENT_BYTES
    size, entry = code_at + len(program.code), _LOAD_ADDRESS + code_at
    header = pack(
        "<16sHHIIIIIHHH6x",
        *(b"\x7fELF\1\1\1", 2, program.elf_machine, 1, entry, _HEADER_BYTES, 0),
        *(program.elf_flags, _HEADER_BYTES, _SEGMENT_BYTES, 1),
    )
    segment = pack("<8I", 1, 0, _LOAD_ADDRESS, _LOAD_ADDRESS, size, size, 5, 0x1000)
    return header + segment + program.code
