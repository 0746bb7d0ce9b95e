"""Detects HotSpot, waits until the JVM has started, and passes its frames to `frames`."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.arch.arm64 import ARM64
from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.binary.symbols import find_symbols, own_symbols
from ebpfprof.events import Mapped, Thread
from ebpfprof.process.images import Image
from ebpfprof.runtimes.context import Attach, Warn
from ebpfprof.runtimes.hotspot.arm64 import Arm64Cpu
from ebpfprof.runtimes.hotspot.checks import misread_part
from ebpfprof.runtimes.hotspot.cpu import JvmCpu
from ebpfprof.runtimes.hotspot.frames import FrameResolver
from ebpfprof.runtimes.hotspot.layout import VM_STRUCTS_SYMBOLS, VmLayout, VmStructs
from ebpfprof.runtimes.hotspot.memory import JvmMemory, signed
from ebpfprof.runtimes.hotspot.vm import OPTIONAL_SYMBOLS, Vm, has_started
from ebpfprof.runtimes.hotspot.x86_64 import X86Cpu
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
_JDK_8_VM: Final = 25  # up to JDK 8 the VM had its own version numbers


def detect(image: Image, warn: Warn) -> Attach | None:
    elf = image.elf
    if elf is None:
        return None
    exported = {name: found[0] for name, found in find_symbols(elf, VM_STRUCTS_SYMBOLS).items()}
    if len(exported) < len(VM_STRUCTS_SYMBOLS):
        return attach_unsupported(is_generated, "of all JVMs ebpfprof reads only HotSpot", _REMEDY)
    if elf.machine not in (X86_64.elf_machine, ARM64.elf_machine) or elf.word_size != 8:
        cause = "Java's frames are read only on x86_64 and arm64"
        return attach_unsupported(is_generated, cause, "async-profiler shows them")
    table = own_symbols(elf)
    optional = {name: at[0] for name, at in table.find(OPTIONAL_SYMBOLS).items()} if table else {}
    cpu = X86Cpu() if elf.machine == X86_64.elf_machine else Arm64Cpu()
    library = JvmLibrary(cpu, exported, optional)

    return lambda context, space, mapping: HotSpotRuntime(
        JvmMemory(context, space.pid), library, mapping.origin, image.load_bias(mapping.origin)
    )


class JvmLibrary:
    """A libjvm.so. Its tables are filled in as it is loaded, so they are read from a process."""

    def __init__(self, cpu: JvmCpu, symbols: dict[str, int], optional: dict[str, int]) -> None:
        self.cpu = cpu
        self.optional_symbols = optional
        self.release = ""
        self.layout: VmLayout | None = None
        self.refusal = ""  # why there is no layout
        self._symbols = symbols

    def read_layout(self, memory: JvmMemory, load_bias: int) -> None:
        if self.layout is not None or self.refusal:
            return
        structs = VmStructs(memory, self._symbols, load_bias)
        version_at = structs.statics.get(_VERSION)
        data = memory.read(load_bias + version_at, 4) if version_at else b""
        if not structs.is_complete or (version_at and not data):
            return
        version = signed(data, 0, 4)
        if _SINCE_JDK_9 not in structs.statics:
            version = 8 if version == _JDK_8_VM else 0
        self.release = f"JDK {version}" if version else "a JDK older than 8"
        try:
            self.layout = VmLayout(structs, version)
        except KeyError as error:
            self.refusal = f"it is {self.release}, which does not export {error.args[0]}"


class HotSpotRuntime(Runtime):
    def __init__(
        self, memory: JvmMemory, library: JvmLibrary, mapped: Mapped, load_bias: int
    ) -> None:
        self._memory = memory
        self._library = library
        self._mapped = mapped
        self._load_bias = load_bias
        self._frames: FrameResolver | None = None
        self._refusal = ""  # why this JVM cannot be read
        self._missing = _LATE
        self._attempt_due = 0
        self._pause = _FIRST_PAUSE_NS
        self._processes = 1  # that share this object
        self._unread_thread: Thread | None = None  # ran Java before the JVM could be read

    def describe(self) -> str:
        if self._frames is None:
            self._try_to_start(self._attempt_due)
        if self._refusal:
            return f"HotSpot. Stacks show native frames only: {self._refusal}."
        if self._frames is None:
            return "HotSpot. The JVM is still starting, or its memory cannot be read."
        shown = "Java methods with their lines and inlined calls, between the native frames"
        return f"HotSpot, {self._library.release}. Stacks show {shown}."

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
            cursor.mark(self._missing)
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
        elif self._unread_thread is not None and not self._refusal:
            self._memory.context.warn_about(self._unread_thread, _NEVER_READ)

    def _try_to_start(self, now: int) -> None:
        library, memory, load_bias = self._library, self._memory, self._load_bias
        if self._refusal or now < self._attempt_due:
            return
        self._attempt_due = now + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_NS)
        library.read_layout(memory, load_bias)
        layout = library.layout
        if layout is None or not has_started(memory, layout, load_bias):
            self._refuse(library.refusal)
            return
        vm = Vm(memory, layout, library.cpu, self._mapped, load_bias, library.optional_symbols)
        part = misread_part(vm, layout, load_bias)
        if not part:
            self._frames = FrameResolver(vm)
        elif has_started(memory, layout, load_bias):  # or else it has exited during the check
            self._refuse(
                f"it is {library.release}, and ebpfprof does not know the layout of its {part}"
            )

    def _refuse(self, cause: str) -> None:
        if cause:
            self._refusal = cause
            self._missing = unsupported_reason(self._memory.context, cause, _REMEDY)
