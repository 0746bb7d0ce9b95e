"""The events that a capture yields, and the protocols through which the pipeline reads more."""

# Compiled with mypyc.

from collections.abc import Iterable, Mapping, Sequence
from struct import Struct
from types import MappingProxyType
from typing import Final, NamedTuple, Protocol

from mypy_extensions import mypyc_attr

from ebpfprof.fs import Origin
from ebpfprof.native import i64

NO_USER_STACK: Final = 0
NO_FILE: Final = -1
MAX_TIME_NS: Final = 1 << 61  # a damaged capture may hold any time, and sums must fit a word
UPROBES_PAGE: Final = "[uprobes]"  # where the kernel runs probed instructions and traps returns

# The tags of a sample's sections, as in bpf/records.h.
SECTION_HIDDEN_RETURNS: Final = 0  # pairs of SP at a function's entry and its true return address
SECTION_PYTHON_FRAMES: Final = 1  # only in raw captures; it has no salt
SECTION_THREAD_POINTER: Final = 2  # of a blocked thread, which was sampled from outside
SECTION_GOROUTINE: Final = 3
SECTION_CPYTHON_FRAMES: Final = 4
SECTION_V8_FRAMES: Final = 5
SECTION_RUBY_FRAMES: Final = 6
SECTION_PHP_FRAMES: Final = 7
SECTION_PERL_FRAMES: Final = 8
SECTION_LUAJIT_FRAMES: Final = 9
SECTION_BEAM_FRAMES: Final = 10
SECTION_STACK: Final = 256
SECTION_MEMORY: Final = 257  # an object that the runtime's section before it refers to


class Thread(NamedTuple):
    pid: int
    tid: int
    process_name: str
    name: str


@mypyc_attr(acyclic=True)
class MemoryChunk:
    """A run of a thread's memory: `size` bytes of `data` from `start`, or all of it."""

    def __init__(self, address: i64, data: bytes, start: i64 = 0, size: i64 = -1) -> None:
        self.address = address
        self.data = data
        self.start = start
        self.size = i64(len(data)) if size < 0 else size

    def content(self) -> bytes:
        return self.data[self.start : self.start + self.size]


@mypyc_attr(acyclic=True)
class Section:
    """Data that a sample carries besides its stack."""

    def __init__(self, tag: i64, data: bytes, address: i64 = 0) -> None:
        self.tag = tag
        self.data = data
        self.address = address  # for SECTION_MEMORY


NO_SECTIONS: Final[list[Section]] = []  # shared, so never changed


@mypyc_attr(acyclic=True)
class Sample:
    """One thread at one moment. Its stack may lie in the ring, until the next event is read."""

    def __init__(
        self,
        *,
        time: i64,
        weight: i64,
        thread: Thread,
        kernel_stack: bytes,
        machine: i64,
        registers: bytes,
        stack: list[MemoryChunk],
        sections: list[Section] = NO_SECTIONS,
        initial_sp: i64 = 0,
        cut_at: i64 = 0,
        top_was_learned: bool = False,
        cgroup_id: i64 = 0,
        lost: i64 = 0,
    ) -> None:
        self.time = time
        self.weight = weight  # 0 if probe events give it one later
        self.thread = thread
        self.kernel_stack = kernel_stack  # 64-bit addresses, leaf first
        self.machine = machine  # as in ELF headers, or NO_USER_STACK
        self.registers = registers  # 64 bits each, in DWARF order
        self.stack = stack  # the readable runs of the user stack
        self.sections = sections
        self.initial_sp = initial_sp  # the SP with which the program started
        self.cut_at = cut_at  # where the copy stopped if the stack may go on, else 0
        self.top_was_learned = top_was_learned
        self.cgroup_id = cgroup_id  # the capture turns it into a `CgroupChanged`
        self.lost = lost  # if not 0, it replaces this many lost samples and has their weight

    def stack_top(self) -> i64:
        """The end of the last run of the stack, or 0."""
        return self.stack[-1].address + self.stack[-1].size if self.stack else i64(0)

    def section(self, tag: i64) -> bytes:
        """The data of the first section with this tag, or nothing."""
        for section in self.sections:
            if section.tag == tag:
                return section.data
        return b""


def lost_samples(time: i64, thread: Thread, count: i64, weight: i64, cgroup_id: i64 = 0) -> Sample:
    return Sample(
        time=time,
        weight=weight,
        thread=thread,
        kernel_stack=b"",
        machine=NO_USER_STACK,
        registers=b"",
        stack=[],
        cgroup_id=cgroup_id,
        lost=count,
    )


class ProbeEvent:
    """A small record without a stack. The mode defines what its fields mean."""

    def __init__(
        self,
        time: i64,
        pid: i64,
        tid: i64,
        kind: i64,
        detail: i64 = 0,
        value: i64 = 0,
        token: i64 = 0,
        data: bytes = b"",
    ) -> None:
        self.time = time
        self.pid = pid
        self.tid = tid
        self.kind = kind
        self.detail = detail
        self.value = value
        self.token = token
        self.data = data


class Mapped(NamedTuple):
    """Memory became executable. A program's own file is the first after its exec."""

    time: int
    pid: int
    start: int
    end: int
    file_offset: int
    inode: int
    path: str
    device: int = 0
    generation: int | None = None  # of the inode; /proc does not show it


class Forked(NamedTuple):
    """A new thread. It begins a new process unless `pid` is `parent`."""

    time: int
    pid: int
    tid: int
    parent: int


class Executed(NamedTuple):
    """An exec: the process has one thread and no mappings."""

    time: int
    pid: int


class Exited(NamedTuple):
    time: int
    pid: int
    tid: int


class CgroupChanged(NamedTuple):
    """The process's next samples were taken in this cgroup."""

    time: int
    pid: int
    cgroup: str


class MappingsLost(NamedTuple):
    """Sideband records were lost, so only the mappings that last until an exec are still known.

    The others may be reported again. Before `until`, an address in no mapping may still be code.
    """

    time: int
    pid: int
    until: int


ProcessEvent = Mapped | Forked | Executed | Exited | CgroupChanged | MappingsLost
Event = Sample | ProbeEvent | ProcessEvent


class Diagnostics(NamedTuple):
    """What a trigger or a mode reports when the recording ends."""

    lines: Sequence[str] = ()  # for the summary
    figures: Mapping[str, object] = MappingProxyType({})  # for --stats


class CaptureControl(Protocol):
    """Lets the pipeline change what BPF copies."""

    def learn_stack_top(self, pid: int, sp: int, top: int) -> None:
        """Copy no further than `top` from stacks whose SP lies near `sp`."""

    def forget_stack_top(self, pid: int, sp: int) -> None:
        """A learned top proved too low."""

    def update_map(self, name: str, key: bytes, value: bytes) -> None:
        """Writes an entry of a BPF map that a runtime's header reads."""

    def read_map(self, name: str, key: bytes, size: int) -> bytes:
        """The entry's value, or nothing."""


# Reading 8 bytes of this pid gives the time, so that a raw capture saves it like any other read.
CLOCK_PID: Final = 0
SPAN: Final = Struct("=QQ")  # an address and a size


class ProcessMemory(Protocol):
    def read(self, pid: int, address: int, size: int) -> bytes:
        """Returns all the bytes, or none."""

    def gather(self, pid: int, spans: bytes) -> bytes:
        """The bytes of each SPAN in turn, or nothing. Cheaper than a read for each."""


def gather_singly(memory: ProcessMemory, pid: int, spans: bytes) -> bytes:
    parts = [memory.read(pid, address, size) for address, size in SPAN.iter_unpack(spans)]
    return b"".join(parts) if all(parts) else b""


class FilePiece(NamedTuple):
    time: int  # on the samples' clock; all that was written before it is in the file
    size: int  # of the whole file, or NO_FILE
    data: bytes
    written_at: int = 0  # when the file last changed


class JitFiles(Protocol):
    """The files in which processes name the code that they make."""

    def read(self, pid: int, path: str, offset: int, size: int) -> FilePiece:
        """The path is as the process sees it, with "{pid}" for the pid in its own namespace."""

    def release(self, pid: int) -> None:
        """Closes the process's files."""


class OpenFile(NamedTuple):
    fd: int  # for the receiver to close
    origin: Origin | None = None
    changed_at: int = 0  # on the samples' clock, if that was during the recording


class FileSource(Protocol):
    """Finds the mapped files and the kernel's symbols."""

    def open_mapped(self, mapped: Mapped, pid: int) -> OpenFile | None:
        """Opens the file that process `pid` maps, even if its path now leads to another."""

    def kernel_symbols(self, addresses: list[int]) -> Iterable[list[bytes]]:
        """Lines as in /proc/kallsyms, a block at a time: at least those for these addresses."""

    def kernel_build_id(self) -> str: ...
