"""What a runtime implements, besides its BPF header, to have its frames listed and named."""

# Compiled with mypyc.

from mypy_extensions import mypyc_attr

from ebpfprof.events import Sample
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.listing.lists import ListedFrame
from ebpfprof.unwind.sites import Site


class Memory:
    """A process's memory: BPF's copies of it in one sample, or without those the process itself."""

    def __init__(
        self,
        context: RuntimeContext,
        pid: int,
        bias: int,
        word_size: int = 8,
        copies: dict[int, bytes] | None = None,
        salt: int = 0,
    ) -> None:
        self.context = context
        self.pid = pid
        self.bias = bias  # add it to a link address of the runtime's file
        self.word_size = word_size
        self.salt = salt  # of the hashes in the sample
        self.has_missed = False  # whether a read has failed
        self._copies = copies  # by address

    def live(self) -> "Memory":
        """The process as it is now. Use it only for what cannot have changed since the sample."""
        return Memory(self.context, self.pid, self.bias, self.word_size, None, self.salt)

    def is_live(self) -> bool:
        return self._copies is None

    def read(self, address: int, size: int) -> bytes:
        """All the bytes or none."""
        if self._copies is None:
            data = self.context.read(self.pid, address, size)
        else:
            data = _read_copy(self._copies, address, size)
        self.has_missed |= size > 0 and not data
        return data

    def number(self, address: int, size: int) -> int:
        """An unsigned number, or 0 if it cannot be read."""
        return int.from_bytes(self.read(address, size), "little")

    def word(self, address: int) -> int:
        return self.number(address, self.word_size)

    def word_in(self, data: bytes, offset: int) -> int:
        """A word of an object that has been read whole."""
        return int.from_bytes(data[offset : offset + self.word_size], "little")


def _read_copy(copies: dict[int, bytes], address: int, size: int) -> bytes:
    data = copies.get(address, b"")  # most reads begin where a copy does
    if len(data) >= size:
        return data[:size]
    for start, data in copies.items():
        if 0 <= address - start <= len(data) - size:
            return data[address - start : address - start + size]
    return b""


@mypyc_attr(allow_interpreted_subclasses=True)
class Code:
    """A function, as one hash identifies it. Subclass it if a position is not a line's number."""

    def __init__(self, function: Function, footprint: int = 0) -> None:
        self.function = function
        self.footprint = footprint  # the bytes of its tables

    def lines_at(self, position: int) -> list[Line]:
        """Innermost first. A frame without any is not shown."""
        return [Line(self.function, position & 0x7FFFFFFF)]


@mypyc_attr(allow_interpreted_subclasses=True)
class FrameReader:
    """Reads the frames of one build of a runtime. All processes that map its file share it."""

    def __init__(self, name: str, tag: int, path: str, description: str) -> None:
        self.name = name  # of the unwinding method, such as "ruby"
        self.tag = tag  # of its section
        self.path = path  # of its frames' mapping, in MANAGED_PATHS
        self.description = description  # for `Runtime.describe`

    def layout(self) -> bytes:
        """The layout struct of the runtime's BPF header."""
        raise NotImplementedError

    def read_code(self, memory: Memory, frame: ListedFrame) -> Code | None:
        """Called once for each hash. None if the code cannot be read, or fails a check."""
        raise NotImplementedError

    def list_blocked(self, memory: Memory, sample: Sample, thread_pointer: int) -> bytes:
        """Does BPF's work for a blocked thread, and returns the result of `pack_list`.

        A frame's hash need only tell apart the codes that exist now. 0 stands for its `code`.
        """
        raise NotImplementedError

    def is_evaluator(self, site: Site) -> bool:
        """Whether this native frame is the one that a run of listed frames replaces."""
        return False

    def is_part_of_evaluator(self, site: Site) -> bool:
        """Whether to drop this native frame, if the evaluator or another part has called it."""
        return False

    def runs_code(self, site: Site) -> bool:
        """Whether a native stack with this frame is missing something if it has no list."""
        return self.is_evaluator(site)
