"""The probes of each file. They are planned once, however many processes map the file."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from mmap import mmap
from typing import Protocol

from ebpfprof import fs
from ebpfprof.arch import BY_ELF_MACHINE, host_arch
from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.binary.elf import BadFileError, Elf, NotElfError
from ebpfprof.binary.tables import ElfTables
from ebpfprof.capture.preflight import has_room_for_probes
from ebpfprof.events import Mapped, OpenFile
from ebpfprof.fs.stalls import StalledError
from ebpfprof.linux import procfs
from ebpfprof.linux.host import kernel_version
from ebpfprof.uprobes.planning.copied_code import moving_refusal
from ebpfprof.uprobes.planning.functions import FileFunctions
from ebpfprof.uprobes.specs import SPEC_BYTES, SPEC_STRIDE, Probe, ProbePlan, ProbeSpec

MAX_SPECS = 4096

_MAX_FILES_WITHOUT_PROBES = 4096

Cookies = dict[int, int]  # by file offset
_Version = tuple[int, ...]
PlanReturn = Callable[[FileFunctions, int], Probe | None]


class ProbePlanner(Protocol):
    def plan(self, functions: FileFunctions, refusal: str) -> ProbePlan:
        """`refusal` is why nothing in this file can be probed, or empty."""


class ProbedFile:
    """A file that has probes. It keeps the descriptor through which they are attached."""

    def __init__(self, elf: Elf, path: str, cookies: Cookies, is_auxiliary: bool) -> None:
        self.elf = elf
        self.keeps_a_mount_busy = fs.keeps_a_mount_busy(elf.fd)
        self.path = path
        self.cookies = cookies
        self.planned = len(cookies)  # the kernel may refuse some
        self.is_auxiliary = is_auxiliary
        self.returns: Cookies = {}  # on the return sites that were found in its code

    @property
    def fd(self) -> int:
        """-1 while no process needs it."""
        return self.elf.fd

    def close(self) -> None:
        fs.close(self.fd)
        self.elf.fd = -1


class SpecTable:
    """The BPF map of probe specs. Probes with equal specs share an entry."""

    def __init__(self, memory: mmap) -> None:
        self._memory = memory
        self._indexes: dict[tuple[ProbeSpec, int], int] = {}
        self._specs: list[ProbeSpec] = []

    def spec_of(self, cookie: int) -> ProbeSpec:
        return self._specs[cookie & 0xFFFFFFFF]

    def cookies(self, probes: Mapping[int, Probe], elf: Elf) -> Cookies:
        cookies = {}
        for address, (number, spec) in probes.items():
            if segment := elf.segment_at(address):
                offset = segment.offset + address - segment.address
                cookies[offset] = number << 32 | self._index(spec, elf.machine)
        return cookies

    def _index(self, spec: ProbeSpec, machine: int) -> int:
        if (index := self._indexes.get((spec, machine))) is None:
            if len(self._indexes) == MAX_SPECS:
                raise BadFileError(f"it needs more than {MAX_SPECS:,} kinds of probe")
            index = self._indexes[spec, machine] = len(self._indexes)
            self._specs.append(spec)
            start = index * SPEC_STRIDE
            encoded = spec.encode(BY_ELF_MACHINE[machine], host_arch())
            self._memory[start : start + SPEC_BYTES] = encoded
        return index


class ProbedFiles:
    def __init__(self, planner: ProbePlanner, specs: SpecTable, search: DebugSearch) -> None:
        self.known: dict[_Version, ProbedFile] = {}
        self.may_download = True  # debug files; off after the start, when waiting would miss events
        self._planner = planner
        self._specs = specs
        self._search = search
        self._without_probes: set[_Version] = set()

    def get(self, file: OpenFile, path: str, settings: Callable[[], str]) -> ProbedFile | None:
        """Closes the file. None if it is to get no probes. Raises StalledError."""
        try:
            version = _version_of(file.fd)
            if version not in self.known and version not in self._without_probes:
                self._plan(file, path, version, settings())
            return self._reopened(version, file)
        finally:
            fs.close(file.fd)

    def get_return_site(
        self, file: OpenFile, path: str, offset: int, plan: PlanReturn, settings: str
    ) -> tuple[ProbedFile, Cookies] | None:
        """Closes the file. None if no probe can go there. Raises StalledError."""
        try:
            functions = functions_in(file, path, self._search, may_download=False)
            elf, version = functions.tables.elf, _version_of(file.fd)
            address = None if refusal_in(functions, settings) else elf.link_address(offset)
            if address is None or (probe := plan(functions, address)) is None:
                return None
            known = self._reopened(version, file) or self._keep(file, path, version, {}, True)
            return known, self._specs.cookies({address: probe}, elf)
        except BadFileError:
            return None
        finally:
            fs.close(file.fd)

    def pop_rewritten(self) -> list[ProbedFile]:
        """Removes files that were overwritten. Their old probes would corrupt the new code."""
        rewritten = []
        for version, file in list(self.known.items()):
            with suppress(StalledError):
                if file.fd >= 0 and (now := _version_of(file.fd)) != version:
                    if file.elf.is_rewritten():
                        file.close()
                        rewritten.append(file)
                    else:  # only touched
                        self.known[now] = file
                    del self.known[version]
        return rewritten

    def close(self) -> None:
        while self.known:
            self.known.popitem()[1].close()

    def _reopened(self, version: _Version, file: OpenFile) -> ProbedFile | None:
        known = self.known.get(version)
        if known and known.fd < 0:
            known.elf.fd = os.dup(file.fd)
        return known

    def _plan(self, file: OpenFile, path: str, version: _Version, settings: str) -> None:
        if len(self._without_probes) == _MAX_FILES_WITHOUT_PROBES:
            self._without_probes.clear()
        try:
            functions = functions_in(file, path, self._search, self.may_download)
            plan = self._planner.plan(functions, refusal_in(functions, settings))
            cookies = self._specs.cookies(plan.probes, functions.tables.elf)
            returns = self._specs.cookies(plan.returns, functions.tables.elf)
        except BadFileError as error:
            if not isinstance(error, NotElfError):  # JIT code and .NET assemblies are expected
                self._search.warn(f"{path} gets no probes: {error}.")
            cookies = returns = {}
        if (cookies or returns) and not has_room_for_probes(file.fd):
            self._search.warn(f"{path} gets no probes: ulimit -n allows no more.")
            cookies = returns = {}
        if cookies or returns:
            self._keep(file, path, version, cookies, plan.is_auxiliary).returns = returns
        else:
            self._without_probes.add(version)

    def _keep(
        self, file: OpenFile, path: str, version: _Version, cookies: Cookies, is_auxiliary: bool
    ) -> ProbedFile:
        kept = Elf(file.fd).remember_content()
        kept.fd = os.dup(file.fd)
        self.known[version] = ProbedFile(kept, path, cookies, is_auxiliary)
        return self.known[version]


def functions_in(
    file: OpenFile, path: str, search: DebugSearch, may_download: bool
) -> FileFunctions:
    return FileFunctions(ElfTables(Elf(file.fd), search, file.origin), path, may_download)


def refusal_in(functions: FileFunctions, settings: str) -> str:
    """Why the file cannot be probed at all; empty if it can."""
    elf, host, arch = functions.tables.elf, host_arch(), functions.code.arch
    if elf.machine not in dict(host.kernel.saved_registers):
        return f"Linux on {host.name} cannot probe {8 * arch.word_size}-bit {arch.name} code"
    if kernel_version() < (oldest := functions.code.scanner.oldest_kernel):
        return f"probes in {arch.name} code need Linux {oldest[0]}.{oldest[1]} or later"
    return moving_refusal(functions.path, settings)


def mapping_at(pid: int, address: int) -> Mapped | None:
    """The file mapping that contains the address now."""
    for event in procfs.snapshot(pid, 0):
        if isinstance(event, Mapped) and event.inode and event.start <= address < event.end:
            return event
    return None


def settings_of(pid: int) -> str:
    """A process's arguments and environment, as one string."""
    text = b""
    for name in ("cmdline", "environ"):
        with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
            text += file.read()
    return os.fsdecode(text.replace(b"\0", b" "))


def settings_for(arguments: Sequence[str], environment: Mapping[bytes, bytes]) -> str:
    """Like `settings_of`, for a command that has not started."""
    return " ".join([*arguments, *(os.fsdecode(b"=".join(each)) for each in environment.items())])


def _version_of(fd: int) -> _Version:
    status = fs.status_of(fd)
    return (status.st_dev, status.st_ino, *fs.version_of(status)) if status else ()
