"""Finds the module, the function and the line of an address in the JIT's code.

Distributions strip the symbols of the VM's tables, so those are found by their shapes.
"""

import re
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from struct import iter_unpack, unpack_from

from ebpfprof.binary.elf import Elf
from ebpfprof.events import SPAN
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.beam.atoms import Atoms, function_name, is_atom
from ebpfprof.runtimes.context import RuntimeContext, is_readable

Read = Callable[[int, int], bytes]
FunctionName = tuple[str, str, int]  # its module, name and arity

FUNCTION_HEAD_BYTES = 40  # ends with its module, name and arity; its instructions follow

_CODE_INDEXES, _RANGES_BYTES = 3, 32  # the VM has a list of modules for each code index
_MIN_MODULES = 8  # more than that are built in
_MAX_MODULES = 1 << 17
_MAX_FUNCTIONS = 1 << 18
_MAX_MODULE_BYTES = 1 << 28
_MAX_CACHED_MODULES = 4096
_MAX_STALE_STARTS = 8
_HEADER_WORDS = 32  # at most, before the table of functions
_LINE_TABLE_WORD = 9
_MAX_LINES = 1 << 16  # of one function
_MAX_PATH_CHARACTERS = 1024
_SPANS_PER_READ = 1024
_MAX_DATA_BYTES = 8 << 20
_ATOM_TABLE_NAME = b"atom_tab\0"
_ATOM_TABLE_WORDS = 16


class VmData:
    """What a beam.smp says about itself. Addresses are link addresses."""

    def __init__(self, elf: Elf) -> None:
        sections = [each for each in map(elf.section, (".rodata", ".data")) if each]
        texts = [elf.read(each.offset, min(each.size, _MAX_DATA_BYTES)) for each in sections]
        banner = re.search(rb"(Erlang/OTP \d+)%s \[erts-[^\0]*", b"".join(texts))
        self.name = banner[1].decode() if banner else "Erlang"
        self.has_jit = banner is None or b"[jit" in banner[0]
        self.table_names = [
            section.address + found.start()
            for section, text in zip(sections, texts, strict=True)
            for found in re.finditer(_ATOM_TABLE_NAME, text)
        ][:4]
        zeroed = [(each.address, each.size) for each in elf.sections if each.name == ".bss"]
        self.variables = zeroed[0] if zeroed else (0, 0)


class Module:
    """One version of a module. The lines of a function are read when it is first sampled."""

    def __init__(
        self,
        read: Read,
        names: list[FunctionName | None],
        start: int,
        header: list[int],
        bounds: list[int],
    ) -> None:
        self.start = start
        self.bounds = bounds  # the start of each function, and the end of the last
        self._read = read
        self._names = names
        self._line_table = header[_LINE_TABLE_WORD]
        self._functions: dict[int, tuple[Function, list[int], list[int]]] = {}
        self._files: dict[int, str] = {}
        # The header's last pointer into the module leads to its MD5 sum.
        inside = [word for word in header if 0 < word - start < _MAX_MODULE_BYTES]
        self.identity_spans = [(start, 8 * len(header)), *[(word, 16) for word in inside[-1:]]]
        self.identity = b"".join([read(*span) for span in self.identity_spans])

    def index_of(self, address: int) -> int:
        """Of the function that contains the address, or -1."""
        index = bisect_right(self.bounds, address) - 1
        return index if index < len(self.bounds) - 1 else -1

    def line_at(self, address: int, with_lines: bool) -> Line | None:
        index = self.index_of(address)
        known = self._functions.get(index) or self._read_function(index, with_lines)
        if known is None:
            return None
        self._functions[index] = function, starts, locations = known
        # Code before the first line's mark belongs to the function's head.
        position = max(bisect_right(starts, address) - 1, 0)
        location = locations[position] if locations else 0
        if not location:
            return Line(function, 0)
        return Line(function._replace(file=self._file(location >> 24)), location & 0xFFFFFF)

    def _read_function(
        self, index: int, with_lines: bool
    ) -> tuple[Function, list[int], list[int]] | None:
        name = self._names[index] if index >= 0 else None
        if name is None:
            return None
        full_name = function_name(*name)
        starts, locations = self._lines_of(index) if with_lines else ([], [])
        file = self._file(locations[0] >> 24) if locations and locations[0] else ""
        return Function(full_name, full_name, file), starts, locations

    def _lines_of(self, index: int) -> tuple[list[int], list[int]]:
        table = self._read(self._line_table, 32)
        span = self._read(self._line_table + 24 + 8 * index, 16) if table else b""
        if not span:
            return [], []
        size, all_locations, first = unpack_from("<8xi4xQQ", table)
        low, high = unpack_from("<QQ", span)
        count = (high - low) // 8
        if size not in (2, 4) or not (first <= low and 0 < count <= _MAX_LINES):
            return [], []
        starts = _words(self._read(low, 8 * count))
        data = self._read(all_locations + (low - first) // 8 * size, count * size)
        locations = [each for (each,) in iter_unpack("<H" if size == 2 else "<I", data)]
        return (starts, locations) if len(starts) == len(locations) else ([], [])

    def _file(self, number: int) -> str:
        if number not in self._files:
            names = _words(self._read(self._line_table, 8))
            term = _words(self._read(names[0] + 8 * number, 8)) if names else []
            self._files[number] = self._string(term[0]) if term else ""
        return self._files[number]

    def _string(self, term: int) -> str:
        """A list of characters. Its cells are adjacent, so they are read a block at a time."""
        characters: list[str] = []
        block_start, block = -1, b""
        while term % 4 == 1 and len(characters) < _MAX_PATH_CHARACTERS:
            cell = term & ~7
            if not block_start <= cell <= block_start + len(block) - 16:
                block_start = cell & -512
                block = self._read(block_start, 528) or self._read(block_start, 512)
                if cell + 16 > block_start + len(block):
                    return ""
            head, term = unpack_from("<QQ", block, cell - block_start)
            if head % 16 != 15 or not 0 < head >> 4 < 0xD800:
                return ""
            characters.append(chr(head >> 4))
        return "".join(characters)


class Modules:
    """The modules of one VM. It reads them some time after the sample."""

    def __init__(self, context: RuntimeContext, pid: int, bias: int, data: VmData) -> None:
        self.changed: list[tuple[int, int]] = []  # code that was replaced during the last samples
        self._context = context
        self._pid = pid
        self._bias = bias
        self._data = data
        self._atoms: Atoms | None = None
        self._ranges = 0  # the address of the VM's lists
        self._starts: list[int] = []
        self._by_start: dict[int, Module] = {}
        self._not_modules: set[int] = set()
        self._may_read_lists = True

    def are_found(self) -> bool:
        """Whether the VM's tables are known. They are empty while it starts."""
        if self._atoms is None and self._may_read_lists:
            self._may_read_lists = False
            address, size = self._data.variables
            variables = self._read(address + self._bias & ~7, min(size, _MAX_DATA_BYTES) & ~7)
            self._ranges = self._find_ranges(variables, address + self._bias & ~7)
            self._atoms = self._find_atoms(variables) if self._ranges else None
            self._may_read_lists = self._atoms is not None
        return self._atoms is not None

    def check_for_changes(self) -> None:
        """Call it once for the samples that are read together. It sets `changed`."""
        self._may_read_lists, self.changed = True, []
        modules = list(self._by_start.values())
        parts = iter(self._read_all([span for each in modules for span in each.identity_spans]))
        for module in modules:
            identity = [next(parts) for _ in module.identity_spans]
            if all(identity) and b"".join(identity) != module.identity:  # else the VM has ended
                self._drop(module)

    def module_at(self, address: int) -> Module | None:
        module = self._listed_at(address)
        if module is None and self._may_read_lists and self.are_found():
            self._read_lists()
            module = self._listed_at(address)
        return module

    def lowest_start(self, above: int) -> int:
        """0 if no module lies above that address."""
        index = bisect_right(self._starts, above)
        return self._starts[index] if index < len(self._starts) else 0

    def _listed_at(self, address: int) -> Module | None:
        """The lists that are not in use still have purged modules, whose headers may be gone."""
        last = bisect_right(self._starts, address)
        for start in reversed(self._starts[max(0, last - _MAX_STALE_STARTS) : last]):
            module = self._by_start.get(start) or self._read_module(start)
            if module is not None:
                return module if module.index_of(address) >= 0 else None
        return None

    def _read_lists(self) -> None:
        self._may_read_lists = False
        starts: set[int] = set()
        lists = self._read(self._ranges, _CODE_INDEXES * _RANGES_BYTES)
        for address, count in iter_unpack("<QQ16x", lists):
            rows = self._read(address, 16 * count) if count <= _MAX_MODULES else b""
            starts.update([start for start, end in iter_unpack("<QQ", rows) if start < end])
        if starts:
            self._starts, self._not_modules = sorted(starts), set()

    def _read_module(self, start: int) -> Module | None:
        if start in self._not_modules or self._atoms is None:
            return None
        self._not_modules.add(start)
        header = _words(self._read(start, 8 * _HEADER_WORDS))
        count = header[0] if header else 0
        for index in (
            range(_LINE_TABLE_WORD + 1, len(header)) if 0 < count <= _MAX_FUNCTIONS else ()
        ):
            # The code follows the table, whose place differs between releases.
            if 0 <= header[index] - (start + 8 * (index + count + 1)) < 4096:
                bounds = _words(self._read(start + 8 * index, 8 * (count + 1)))
                if self._are_functions(bounds):
                    if len(self._by_start) == _MAX_CACHED_MODULES:
                        self._drop(next(iter(self._by_start.values())))
                    self._not_modules.remove(start)
                    names = self._names_of(bounds[:-1], self._atoms)
                    module = Module(self._read, names, start, header[:index], bounds)
                    self._by_start[start] = module
                    return module
        return None

    def _names_of(self, starts: list[int], atoms: Atoms) -> list[FunctionName | None]:
        """All at once, since the VM may have ended when a function is first sampled."""
        heads = self._read_all([(start + 16, FUNCTION_HEAD_BYTES - 16) for start in starts])
        rows = [unpack_from("<QQB", head) if head else (0, 0, 0) for head in heads]
        modules, names = (atoms.names([row[column] for row in rows]) for column in (0, 1))
        return [
            (module, name, row[2]) if module and name else None
            for module, name, row in zip(modules, names, rows, strict=True)
        ]

    def _are_functions(self, bounds: list[int]) -> bool:
        if not bounds or bounds != sorted(bounds) or bounds[-1] - bounds[0] > _MAX_MODULE_BYTES:
            return False
        head = _words(self._read(bounds[0], FUNCTION_HEAD_BYTES))
        return bool(head) and is_atom(head[2]) and is_atom(head[3])

    def _drop(self, module: Module) -> None:
        del self._by_start[module.start]
        self.changed.append((module.start, module.bounds[-1]))
        self._context.report_change()

    def _find_ranges(self, variables: bytes, address: int) -> int:
        """Each list has its array, its length, its capacity and a pointer into the array.

        At first only one is in use, and later any one may be half written.
        """
        used = rb"(?!\0{4}).{6}\0\0" + 2 * rb"..[\0\1]\0{5}" + rb".{6}\0\0"
        pattern = rb"(?=%s(?:%s|\0{32}){%d})" % (used, used, _CODE_INDEXES - 1)
        for match in re.finditer(pattern, variables, re.DOTALL):
            at = match.start()
            lists = iter_unpack("<4Q", variables[at : at + _CODE_INDEXES * _RANGES_BYTES])
            if at % 8 == 0 and any(self._is_list_of_modules(*each) for each in lists):
                return address + at
        return 0

    def _is_list_of_modules(self, array: int, count: int, capacity: int, middle: int) -> bool:
        if not (_MIN_MODULES <= count <= capacity and 0 <= middle - array < 16 * count):
            return False
        bounds = _words(self._read(array, 16 * count))
        return bool(bounds) and bounds[0] > 0 and bounds == sorted(bounds)

    def _find_atoms(self, variables: bytes) -> Atoms | None:
        """The table has a pointer to its own name, and its segments are soon after that."""
        for name in self._data.table_names:
            at = variables.find((name + self._bias & (1 << 64) - 1).to_bytes(8, "little"))
            following = (
                variables[at : at + 8 * _ATOM_TABLE_WORDS] if at >= 0 and at % 8 == 0 else b""
            )
            for segments in _words(following):
                for has_binaries in (False, True) if segments >> 16 else ():
                    atoms = Atoms(self._read_all, segments, has_binaries)
                    if atoms.is_valid():
                        return atoms
        return None

    def _read_all(self, spans: list[tuple[int, int]]) -> list[bytes]:
        parts: list[bytes] = []
        for at in range(0, len(spans), _SPANS_PER_READ):
            some, data = spans[at : at + _SPANS_PER_READ], b""
            if all(is_readable(*span) for span in some):
                data = self._context.reread(self._pid, b"".join([SPAN.pack(*s) for s in some]))
            ends = accumulate([size for _, size in some])
            for (address, size), end in zip(some, ends, strict=True):
                parts.append(data[end - size : end] if data else self._read(address, size))
        return parts

    def _read(self, address: int, size: int) -> bytes:
        return self._context.read(self._pid, address, size)


def _words(data: bytes) -> list[int]:
    return [word for (word,) in iter_unpack("<Q", data)]
