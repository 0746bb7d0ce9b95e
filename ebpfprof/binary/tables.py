"""All that a file and its debug file say about its functions' frames, each read on first need."""

# Compiled with mypyc.

from array import array
from bisect import bisect_right
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from ebpfprof.binary.debug_files import DebugFiles, DebugSearch
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.exidx import Exidx, exidx
from ebpfprof.binary.frame_table import DebugFrame, Fde, debug_frame, eh_frame
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.binary.symbols import Symbols
from ebpfprof.fs import Origin

if TYPE_CHECKING:
    from ebpfprof.runtimes.go.pclntab_records import GoCode


class ElfTables:
    def __init__(self, elf: Elf, search: DebugSearch, origin: Origin | None) -> None:
        self.elf = elf
        self._search = search
        self.origin = origin
        self.eh_frame = eh_frame(elf)
        self.has_go = any(elf.section(name) for name in (".go.buildinfo", ".gopclntab"))
        self.go_fault = ""  # why `go` is None all the same
        self._last_address: int | None = None
        self._last_entry: Fde | None = None
        self._has_read_debug_frame = self._has_read_exidx = self._has_read_go = False
        self._debug_frame: DebugFrame | None = None
        self._exidx: Exidx | None = None
        self._go: GoCode | None = None
        self._function_bounds: tuple[array[int], array[int]] | None = None

    def close(self) -> None:
        """Debug files are open only while they are read, so this just lets go of the root."""
        self.origin = None

    def footprint(self) -> int:
        """Roughly, in bytes, of the unwind tables that have been read."""
        tables = (self.eh_frame, self._debug_frame, self._exidx)
        return sum(table.footprint() for table in tables if table)

    def debug_files(self, path: str = "") -> "closing[DebugFiles]":
        """Given the file's path, they tell the user of their faults."""
        return closing(DebugFiles(self.elf, self._search, self.origin, path))

    @property
    def debug_frame(self) -> DebugFrame | None:
        if not self._has_read_debug_frame:
            self._debug_frame = debug_frame(self.elf) or self._separate_debug_frame()
            self._has_read_debug_frame = True
        return self._debug_frame

    @property
    def exidx(self) -> Exidx | None:
        if not self._has_read_exidx:
            self._exidx = exidx(self.elf)
            self._has_read_exidx = True
        return self._exidx

    @property
    def go(self) -> "GoCode | None":
        if self.has_go and not self._has_read_go:
            from ebpfprof.runtimes.go.pclntab_records import go_code  # noqa: PLC0415

            try:
                self._go = go_code(self.elf)
            except BadFileError as error:
                self.go_fault = str(error)
            self._has_read_go = True
        return self._go

    def dwarf_entry(self, address: int) -> Fde | None:
        """Raises BadFileError if the entry is damaged."""
        if address != self._last_address:  # making one rule asks for it two or three times
            fde = self.eh_frame.find(address) if self.eh_frame else None
            if fde is None and (second := self.debug_frame):
                fde = second.find(address)
            self._last_address, self._last_entry = address, fde
        return self._last_entry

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

    @property
    def function_bounds(self) -> tuple["array[int]", "array[int]"]:
        """The starts in order, and their ends."""
        if self._function_bounds is None:
            bounds = []
            with self.debug_files() as debug_files, suppress(BadFileError):
                symbols = Symbols(self.elf, debug_files.debug_file(), debug_files, ParseBudget())
                bounds = sorted(symbols.function_bounds())
            starts, ends = [start for start, _ in bounds], [end for _, end in bounds]
            self._function_bounds = array("Q", starts), array("Q", ends)
        return self._function_bounds

    def _separate_debug_frame(self) -> DebugFrame | None:
        with self.debug_files() as debug_files:
            debug = debug_files.debug_file()
            return debug_frame(debug) if debug else None


Tables = ElfTables  # FORWARD  # noqa  # fmt: skip
