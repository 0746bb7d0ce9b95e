"""Detects HotSpot, waits until the JVM has started, and passes its frames to `frames`."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.binary.symbols import find_symbols, own_symbols
from ebpfprof.events import Mapped, Thread
from ebpfprof.process.images import Image
from ebpfprof.runtimes.context import Attach, Warn
from ebpfprof.runtimes.hotspot.frames import FrameResolver
from ebpfprof.runtimes.hotspot.layout import VERSIONS, VM_STRUCTS_SYMBOLS, VmLayout, VmStructs
from ebpfprof.runtimes.hotspot.memory import JvmMemory, signed
from ebpfprof.runtimes.hotspot.vm import Vm, has_started
from ebpfprof.runtimes.unsupported import attach_unsupported, is_generated, unsupported_reason
from ebpfprof.unwind.outcome import MissingFrames, Outcome
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor, Runtime
from ebpfprof.unwind.sites import ImageSites, Site

_REMEDY: Final = "Run it on a JDK that ebpfprof knows, or use async-profiler"

_NEVER_READ: Final = (
    "could not be read while it ran, so its Java frames are [anonymous]: record longer."
)
_LATE: Final = MissingFrames(Outcome.RUNTIME_LATE)
_FIRST_PAUSE_NS: Final = 1_000_000
_LONGEST_PAUSE_NS: Final = 10_000_000_000
_VERSION: Final = "Abstract_VM_Version::_vm_major_version"
_SINCE_JDK_9: Final = "Abstract_VM_Version::_vm_security_version"

_STUB_LIST: Final = "_ZN12StubCodeDesc5_listE"  # not exported; only the names of stubs need it


def detect(image: Image, warn: Warn) -> Attach | None:
    elf = image.elf
    if elf is None:
        return None
    exported = {name: found[0] for name, found in find_symbols(elf, VM_STRUCTS_SYMBOLS).items()}
    if len(exported) < len(VM_STRUCTS_SYMBOLS):
        return attach_unsupported(is_generated, "of all JVMs ebpfprof reads only HotSpot", _REMEDY)
    if elf.machine != X86_64.elf_machine or elf.word_size != X86_64.word_size:
        cause = "Java's frames are read only on x86_64"
        return attach_unsupported(is_generated, cause, "async-profiler shows them")
    table = own_symbols(elf)
    stub_list = table.find([_STUB_LIST]).get(_STUB_LIST, (0, 0))[0] if table else 0
    library = JvmLibrary(exported, stub_list)

    return lambda context, space, mapping: HotSpotRuntime(
        JvmMemory(context, space.pid), library, mapping.origin, image.load_bias(mapping.origin)
    )


class JvmLibrary:
    """A libjvm.so. Its tables are filled in as it is loaded, so they are read from a process."""

    def __init__(self, symbols: dict[str, int], stub_list_at: int) -> None:
        self.stub_list_at = stub_list_at
        self.layout: VmLayout | None = None
        self.unsupported: MissingFrames | None = None
        self._symbols = symbols

    def read_layout(self, memory: JvmMemory, load_bias: int) -> None:
        if self.layout is not None or self.unsupported is not None:
            return
        structs = VmStructs(memory, self._symbols, load_bias)
        version_at = structs.statics.get(_VERSION)
        data = memory.read(load_bias + version_at, 4) if version_at else b""
        if not structs.is_complete or (version_at and not data):
            return
        # Up to JDK 8 the VM had its own version numbers, up to 25.
        version = signed(data, 0, 4) if _SINCE_JDK_9 in structs.statics else 0
        if version not in VERSIONS:
            known = ", ".join([str(each) for each in VERSIONS])
            found = f"JDK {version}" if version else "older than JDK 9"
            cause = f"it is {found}, and ebpfprof knows JDK {known}"
            self.unsupported = unsupported_reason(memory.context, cause, _REMEDY)
            return
        try:
            self.layout = VmLayout(structs, version)
        except KeyError as error:
            cause = f"this build of JDK {version} does not export {error}"
            self.unsupported = unsupported_reason(memory.context, cause, _REMEDY)


class HotSpotRuntime(Runtime):
    def __init__(
        self, memory: JvmMemory, library: JvmLibrary, mapped: Mapped, load_bias: int
    ) -> None:
        self._memory = memory
        self._library = library
        self._mapped = mapped
        self._load_bias = load_bias
        self._frames: FrameResolver | None = None
        self._attempt_due = 0
        self._pause = _FIRST_PAUSE_NS
        self._processes = 1  # that share this object
        self._unread_thread: Thread | None = None  # ran Java before the JVM could be read

    def handles(self, sites: ImageSites) -> bool:
        return sites.image.elf is None

    def site_at(self, cursor: FrameCursor) -> Site | None:
        image = cursor.sites.image
        if self._frames is None and image.elf is None:
            self._try_to_start(int(cursor.sample.time))
        frames = self._frames
        if frames is not None:
            return frames.site_at(cursor) if frames.vm.has_code_at(int(cursor.pc)) else None
        if image.elf is None and not image.is_unreadable:
            cursor.mark(self._library.unsupported or _LATE)
            self._unread_thread = cursor.sample.thread
        return None

    def rule_for(self, site: Site, cursor: FrameCursor) -> Rule:
        return site.rule if self._frames is None else self._frames.rule

    def forked(self, pid: int) -> Runtime | None:
        """A JVM forks only to start a program, and the child is gone before it can be read."""
        self._processes += 1
        return self

    def close(self) -> None:
        self._processes -= 1
        if self._processes:
            return
        if self._frames is not None:
            self._frames.close()
            self._frames = None  # frees memory for building the profile
        elif self._unread_thread is not None and self._library.unsupported is None:
            self._memory.context.warn_about(self._unread_thread, _NEVER_READ)

    def _try_to_start(self, now: int) -> None:
        library, memory, load_bias = self._library, self._memory, self._load_bias
        if library.unsupported is not None or now < self._attempt_due:
            return
        self._attempt_due = now + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_NS)
        library.read_layout(memory, load_bias)
        layout = library.layout
        if layout is not None and has_started(memory, layout, load_bias):
            vm = Vm(memory, layout, self._mapped, load_bias, library.stub_list_at)
            self._frames = FrameResolver(vm)
