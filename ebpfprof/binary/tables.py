"""All that a file and its debug file say about its functions' frames, each read on first need."""

from array import array
from bisect import bisect_right
from functools import cached_property

from ebpfprof.binary.debug_file import DebugSearch, debug_file
from ebpfprof.binary.debug_frame import DebugFrame, debug_frame
from ebpfprof.binary.eh_frame import eh_frame
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.exidx import Exidx, exidx
from ebpfprof.binary.frame_table import Fde
from ebpfprof.binary.symtab import best_symbol_table
from ebpfprof.fs import Origin


class Tables:
    def __init__(self, elf: Elf, search: DebugSearch, origin: Origin | None) -> None:
        self.elf = elf
        self.debug_dirs = search.dirs
        self.origin = origin
        self.eh_frame = eh_frame(elf)

    def close(self) -> None:
        """All that it has opened itself."""
        self.origin = None

    @cached_property
    def debug_frame(self) -> DebugFrame | None:
        with debug_file(self.elf.build_id, self.debug_dirs) as debug:
            return debug_frame(self.elf) or (debug_frame(debug) if debug else None)

    @cached_property
    def exidx(self) -> Exidx | None:
        return exidx(self.elf)

    def dwarf_entry(self, address: int) -> Fde | None:
        """Raises BadFileError if the entry is damaged."""
        fde = self.eh_frame.find(address) if self.eh_frame else None
        return fde or (self.debug_frame.find(address) if self.debug_frame else None)

    def sound_dwarf_entry(self, address: int) -> Fde | None:
        """For those who want only the function's bounds."""
        try:
            return self.dwarf_entry(address)
        except BadFileError:
            return None

    def function_start(self, address: int) -> int | None:
        """By the symbols. Both addresses may carry the Thumb bit."""
        starts, ends = self.function_bounds
        index = bisect_right(starts, address) - 1
        return starts[index] if index >= 0 and address < ends[index] else None

    @cached_property
    def function_bounds(self) -> tuple["array[int]", "array[int]"]:
        """The starts in order, and their ends."""
        with debug_file(self.elf.build_id, self.debug_dirs) as debug:
            table = best_symbol_table(self.elf, debug)
            bounds = sorted(table.function_bounds()) if table else []
        return array("Q", [start for start, _ in bounds]), array("Q", [end for _, end in bounds])
