"""The tables that describe a file's functions, each read on first use."""

# Compiled with mypyc.

from array import array
from bisect import bisect_right
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, Protocol

from ebpfprof.arch.descriptor import Arch
from ebpfprof.binary.debug_files import DebugFiles, DebugSearch
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.exidx import Exidx, exidx
from ebpfprof.binary.frame_table import DebugFrame, Fde, debug_frame, eh_frame
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.binary.symbols import Symbols
from ebpfprof.fs import Origin


class RuntimeTable(Protocol):
    """A table that a language runtime keeps in a file, about its own code.

    Methods may raise BadFileError. `Any` is used for types of the layers above this one.
    """

    def covers(self, address: int) -> bool: ...

    def unwind_method(self, arch: Arch) -> Any:
        """An `unwind.methods.RuntimeMethod`, or None."""

    def frames_at(
        self, addresses: list[int], with_lines: bool, budget: ParseBudget
    ) -> dict[int, list[Any]]:
        """The `profile.model.Line`s, innermost first, of the sorted addresses that it covers."""


ReadRuntimeTable = Callable[[Elf], RuntimeTable | None]


class ElfTables:
    """The unwind tables and function bounds of a file, or of its debug file.

    The properties cache by hand, since mypyc's native classes do not support cached_property.
    """

    def __init__(
        self,
        elf: Elf,
        search: DebugSearch,
        origin: Origin | None,
        read_runtime_table: ReadRuntimeTable | None = None,
    ) -> None:
        self.elf = elf
        self.origin = origin
        self.eh_frame = eh_frame(elf)
        self._search = search
        self._read_runtime_table = read_runtime_table  # None once it has been called
        self._runtime_table: RuntimeTable | None = None
        self._last_address: int | None = None
        self._last_entry: Fde | None = None
        self._has_read_debug_frame = self._has_read_exidx = False
        self._debug_frame: DebugFrame | None = None
        self._exidx: Exidx | None = None
        self._function_bounds: tuple[array[int], array[int]] | None = None

    def close(self) -> None:
        """Releases the root. Debug files are open only while they are read."""
        self.origin = None

    def footprint(self) -> int:
        """The approximate memory use of the unwind tables read so far, in bytes."""
        tables = (self.eh_frame, self._debug_frame, self._exidx)
        return sum(table.footprint() for table in tables if table)

    def debug_files(self, path: str = "") -> "closing[DebugFiles]":
        """With a path, they warn of their problems under that name."""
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
    def runtime_table(self) -> RuntimeTable | None:
        if self._read_runtime_table is not None:
            self._runtime_table = self._read_runtime_table(self.elf)
            self._read_runtime_table = None
        return self._runtime_table

    def fde_at(self, address: int) -> Fde | None:
        """The FDE that covers an address. Raises BadFileError if it is damaged."""
        if address != self._last_address:  # making one rule looks it up two or three times
            fde = self.eh_frame.find(address) if self.eh_frame else None
            if fde is None and (second := self.debug_frame):
                fde = second.find(address)
            self._last_address, self._last_entry = address, fde
        return self._last_entry

    def fde_if_valid(self, address: int) -> Fde | None:
        """Like `fde_at`, but None if the FDE is damaged."""
        try:
            return self.fde_at(address)
        except BadFileError:
            return None

    def function_start(self, address: int) -> int | None:
        """According to the symbols. Both addresses may carry the Thumb bit."""
        starts, ends = self.function_bounds
        index = bisect_right(starts, address) - 1
        return starts[index] if index >= 0 and address < ends[index] else None

    @property
    def function_bounds(self) -> tuple["array[int]", "array[int]"]:
        """The sorted starts of the functions that have symbols, and their ends."""
        if self._function_bounds is None:
            bounds = []
            with self.debug_files() as debug_files, suppress(BadFileError):
                bounds = sorted(Symbols(debug_files).function_bounds())
            starts, ends = [start for start, _ in bounds], [end for _, end in bounds]
            self._function_bounds = array("Q", starts), array("Q", ends)
        return self._function_bounds

    def _separate_debug_frame(self) -> DebugFrame | None:
        with self.debug_files() as debug_files:
            debug = debug_files.debug_file()
            return debug_frame(debug) if debug else None
