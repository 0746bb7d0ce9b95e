"""The DWARF sections of one file, each opened on first need."""

# Compiled with mypyc.

from collections.abc import Callable

from ebpfprof.binary.compression import debug_section
from ebpfprof.binary.content import Content
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.native import i64
from ebpfprof.symbolize.dwarf.reader import Reader


class Sections:
    def __init__(
        self,
        elf: Elf,
        parse_budget: ParseBudget,
        is_split: bool = False,
        find_supplement: Callable[[Elf], Elf | None] | None = None,
    ) -> None:
        self.elf = elf
        self.parse_budget = parse_budget
        self.is_split = is_split
        self._find_supplement = find_supplement
        self._supplement: Sections | None = None
        self._contents: dict[str, Content] = {}

    def content(self, name: str) -> Content:
        """`name` is what follows .debug_."""
        content = self._contents.get(name)
        if content is None:
            has_suffix = self.is_split and name != "cu_index"
            section = debug_section(self.elf, f"{name}.dwo" if has_suffix else name)
            content = self._contents[name] = Content(self.elf, section, self.parse_budget)
        return content

    def reader(self, name: str, position: i64) -> Reader:
        return Reader(self.content(name), position)

    def supplement(self) -> "Sections | None":
        find, self._find_supplement = self._find_supplement, None
        elf = find(self.elf) if find is not None else None
        if elf is not None:
            self._supplement = Sections(elf, self.parse_budget)
        return self._supplement

    def close(self) -> None:
        while self._contents:
            self._contents.popitem()[1].close()
        if self._supplement:
            self._supplement.close()
