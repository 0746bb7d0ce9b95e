"""The `code` method: finds a frame's layout by analyzing the function's instructions."""

from functools import cached_property, partial
from typing import TYPE_CHECKING

from ebpfprof.arch.descriptor import Arch, FrameLayout
from ebpfprof.arch.instructions import decoder_for
from ebpfprof.binary.plt import plt_section_at
from ebpfprof.binary.tables import ElfTables

if TYPE_CHECKING:
    from ebpfprof.unwind.analysis import FrameAnalyzer


class CodeMethod:
    """Addresses are link addresses, with the Thumb bit."""

    def __init__(self, arch: Arch, tables: ElfTables, uses_dwarf: bool = True) -> None:
        self._uses_dwarf = uses_dwarf
        self._arch = arch
        self._tables = tables
        # Go programs are large and slow to analyze, and all but their leaves keep a frame record.
        is_go = tables.elf.section(".go.buildinfo") is not None
        self._keeps_frame_records = is_go and arch.go_keeps_frame_pointers

    def stub_layout(self, pc: int) -> FrameLayout | None:
        """For PLT stubs and signal trampolines, which follow no calling convention."""
        elf = self._tables.elf
        if plt := plt_section_at(elf, pc):
            return self._arch.plt_frame(elf.read_at, plt.address, pc)
        return self._arch.patterns.in_sigreturn(elf.read_at, pc)

    def layout_at(self, address: int, is_interrupted: bool) -> FrameLayout | None:
        if self._keeps_frame_records and not is_interrupted:
            return None
        return self.analyzer.layout_at(address, is_interrupted) if self.analyzer else None

    def is_better_than_fp(self) -> bool:
        """Whether an unclear result at an interrupted PC also rules out the `fp` method."""
        return self.analyzer is not None and not self._keeps_frame_records

    @cached_property
    def analyzer(self) -> "FrameAnalyzer | None":
        if (decoder := decoder_for(self._arch)) is None:
            return None
        from ebpfprof.unwind.analysis import FrameAnalyzer  # noqa: PLC0415 - rarely needed

        function_start = partial(_function_start, self._arch, self._tables, self._uses_dwarf)
        return FrameAnalyzer(decoder, self._tables.elf.read_at, function_start)


def _function_start(arch: Arch, tables: ElfTables, uses_dwarf: bool, address: int) -> int | None:
    flag = address & arch.instruction_set_mask
    fde = tables.fde_if_valid(address - flag) if uses_dwarf else None
    return fde.start | flag if fde else tables.function_start(address)
