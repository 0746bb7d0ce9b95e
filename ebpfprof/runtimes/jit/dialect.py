"""What one compiler's names mean, and how its frames are laid out. This one assumes the least."""

from typing import Protocol

from ebpfprof.arch.descriptor import Arch, ReadCode
from ebpfprof.arch.instructions import decoder_for
from ebpfprof.binary.eh_frame import LooseEhFrame
from ebpfprof.binary.elf import BadFileError
from ebpfprof.events import JitFiles
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.jit.jitdump import source_of
from ebpfprof.runtimes.jit.table import Code
from ebpfprof.unwind.dwarf import DwarfMethod
from ebpfprof.unwind.fp import frame_pointer_rule
from ebpfprof.unwind.outcome import UnwindError
from ebpfprof.unwind.rule import Rule, guessed_rule
from ebpfprof.unwind.runtime import Cursor
from ebpfprof.unwind.sites import Site


class Listed(Protocol):
    """What a process's files list, as of the sample at hand."""

    def code_at(self, address: int, cursor: Cursor) -> Code | None: ...

    def site_in(self, code: Code, address: int, cursor: Cursor) -> Site: ...

    def mark_if_no_file(self, cursor: Cursor) -> bool: ...


class Dialect:
    path = "[jit]"
    claims_all = False  # of the code outside ELF files, even where there is no file
    advice = (  # follows the name of a process that has no file
        "runs generated code that has no names: have its runtime write a perf map or a jitdump."
    )
    advice_on_precompiled = ""  # for when the files leave out over a fiftieth of the frames
    dump_is_late = False  # so that the map is believed first

    def function(self, name: str) -> Function:
        return Function(name, name)

    def line(self, function: Function, code: Code, offset: int) -> Line:
        file, number = source_of(code, offset)
        return Line(function._replace(file=text(file)), number)

    def rule(self, arch: Arch, code: Code, pc: int, is_interrupted: bool, read: ReadCode) -> Rule:
        return (
            _by_table(arch, code, pc if is_interrupted else pc - 1)
            or _by_instructions(arch, code, pc, is_interrupted, read)
            or self.nameless_rule(arch, pc, False, read)
        )

    def nameless_rule(self, arch: Arch, pc: int, is_interrupted: bool, read: ReadCode) -> Rule:
        return frame_pointer_rule(arch, pc & arch.instruction_set_mask)

    def has_frame_pointer(self, is_interrupted: bool) -> bool:
        """Whether that leads to the very caller, should the code not be at hand."""
        return False

    def has_code_in(self, image: Image) -> bool:
        """Of an image that is no ELF file."""
        return not image.is_unreadable or image.path.startswith("/memfd:")

    def is_precompiled(self, image: Image) -> bool:
        return False

    def ask_for_files(self, files: JitFiles, pid: int) -> bool:
        """False if a running process cannot be asked to begin them."""
        return False

    def site_in_elf(self, cursor: Cursor, listed: Listed) -> Site | None:
        return None


def note_on_version(path: str, version: str) -> str:
    return (
        f"{path} is {version}, which this ebpfprof does not know. Its compiled code is named "
        "only as its perf map spells it."
    )


def text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")


def _by_table(arch: Arch, code: Code, address: int) -> Rule | None:
    """The table is written as if it lay behind the code, but few get that distance right."""
    if not code.unwinding:
        return None
    table = LooseEhFrame(code.unwinding, code.end + (code.start - code.end) % 8, arch.word_size)
    try:
        entries = list(table.entries())
        if len(entries) == 1 and (fde := entries[0]):
            address += fde.start - code.start
        fde = table.find(address)
        return DwarfMethod(arch).rule_in(fde, address) if fde else None
    except (BadFileError, UnwindError):
        return None


def _by_instructions(
    arch: Arch, code: Code, pc: int, is_interrupted: bool, read: ReadCode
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
