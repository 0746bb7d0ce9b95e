"""The `code` method: frames from the instructions themselves."""

from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING

from ebpfprof.arch.descriptor import Arch, FrameLayout
from ebpfprof.arch.instructions.effects import Decoder, Flow
from ebpfprof.binary.plt import plt_section_at
from ebpfprof.binary.tables import Tables

if TYPE_CHECKING:
    from ebpfprof.unwind.analysis import FrameAnalyzer


class CodeMethod:
    """Addresses are link addresses, with the Thumb bit."""

    def __init__(self, arch: Arch, tables: Tables) -> None:
        self._arch = arch
        self._tables = tables
        # Go's code is vast and slow to read, and all but its leaves keep a frame record.
        is_go = tables.elf.section(".go.buildinfo") is not None
        self._is_left_to_frame_pointers = is_go and arch.go_keeps_frame_pointers

    def stub_layout(self, pc: int) -> FrameLayout | None:
        """Stubs follow no calling convention, so reading on from them would mislead."""
        elf = self._tables.elf
        if plt := plt_section_at(elf, pc):
            return self._arch.plt_frame(elf.read_at, plt.address, pc)
        return self._arch.in_sigreturn(elf.read_at, pc)

    def layout_at(self, address: int, is_interrupted: bool) -> FrameLayout | None:
        if self._is_left_to_frame_pointers or self._analyzer is None:
            return None
        return self._analyzer.layout_at(address, is_interrupted)

    def is_padding(self, address: int) -> bool:
        instruction = (
            self._decoder.decode(self._tables.elf.read_at, address) if self._decoder else None
        )
        return instruction is not None and instruction.flow is Flow.PADDING

    def return_addresses(self, start: int, end: int) -> list[int]:
        """By decoding straight on, which data among the instructions can lead astray."""
        found, address, read = [], start, self._tables.elf.read_at
        while self._decoder and address < end:
            instruction = self._decoder.decode(read, address)
            if instruction is None:
                break
            address = instruction.end
            if instruction.flow is Flow.CALL:
                found.append(address)
        return found

    @cached_property
    def _decoder(self) -> Decoder | None:
        """Most recordings never need it, and are spared importing capstone."""
        try:
            instructions = import_module(f"ebpfprof.arch.instructions.{self._arch.decoder_module}")
        except ImportError:  # capstone has no build for every CPU
            return None
        decoder: Decoder = instructions.decoder(self._arch.word_size)
        return decoder

    @cached_property
    def _analyzer(self) -> "FrameAnalyzer | None":
        from ebpfprof.unwind.analysis import FrameAnalyzer  # noqa: PLC0415

        decoder, tables = self._decoder, self._tables
        return (
            FrameAnalyzer(decoder, tables.elf.read_at, tables.function_start) if decoder else None
        )
