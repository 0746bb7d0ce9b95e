"""How one JIT compiler spells its names and lays out its frames."""

# Compiled with mypyc.

from typing import TYPE_CHECKING

from ebpfprof.arch.descriptor import Arch, ReadCode
from ebpfprof.arch.instructions import decoder_for
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.frame_table import InMemoryTable
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.jit.code_table import JitCode
from ebpfprof.runtimes.jit.formats import source_line
from ebpfprof.unwind.dwarf import DwarfMethod
from ebpfprof.unwind.outcome import UnwindError
from ebpfprof.unwind.rule import Rule, frame_pointer_rule, guessed_rule
from ebpfprof.unwind.runtime import FrameCursor
from ebpfprof.unwind.sites import Site

if TYPE_CHECKING:
    from ebpfprof.runtimes.jit.runtime import JitRuntime


class Dialect:
    """The base class assumes nothing about the compiler."""

    path = "[jit]"
    owns_generated_code = False  # all code outside ELF files is the compiler's, listed or not
    is_dump_buffered = False  # the perf map is then searched before the jitdump
    no_files_warning = (  # follows the name of the process
        "runs generated code that has no names: have its runtime write a perf map or a jitdump."
    )

    def function(self, name: str) -> Function:
        return Function(name, name)

    def line(self, function: Function, code: JitCode, offset: int) -> Line:
        file, number = source_line(code, offset)
        return Line(function._replace(file=file), number)

    def rule(
        self, arch: Arch, code: JitCode, pc: int, is_interrupted: bool, read: ReadCode
    ) -> Rule:
        return (
            _rule_from_eh_frame(arch, code, pc if is_interrupted else pc - 1)
            or _rule_from_instructions(arch, code, pc, is_interrupted, read)
            or self.unlisted_rule(arch, pc, False, read)
        )

    def unlisted_rule(self, arch: Arch, pc: int, is_interrupted: bool, read: ReadCode) -> Rule:
        """The rule for code whose bounds are unknown."""
        return frame_pointer_rule(arch, pc & arch.instruction_set_mask)

    def has_frame_pointer(self, is_interrupted: bool) -> bool:
        """Whether the frame pointer is known to lead to the direct caller."""
        return False

    def has_code_in(self, image: Image) -> bool:
        """Whether an image that is not an ELF file may contain the compiler's code."""
        return not image.is_unreadable or image.path.startswith("/memfd:")

    def is_precompiled(self, image: Image) -> bool:
        return False

    def has_builtins_in(self, image: Image) -> bool:
        """Whether `site_in_elf` must see the frames in this ELF file."""
        return False

    def site_in_elf(self, cursor: FrameCursor, runtime: "JitRuntime") -> Site | None:
        """The site of a frame in an ELF file, or None to leave it to the native methods."""
        return None


def unknown_version_warning(path: str, name: str, version: int) -> str:
    return (
        f"{path} is {name} {version or 'of no stated version'}, which this ebpfprof does not know. "
        "Its compiled code is named only as its perf map spells it."
    )


def _rule_from_eh_frame(arch: Arch, code: JitCode, address: int) -> Rule | None:
    """The table should assume that it follows the code, but few compilers get the offset right."""
    if not code.eh_frame:
        return None
    table = InMemoryTable(code.eh_frame, code.end + (code.start - code.end) % 8, arch.word_size)
    try:
        entries = list(table.entries())
        if len(entries) == 1 and (fde := entries[0]):
            address += fde.start - code.start
        fde = table.find(address)
        return DwarfMethod(arch).rule_in(fde, address) if fde else None
    except (BadFileError, UnwindError):
        return None


def _rule_from_instructions(
    arch: Arch, code: JitCode, pc: int, is_interrupted: bool, read: ReadCode
) -> Rule | None:
    if (decoder := decoder_for(arch)) is None:
        return None
    from ebpfprof.unwind.analysis import FrameAnalyzer  # noqa: PLC0415 - Node and .NET need none

    start = code.start | pc & arch.instruction_set_mask

    def read_within(address: int, size: int) -> bytes:
        return read(address, min(size, code.end - address)) if code.start <= address else b""

    analyzer = FrameAnalyzer(decoder, read_within, lambda at: start if at < code.end else None)
    layout = analyzer.layout_at(pc, is_interrupted)
    return guessed_rule("jit", layout, arch) if layout and not layout.is_root else None
