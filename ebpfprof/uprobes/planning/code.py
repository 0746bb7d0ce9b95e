"""A file's machine code, and what its unwind tables say about it."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.arch.descriptor import PltStub
from ebpfprof.arch.scanning import scanner_for
from ebpfprof.arch.scanning.scanner import Instructions, LinkInfo, Transfer
from ebpfprof.binary.dynamic import may_have_shadow_stack
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.exidx import GENERIC
from ebpfprof.binary.plt import PltTarget, plt_section_at, plt_target
from ebpfprof.binary.tables import ElfTables
from ebpfprof.unwind.cfi import CfiRow, row_at
from ebpfprof.unwind.code import CodeMethod
from ebpfprof.unwind.outcome import UnwindError

MAX_FUNCTION_BYTES = 4 << 20

_ET_EXEC = b"\2\0"


class FileCode:
    def __init__(self, tables: ElfTables) -> None:
        self._tables = tables
        self._elf = tables.elf
        arch = BY_ELF_MACHINE.get(self._elf.machine)
        if arch is None or arch.word_size != self._elf.word_size:
            raise BadFileError("it is for a CPU that is not supported")
        self.arch = arch
        self.scanner = scanner_for(arch)
        self._cfa_at_entry = arch.sp, self.scanner.pushed_by_call
        self.may_have_shadow_stack = may_have_shadow_stack(self._elf)
        self.read = self._elf.read_at
        self._slots: dict[PltStub, PltTarget | None] = {}

    def is_executable(self, address: int) -> bool:
        segment = self._elf.segment_at(address)
        return segment is not None and segment.is_code

    def instructions(self, start: int, end: int) -> Instructions:
        return self.scanner.split(self.read(start, min(end - start, MAX_FUNCTION_BYTES)), start)

    def transfers(self, start: int, end: int) -> list[Transfer]:
        return self.scanner.transfers(self.instructions(start, end))

    def addresses(self, instructions: Instructions) -> Iterator[int]:
        return self.scanner.addresses(instructions, self._linked)

    def word_at(self, address: int) -> int:
        return int.from_bytes(self.read(address, self.arch.word_size), "little")

    def is_in_got(self, slot: int) -> bool:
        """A pointer outside the GOT is a variable, so its initial value is not reliable."""
        tables = filter(None, map(self._elf.section, (".got", ".got.plt")))
        return any(got.address <= slot < got.address + got.size for got in tables)

    def pointer_at(self, slot: int) -> int:
        """The content of a GOT slot, if that is an address in this file."""
        if not self.is_in_got(slot):
            return 0
        target = self.plt_target_of(PltStub(0, got_slot=slot))
        if target is None:  # the linker has filled it in, or packed its relocation
            return self.word_at(slot)
        return 0 if target.name else target.resolver

    def has_unwind_entry_at(self, start: int) -> bool:
        fde = self._tables.fde_if_valid(start)
        return fde is not None and fde.start == start

    def has_landing_pads(self, address: int) -> bool:
        entry = self._tables.exidx.find(address) if self._tables.exidx else None
        fde = self._tables.fde_if_valid(address)
        return bool((entry and entry.personality == GENERIC) or (fde and fde.cie.has_landing_pads))

    def next_in_unwind_table(self, start: int) -> int | None:
        """Compilers describe a cold part right after its function, wherever the linker puts it."""
        table = self._tables.eh_frame
        with suppress(BadFileError):
            fde = table.find(start) if table else None
            return table.after(fde).start if table and fde else None
        return None

    def stub_at(self, address: int) -> PltStub | None:
        section = plt_section_at(self._elf, address)
        if section is None:
            return None
        return self.arch.plt_stub(self.read, section.address, address) or PltStub(address)

    def plt_target_of(self, stub: PltStub) -> PltTarget | None:
        if stub not in self._slots:
            self._slots[stub] = plt_target(self._elf, stub)
        return self._slots[stub]

    @cached_property
    def _linked(self) -> LinkInfo:
        got = self._elf.section(".got.plt") or self._elf.section(".got")
        return LinkInfo(self.read, got.address if got else 0, self._elf.read(16, 2) == _ET_EXEC)

    def has_frame(self, address: int, returns: list[int]) -> bool | None:
        """Whether a frame exists at a jump, which then is not a tail call. None if unknown."""
        by_tables = self.has_frame_by_cfi(address)
        if by_tables is False or (by_tables and self._cfi_covers_epilogues(returns)):
            return by_tables
        layout = self._analysis.layout_at(address, is_interrupted=True)
        return (layout.base, layout.size) != self._cfa_at_entry if layout else None

    def has_frame_by_cfi(self, address: int) -> bool | None:
        if (row := self._row_at(address)) is None:
            return None
        cfa = row.cfa_register, row.cfa_offset
        return row.cfa_expression is not None or cfa != self._cfa_at_entry

    def cfa_at(self, address: int) -> tuple[int, int] | None:
        """The CFA, as a register and an offset."""
        row = self._row_at(address)
        return (row.cfa_register, row.cfa_offset) if row and not row.cfa_expression else None

    def _row_at(self, address: int) -> CfiRow | None:
        fde = self._tables.fde_if_valid(address)
        try:
            return row_at(fde, address) if fde else None
        except (BadFileError, UnwindError):
            return None

    def _cfi_covers_epilogues(self, returns: list[int]) -> bool:
        """CFI that is made only for exceptions does not. On x86, compilers no longer emit that."""
        return not self.has_frame_by_cfi(returns[0]) if returns else self._cfa_at_entry[1] > 0

    @cached_property
    def _analysis(self) -> CodeMethod:
        return CodeMethod(self.arch, self._tables)
