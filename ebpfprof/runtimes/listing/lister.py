"""Tells BPF about a runtime's file and its processes, and gets the listed frames of a sample."""

# Compiled with mypyc.

from itertools import count
from struct import Struct, pack
from typing import Final

from ebpfprof.binary.elf import Elf
from ebpfprof.capture.bpf.maps import SENT_HASHES
from ebpfprof.events import (
    NO_SECTIONS,
    SECTION_CPYTHON_FRAMES,
    SECTION_MEMORY,
    SECTION_THREAD_POINTER,
    CaptureControl,
    Sample,
    Section,
)
from ebpfprof.native import i64
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace, CodeMapping
from ebpfprof.process.table import put_bounded
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.listing.lists import (
    CODE,
    FRAME_BYTES,
    HASH,
    HEAD_BYTES,
    LOW_60_BITS,
    POSITION,
    SALT,
    field,
    frame_at,
)
from ebpfprof.runtimes.listing.names import NameCache
from ebpfprof.runtimes.listing.reader import Code, FrameReader, Memory
from ebpfprof.unwind.sites import Site

# As in bpf/listing_records.h.
FILE_HEAD_BYTES: Final = 1024
LAYOUT_BYTES: Final = 240
LIST_TAGS: Final = 8
RUNTIME_FILE: Final = Struct(f"=QQQ{LAYOUT_BYTES}s")
PROCESS_RUNTIMES: Final = Struct(f"=QQ24xQ{2 * LIST_TAGS}Q")

_WORD_MASK: Final = (1 << 64) - 1
_HASH_FACTOR: Final = 0x9E3779B97F4A7C15
_RECONFIGURE_NS: Final = 100_000_000
_BLOCKED_CODE_VALID_NS: Final = 100_000_000  # blocked threads are sampled all at once
_MAX_FAILURES: Final = 3
_MAX_SPACES: Final = 256
_SERIALS: Final = count(1)


def mix(state: int, value: int) -> int:
    """As in bpf/listing.h."""
    return (state + value) * _HASH_FACTOR & _WORD_MASK


class RuntimeFile:
    """A file that holds a runtime. `detect` makes it, and all processes that map it share it."""

    def __init__(self, image: Image, elf: Elf, reader: FrameReader) -> None:
        self.reader = reader
        self.names = NameCache(reader.name, reader.path)
        self.word_size = elf.word_size
        self.key = 0
        head = elf.read(0, FILE_HEAD_BYTES).ljust(FILE_HEAD_BYTES, b"\0")
        for word in memoryview(head).cast("Q"):
            self.key = self.key * 31 + word & _WORD_MASK
        self._image = image
        self._head_address = elf.link_address(0) or 0
        self._serial = next(_SERIALS)
        self._is_registered = False
        self._spaces: dict[int, AddressSpace] = {}  # that have mapped it, by pid
        self._sections = NO_SECTIONS
        self._copies: dict[int, bytes] = {}

    def lister(
        self, context: RuntimeContext, space: AddressSpace, mapping: CodeMapping
    ) -> "FrameLister":
        """Takes the arguments of an `Attach`."""
        lister = FrameLister(self, context, space.pid, self._image.load_bias(mapping.origin))
        if context.control and not self._is_registered:
            self._is_registered = True
            self.register(context.control)
            context.control.update_map("runtime_count", bytes(4), pack("=Q", self._serial))
        # BPF could miss it in a process that ran before the recording, such as a forked worker.
        # And it keeps the first address of a file that is loaded again.
        if not mapping.origin.time or self._spaces.get(space.pid) is space:
            lister.configure_bpf(0)
        put_bounded(self._spaces, space.pid, space, _MAX_SPACES)
        return lister

    def copies_in(self, sections: list[Section]) -> dict[int, bytes]:
        """The longest copy at each address. A sample may have hundreds, for as many new codes."""
        if sections is not self._sections:
            self._sections, self._copies = sections, {}
            for each in sections:
                address = int(each.address)
                is_longer = len(each.data) > len(self._copies.get(address, b""))
                if each.tag == SECTION_MEMORY and is_longer:
                    self._copies[address] = each.data
        return self._copies

    def register(self, control: CaptureControl) -> None:
        """A new salt makes BPF send all names again, which a new cache needs."""
        layout, salt = self.reader.layout(), mix(0, self._serial)
        assert len(layout) <= LAYOUT_BYTES
        value = RUNTIME_FILE.pack(self.reader.tag, self._head_address, salt, layout)
        control.update_map("runtime_files", pack("=Q", self.key), value)


class FrameLister:
    """Gets and names the listed frames of one process."""

    def __init__(self, file: RuntimeFile, context: RuntimeContext, pid: int, bias: int) -> None:
        self.file = file
        self.context = context
        self.pid = pid
        self.bias = bias
        self._reader = file.reader
        self._tag: i64 = file.reader.tag
        self._names = file.names
        self._configured_at: i64 = 0
        self._is_blocked = False  # whether the last list is of a blocked thread

    def forked(self, pid: int) -> "FrameLister":
        return FrameLister(self.file, self.context, pid, self.bias)

    def memory(self) -> Memory:
        """The process as it is now."""
        return Memory(self.context, self.pid, self.bias, self.file.word_size)

    def frames_of(self, sample: Sample) -> bytes:
        """The sample's list, as `lists` describes it, or nothing if BPF has made none."""
        self._is_blocked = False
        listed = sample.section(self._tag)
        if len(listed) >= HEAD_BYTES:
            return listed
        if thread_pointer := sample.section(SECTION_THREAD_POINTER):
            self._is_blocked = True
            return self._list_blocked(sample, int.from_bytes(thread_pointer, "little"))
        # BPF has not found the runtime in this process, or has forgotten it.
        if sample.time - _RECONFIGURE_NS > self._configured_at:
            self._configured_at = sample.time
            self.configure_bpf(sample.initial_sp)
        return b""

    def site(self, sample: Sample, listed: bytes, offset: i64) -> Site:
        """The site of the frame at this offset of the list. It may be `names.HIDDEN`."""
        key = field(listed, offset + HASH) + field(listed, offset + POSITION)
        site = self._names.sites.get(key)
        if site is not None:
            return site
        code = self.code(sample, listed, offset)
        if code is None:
            return self._names.unnamed_site(self.context)
        lines = code.lines_at(frame_at(listed, offset).position)
        return self._names.add_site(key, lines, self.context)

    def code(self, sample: Sample, listed: bytes, offset: i64) -> Code | None:
        names, code_hash = self._names, int(field(listed, offset + HASH))
        if code := names.codes.get(code_hash):
            return code
        if names.failures.get(code_hash, 0) >= _MAX_FAILURES:
            return None
        copies = self.file.copies_in(sample.sections)
        salt = int.from_bytes(listed[SALT : SALT + 8], "little")
        memory = Memory(self.context, self.pid, self.bias, self.file.word_size, copies, salt)
        frame = frame_at(listed, offset)
        if code := self._reader.read_code(memory.live() if self._is_blocked else memory, frame):
            names.add_code(code_hash, code)
            return code
        if copies or self._is_blocked:
            names.add_failure(code_hash)
        if control := self.context.control:  # the sample with the copies may have been dropped
            control.update_map("sent_hashes", pack("=I", code_hash % SENT_HASHES), bytes(8))
        return None

    def read_codes(self, sample: Sample, listed: bytes) -> None:
        """Reads the codes that are new. BPF copies each only once, even if it is never shown."""
        words = memoryview(listed)[HEAD_BYTES : len(listed) // 8 * 8].cast("Q")
        if set(words[HASH // 8 :: FRAME_BYTES // 8]) - {0} <= self._names.codes.keys():
            return
        for offset in range(i64(HEAD_BYTES), len(listed) - FRAME_BYTES + 1, FRAME_BYTES):
            if field(listed, offset + CODE):
                self.code(sample, listed, offset)

    def configure_bpf(self, initial_sp: int) -> None:
        """Tells BPF where the file is in this process, which is then still `initial_sp`'s."""
        control = self.context.control
        if control is None:
            return
        self.file.register(control)
        key, index = pack("=I", self.pid), self._reader.tag - SECTION_CPYTHON_FRAMES
        known = control.read_map("runtimes", key, PROCESS_RUNTIMES.size)
        words = list(PROCESS_RUNTIMES.unpack(known or bytes(PROCESS_RUNTIMES.size)))
        if initial_sp and words[0] not in (0, initial_sp):
            return  # it runs another program by now
        words[:3] = initial_sp, words[1] or mix(next(_SERIALS), self.pid), words[2] | 1 << index
        words[3 + 2 * index : 5 + 2 * index] = self.file.key, self.bias & _WORD_MASK
        control.update_map("runtimes", key, PROCESS_RUNTIMES.pack(*words))

    def _list_blocked(self, sample: Sample, thread_pointer: int) -> bytes:
        listed = bytearray(self._reader.list_blocked(self.memory(), sample, thread_pointer))
        words = memoryview(listed).cast("Q")
        salt = mix(mix(0, self.pid), int(sample.time) // _BLOCKED_CODE_VALID_NS)
        for at in range(HEAD_BYTES // 8, len(words), FRAME_BYTES // 8):
            identity = words[at + HASH // 8] or words[at + CODE // 8]
            words[at + HASH // 8] = mix(salt, identity) >> 4 & LOW_60_BITS
        return bytes(listed)
