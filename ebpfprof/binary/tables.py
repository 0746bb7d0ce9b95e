"""All that a file and its debug file say about its functions' frames, each read on first need."""

from array import array
from bisect import bisect_right
from contextlib import closing, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from ebpfprof.binary.allowance import Allowance
from ebpfprof.binary.companions import Companions
from ebpfprof.binary.debug_file import DebugSearch
from ebpfprof.binary.debug_frame import DebugFrame, debug_frame
from ebpfprof.binary.eh_frame import eh_frame
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.exidx import Exidx, exidx
from ebpfprof.binary.frame_table import Fde
from ebpfprof.binary.symbols import Symbols
from ebpfprof.fs import Origin

if TYPE_CHECKING:
    from ebpfprof.binary.pclntab_records import GoCode


class Tables:
    def __init__(self, elf: Elf, search: DebugSearch, origin: Origin | None) -> None:
        self.elf = elf
        self._search = search
        self.origin = origin
        self.eh_frame = eh_frame(elf)
        self.has_go = any(elf.section(name) for name in (".go.buildinfo", ".gopclntab"))
        self.go_fault = ""  # why `go` is None all the same
        self._last_entry: tuple[int | None, Fde | None] = None, None

    def close(self) -> None:
        """Debug files are open only while they are read, so this just lets go of the root."""
        self.origin = None

    def footprint(self) -> int:
        """Roughly, in bytes, of the unwind tables that have been read."""
        tables = [vars(self).get(name) for name in ("eh_frame", "debug_frame", "exidx")]
        return sum(table.footprint() for table in tables if table)

    def companions(self, path: str = "") -> "closing[Companions]":
        """Given the file's path, they tell the user of their faults."""
        return closing(Companions(self.elf, self._search, self.origin, path))

    @cached_property
    def debug_frame(self) -> DebugFrame | None:
        if own := debug_frame(self.elf):
            return own
        with self.companions() as companions:
            debug = companions.debug_file()
            return debug_frame(debug) if debug else None

    @cached_property
    def exidx(self) -> Exidx | None:
        return exidx(self.elf)

    @cached_property
    def go(self) -> "GoCode | None":
        if not self.has_go:
            return None
        from ebpfprof.binary.pclntab_records import go_code  # noqa: PLC0415

        try:
            return go_code(self.elf)
        except BadFileError as error:
            self.go_fault = str(error)
            return None

    def dwarf_entry(self, address: int) -> Fde | None:
        """Raises BadFileError if the entry is damaged."""
        if address != self._last_entry[0]:  # making one rule asks for it two or three times
            fde = self.eh_frame.find(address) if self.eh_frame else None
            fde = fde or (self.debug_frame.find(address) if self.debug_frame else None)
            self._last_entry = address, fde
        return self._last_entry[1]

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
        bounds = []
        with self.companions() as companions, suppress(BadFileError):
            symbols = Symbols(self.elf, companions.debug_file(), companions, Allowance())
            bounds = sorted(symbols.function_bounds())
        return array("Q", [start for start, _ in bounds]), array("Q", [end for _, end in bounds])
