"""The `code` method: frames from the instructions themselves."""

from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING

from ebpfprof.arch.descriptor import Arch, FrameLayout
from ebpfprof.binary.plt import plt_section_at
from ebpfprof.binary.tables import Tables

if TYPE_CHECKING:
    from ebpfprof.unwind.analysis import FrameAnalyzer


class CodeMethod:
    """Addresses are link addresses, with the Thumb bit."""

    def __init__(self, arch: Arch, tables: Tables) -> None:
        self._arch = arch
        self._tables = tables

    def stub_layout(self, pc: int) -> FrameLayout | None:
        """Stubs follow no calling convention, so reading on from them would mislead."""
        elf = self._tables.elf
        if plt := plt_section_at(elf, pc):
            return self._arch.plt_frame(elf.read_at, plt.address, pc)
        return self._arch.in_sigreturn(elf.read_at, pc)

    def layout_at(self, address: int, is_interrupted: bool) -> FrameLayout | None:
        return self._analyzer.layout_at(address, is_interrupted) if self._analyzer else None

    @cached_property
    def _analyzer(self) -> "FrameAnalyzer | None":
        """Most recordings never need it, and are spared importing capstone."""
        try:
            instructions = import_module(f"ebpfprof.arch.instructions.{self._arch.decoder_module}")
            analysis = import_module("ebpfprof.unwind.analysis")
        except ImportError:  # capstone has no build for every CPU
            return None
        decoder, tables = instructions.decoder(self._arch.word_size), self._tables
        analyzer: FrameAnalyzer = analysis.FrameAnalyzer(
            decoder, tables.elf.read_at, tables.function_start
        )
        return analyzer
