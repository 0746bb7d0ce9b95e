"""A file's code, as far as its bytes and its unwind tables tell of it."""

from collections.abc import Iterator
from functools import cached_property

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.arch.descriptor import PltStub
from ebpfprof.arch.scanning import scanner_for
from ebpfprof.arch.scanning.scanner import Instructions
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.exidx import GENERIC
from ebpfprof.binary.plt import PltTarget, plt_section_at, plt_target
from ebpfprof.binary.tables import Tables
from ebpfprof.unwind.cfi import row_at
from ebpfprof.unwind.code import CodeMethod
from ebpfprof.unwind.outcome import UnwindError

MAX_FUNCTION_BYTES = 4 << 20

_ET_EXEC = b"\2\0"


class Code:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._elf = tables.elf
        if self._elf.machine not in BY_ELF_MACHINE:
            raise BadFileError("it is for a CPU that is not supported")
        self.arch = BY_ELF_MACHINE[self._elf.machine]
        self.scanner = scanner_for(self.arch)
        self.read = self._elf.read_at
        self._slots: dict[PltStub, PltTarget | None] = {}

    def is_executable(self, address: int) -> bool:
        segment = self._elf.segment_at(address)
        return segment is not None and segment.is_code

    def instructions(self, start: int, end: int) -> Instructions:
        return self.scanner.split(self.read(start, min(end - start, MAX_FUNCTION_BYTES)), start)

    def addresses(self, instructions: Instructions) -> Iterator[int]:
        return self.scanner.addresses(instructions, self.read, self._got)

    def pointer_at(self, slot: int) -> int:
        """What a slot of the GOT holds, if that is an address in this file."""
        got = self._elf.section(".got")
        if got is None or not got.address <= slot < got.address + got.size:
            return 0
        target = self.behind(PltStub(0, got_slot=slot))
        return target.resolver if target and not target.name else 0

    def has_unwind_entry_at(self, start: int) -> bool:
        fde = self._tables.sound_dwarf_entry(start)
        return fde is not None and fde.start == start

    def has_landing_pads(self, address: int) -> bool:
        entry = self._tables.exidx.find(address) if self._tables.exidx else None
        fde = self._tables.sound_dwarf_entry(address)
        return bool((entry and entry.personality == GENERIC) or (fde and fde.cie.has_landing_pads))

    def has_frame_by_tables(self, address: int) -> bool:
        """Whether they say that SP is not as it was at the function's entry."""
        fde = self._tables.sound_dwarf_entry(address)
        try:
            row = row_at(fde, address) if fde else None
        except (BadFileError, UnwindError):
            return False
        return row is not None and (
            row.cfa_expression is not None or self._is_frame(row.cfa_register, row.cfa_offset)
        )

    def has_frame(self, address: int) -> bool:
        """False when in doubt: a probe on a switch only costs time."""
        if self._tables.sound_dwarf_entry(address):
            return self.has_frame_by_tables(address)
        layout = self._analysis.layout_at(address, is_interrupted=True)
        return layout is not None and layout.base == self.arch.sp and self._is_frame(*layout[:2])

    def _is_frame(self, base: int, size: int) -> bool:
        return (base, size) != (self.arch.sp, self.scanner.pushed_by_call)

    def stub_at(self, address: int) -> PltStub | None:
        if section := plt_section_at(self._elf, address):
            return self.arch.plt_stub(self.read, section.address, address) or PltStub(address)
        if not self._elf.sections and self.scanner.is_stub(address, self.read):
            return PltStub(address)
        return None

    def behind(self, stub: PltStub) -> PltTarget | None:
        if stub not in self._slots:
            self._slots[stub] = plt_target(self._elf, stub)
        return self._slots[stub]

    @cached_property
    def _analysis(self) -> CodeMethod:
        return CodeMethod(self.arch, self._tables)

    @cached_property
    def _got(self) -> int:
        """0 where the code is not position-independent, and so has addresses as constants."""
        got = self._elf.section(".got.plt") or self._elf.section(".got")
        return 0 if self._elf.read(16, 2) == _ET_EXEC else got.address if got else 1
