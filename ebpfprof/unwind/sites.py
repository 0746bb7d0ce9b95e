"""Places in code that stacks pass through, each with its rule, made on first use."""

from typing import Final

from ebpfprof.arch.descriptor import Arch
from ebpfprof.native import i32, i64
from ebpfprof.process.images import Image
from ebpfprof.unwind import code
from ebpfprof.unwind.dwarf import DwarfMethod
from ebpfprof.unwind.fp import frame_pointer_rule
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import Rule, ending_rule

# _start is a few instructions, and the loader's has no table entry to tell where it ends.
_ENTRY_CODE_BYTES: Final = 128


class Site:
    """Shared by all processes that map the image. `address` is a link address inside the
    instruction: the interrupted PC itself, or the byte before a return address.
    """

    def __init__(self, number: i32, image: Image | None, address: int, rule: Rule) -> None:
        self.number = number
        self.image = image
        self.address = address
        self.rule = rule
        self.offset: i64 = -1  # in the file, if this is a return address
        self.last_caller: Site | None = None
        self.is_believable: bool | None = None  # as a return address; found out on need

    def is_entry_code(self) -> bool:
        elf = self.image.elf if self.image else None
        return elf is not None and 0 <= self.address - elf.entry < _ENTRY_CODE_BYTES


class SiteTable:
    """Numbers the sites of all images, so that a stack is a short string of numbers."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self._unmapped: dict[int, Site] = {}

    def add(self, image: Image | None, address: int, rule: Rule) -> Site:
        self.sites.append(Site(len(self.sites), image, address, rule))
        return self.sites[-1]

    def unmapped(self, pc: int) -> Site:
        if pc not in self._unmapped:
            self._unmapped[pc] = self.add(None, pc, ending_rule("", Outcome.BAD_PC))
        return self._unmapped[pc]


class ImageSites:
    """One image's sites by file offset. This is where the methods are put in order."""

    def __init__(self, image: Image, arch: Arch, dwarf: DwarfMethod, table: SiteTable) -> None:
        self._image = image
        self._arch = arch
        self._dwarf = dwarf
        self._table = table
        self._interrupted: dict[int, Site] = {}
        self._returns: dict[int, Site] = {}

    def interrupted_at(self, offset: i64) -> Site:
        site = self._interrupted.get(offset)
        if site is None:
            site = self._interrupted[offset] = self._at_pc(offset)
        return site

    def caller_of(self, callee: Site, offset: i64) -> Site:
        """The site of a return address. Most are the same as the last time."""
        site = callee.last_caller
        if site is not None and site.offset == offset and site.image is self._image:
            return site
        site = self._returns.get(offset)
        if site is None:
            site = self._returns[offset] = self._at_return_address(offset)
            site.offset = offset
        callee.last_caller = site
        return site

    def is_believable(self, site: Site) -> bool:
        """Whether a guess may lead here: only behind a call, where we can read the code."""
        if site.is_believable is None:
            elf = self._image.elf
            site.is_believable = elf is None or self._arch.follows_call(
                elf.read_at, site.address + 1
            )
        return site.is_believable

    def _at_pc(self, offset: int) -> Site:
        elf, pc = self._image.elf, self._image.address_of(offset)
        rule = self._from_tables(pc)
        if rule is None and elf is not None:
            rule = code.interrupted_rule(self._arch, elf, pc)
        return self._table.add(self._image, pc, rule or self._guess())

    def _at_return_address(self, offset: int) -> Site:
        # A call can be a function's last instruction, so what counts is the byte before.
        elf, call = self._image.elf, self._image.address_of(offset - 1)
        rule, trampoline = self._from_tables(call), None
        # No call precedes a trampoline, so there that byte may well be another function's.
        if elf and (
            rule is None or rule.is_signal_frame or not self._has_same_entry(call, call + 1)
        ):
            trampoline = code.trampoline_rule(self._arch, elf, call + 1)
        rule = trampoline or rule or self._guess()
        if trampoline is None and not rule.is_signal_frame:
            return self._table.add(self._image, call, rule)
        site = self._table.add(self._image, call + 1, rule)
        site.is_believable = True
        return site

    def _from_tables(self, address: int) -> Rule | None:
        table = self._image.eh_frame
        return self._dwarf.rule_at(table, address) if table else None

    def _has_same_entry(self, address: int, next_address: int) -> bool:
        fde = self._image.entry_at(address)
        return fde is not None and next_address < fde.end

    def _guess(self) -> Rule:
        table = self._image.eh_frame
        if self._image.is_unreadable:
            return ending_rule("", Outcome.FILE_UNREADABLE)
        has_table = table is not None and table.exists
        return frame_pointer_rule(self._arch, Outcome.NO_ENTRY if has_table else Outcome.NO_TABLE)
