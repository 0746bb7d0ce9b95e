"""Places in code that stacks pass through, each with its rule, made on first use."""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from ebpfprof.arch.descriptor import Arch
from ebpfprof.int_map import IntMap
from ebpfprof.native import i32, i64
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace, CodeMapping
from ebpfprof.profile.model import Location
from ebpfprof.unwind.methods import MethodFailures, RuleFinder
from ebpfprof.unwind.outcome import MissingFrames, Outcome
from ebpfprof.unwind.rule import Rule, ending_rule

# _start is a few instructions, and often has no table entry to tell where it ends.
_ENTRY_CODE_BYTES: Final = 128
_ENTRY_FRAME_BYTES: Final = 32  # what it may push


class Site:
    """Shared by all processes that map the image. `address` is a link address inside the
    instruction: the interrupted PC itself, or the byte before a return address.
    """

    def __init__(self, number: i32, image: Image | None, address: int, rule: Rule) -> None:
        # What each sample touches comes first, to share a cache line.
        self.number = number
        self.is_entry_code = False
        self.rule = rule
        self.image = image
        self.steps: i64 = 0  # how often the rule has led to a caller
        self.last_caller: Site | None = None
        self.offset: i64 = -1  # of a return address, in the file
        self.address = address
        self.refusals: MethodFailures | None = None
        self.failure: Outcome | None = None  # why the rule, a guess, last led nowhere
        # Found out on need, for an interrupted PC and for a return address:
        self.may_be_newborn: bool | None = None
        self.is_believable: bool | None = None
        # For those that a runtime has made and named, and which are numbered when they are used:
        self.location: Location | None = None
        self.generation: i64 = -1  # in which the number holds
        self.is_provisional = False  # so its location may yet be replaced, and is its own
        self.gap: MissingFrames | None = None  # if it stands for what the runtime could not read

    def is_entry_frame(self, initial_sp: i64, sp: i64) -> bool:
        return self.is_entry_code and -8 <= initial_sp - sp <= _ENTRY_FRAME_BYTES


_RETIRED: Final = Site(-1, None, 0, ending_rule(Outcome.BAD_PC))


class SiteTable:
    """Numbers the sites of all images, so that a stack is a short string of numbers."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self._unmapped: dict[int, Site] = {}
        self._named: dict[tuple[object, ...], Site] = {}
        self._generation: i64 = 0
        self._free: list[int] = []  # numbers, the lowest last

    def add(self, image: Image | None, address: int, rule: Rule) -> Site:
        if self._free:
            number = self._free.pop()
            site = self.sites[number] = Site(number, image, address, rule)
        else:
            site = Site(len(self.sites), image, address, rule)
            self.sites.append(site)
        return site

    def enter(self, site: Site) -> None:
        """Numbers a runtime's site. Those that read alike share a number, in whichever process."""
        location = site.location
        if location is None:
            return
        if site.generation != self._generation:
            inlined = [(line.function, line.number) for line in location.inlined]
            key: tuple[object, ...] = (location.mapping, location.function, location.line, *inlined)
            if site.is_provisional:
                key = (site,)
            shared = self._named.get(key)
            if shared is None:
                shared = self._named[key] = self.add(None, 0, site.rule)
                shared.location = location
                if site.is_provisional:
                    self._named[key] = self.sites[shared.number] = site
            site.number, site.generation = shared.number, self._generation
        self.sites[site.number].steps += 1

    def without_image(self) -> list[Site]:
        return [*self._unmapped.values(), *self._named.values()]

    def images(self) -> set[Image]:
        return {site.image for site in self.sites if site.image is not None}

    def keep_only(self, numbers: set[int]) -> None:
        """No stack may hold any other number, since those are given out again."""
        self._unmapped = {k: s for k, s in self._unmapped.items() if int(s.number) in numbers}
        self._named = {k: site for k, site in self._named.items() if int(site.number) in numbers}
        self._generation += 1
        del self.sites[max(numbers, default=-1) + 1 :]
        self._free = [n for n in range(len(self.sites) - 1, -1, -1) if n not in numbers]
        for number in self._free:
            self.sites[number] = _RETIRED
        for site in self.sites:
            site.last_caller = None

    def retire(self, sites: list[Site]) -> None:
        """Their numbers stay taken, since counted stacks hold them."""
        for site in sites:
            self.sites[site.number] = _RETIRED
            site.last_caller = None

    def unmapped(self, pc: int) -> Site:
        if pc not in self._unmapped:
            self._unmapped[pc] = self.add(None, pc, ending_rule(Outcome.BAD_PC))
        return self._unmapped[pc]


class ImageSites:
    """One image's sites by file offset, which may carry the Thumb bit."""

    def __init__(self, image: Image, arch: Arch, methods: RuleFinder, table: SiteTable) -> None:
        self.image = image
        self._arch = arch
        self._flag_mask: i64 = arch.instruction_set_mask
        self._sp: i64 = arch.sp
        self._return_register: i64 = arch.return_register
        self._frame_pointer: i64 = arch.frame_records[0][0].base
        self._methods = methods
        self.has_go = methods.go is not None
        self._table = table
        self._interrupted: IntMap[Site] = IntMap()
        self._returns: IntMap[Site] = IntMap()
        self._second_opinions: dict[Site, Rule | None] = {}

    def all(self) -> list[Site]:
        return [*self._interrupted.values(), *self._returns.values()]

    def keep_only(self, numbers: set[int]) -> None:
        self._interrupted = self._interrupted.only(lambda site: int(site.number) in numbers)
        self._returns = self._returns.only(lambda site: int(site.number) in numbers)
        self._second_opinions.clear()

    def interrupted_at(self, offset: i64) -> Site:
        site = self._interrupted.get(offset)
        if site is None:
            site = self._at_pc(offset)
            self._interrupted.put(offset, site)
        return site

    def caller_of(self, callee: Site, offset: i64) -> Site:
        """The site of a return address. Most are the same as the last time."""
        site = callee.last_caller
        if site is not None and site.offset == offset and site.image is self.image:
            return site
        site = self._returns.get(offset)
        if site is None:
            site = self._at_return_address(offset)
            self._returns.put(offset, site)
        callee.last_caller = site
        return site

    def ruled_by(
        self, rule_at: Callable[[int, bool], Rule], offset: i64, is_interrupted: bool
    ) -> Site:
        """For a runtime's code in a file. `rule_at` takes the link address of the PC."""
        sites = self._interrupted if is_interrupted else self._returns
        site = sites.get(offset)
        if site is None or site.refusals:  # which was made before the runtime was known
            pc = self.image.address_of(offset)
            rule = rule_at(pc, is_interrupted)
            site = site or self._add(pc if is_interrupted else pc - 1, rule, {})
            sites.put(offset, site)
            site.rule, site.refusals = rule, None
            site.offset = -1 if is_interrupted else offset
        return site

    def second_opinion(self, site: Site, offset: i64) -> Rule | None:
        """What the code says of a leaf whose table has led to no caller."""
        if site.rule.method == "go":
            return None
        if site.rule.method != "dwarf" and site.rule.ending is not Outcome.COMPLETE:
            return None
        if site not in self._second_opinions:
            pc = site.address | int(offset & self._flag_mask)
            self._second_opinions[site] = self._methods.second_opinion(site.rule, pc)
        return self._second_opinions[site]

    def may_be_newborn(self, site: Site) -> bool:
        """Whether a thread can be interrupted there before it has any caller."""
        if site.may_be_newborn is None:
            is_native = site.image is self.image
            site.may_be_newborn = is_native and self._methods.may_be_newborn(site.address)
        return site.may_be_newborn

    def is_believable(self, site: Site) -> bool:
        """Whether a guess may lead here: only behind a call, where we can read the code."""
        if site.is_believable is None:
            elf, address = self.image.elf, site.address + 1 | int(site.offset & self._flag_mask)
            site.is_believable = elf is None or self._arch.follows_call(elf.read_at, address)
        return site.is_believable

    def _at_pc(self, offset: i64) -> Site:
        flag = offset & self._flag_mask
        refusals: MethodFailures = {}
        pc = self.image.address_of(offset - flag)
        return self._add(pc, self._methods.at_pc(pc, flag, refusals), refusals)

    def _at_return_address(self, offset: i64) -> Site:
        flag = offset & self._flag_mask
        refusals: MethodFailures = {}
        address = self.image.address_of(offset - flag - 1) + 1  # it may end its segment
        rule, is_trampoline = self._methods.at_return_address(address, flag, refusals)
        site = self._add(address if is_trampoline else address - 1, rule, refusals)
        site.offset = offset
        if is_trampoline:
            site.is_believable = True
        return site

    def _add(self, address: int, rule: Rule, refusals: MethodFailures) -> Site:
        site, elf = self._table.add(self.image, address, rule), self.image.elf
        site.refusals = refusals or None
        if rule.return_register == self._return_register:
            rule.mark_if_plain(self._sp, self._frame_pointer)
        if elf is not None and elf.entry:
            entry = elf.entry & ~int(self._flag_mask)
            site.is_entry_code = 0 <= address - entry < _ENTRY_CODE_BYTES
        return site


# MERGED: The sites of every image, for one CPU.


class RuleCache:
    def __init__(self, arch: Arch, methods: frozenset[str], table: SiteTable) -> None:
        self._arch = arch
        self._methods = methods
        self._table = table
        self._by_image: dict[Image, ImageSites] = {}

    def sites_in(self, space: AddressSpace, mapping: CodeMapping) -> ImageSites:
        image = space.image_of(mapping)
        sites = self._by_image.get(image)
        if sites is None:
            methods = RuleFinder(image, self._arch, self._methods)
            sites = self._by_image[image] = ImageSites(image, self._arch, methods, self._table)
        return sites

    def forget(self, image: Image) -> list[Site]:
        sites = self._by_image.pop(image, None)
        return sites.all() if sites else []

    def keep_only(self, numbers: set[int]) -> None:
        for sites in self._by_image.values():
            sites.keep_only(numbers)
