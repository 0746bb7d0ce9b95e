"""Sites: the code addresses that stacks pass through, each interned with its rule on first use."""

# Compiled with mypyc.

from collections.abc import Callable
from typing import Final

from ebpfprof.arch.descriptor import Arch, FrameLayout
from ebpfprof.int_map import IntMap, with_room
from ebpfprof.native import i32, i64, vec
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace, CodeMapping
from ebpfprof.profile.model import Location
from ebpfprof.unwind.methods import PLANTED, MethodFailures, RuleFinder
from ebpfprof.unwind.outcome import MissingFrames, Outcome
from ebpfprof.unwind.rule import Rule, ending_rule

# _start is a few instructions, and often has no FDE that shows where it ends.
_ENTRY_CODE_BYTES: Final = 128
_ENTRY_FRAME_BYTES: Final = 32  # what _start may push
_MAX_CHECKED_WORDS: Final = 1 << 14
_HASH_MASK: Final = (1 << 50) - 1  # keeps products within a machine word


class Site:
    """A code address, shared by all processes that map the image.

    `address` is a link address inside the instruction: an interrupted PC itself, or the byte
    before a return address.
    """

    def __init__(self, number: i32, image: Image | None, address: int, rule: Rule) -> None:
        # The fields that every walk uses come first, to share a cache line.
        self.number = number
        self.generation: i32 = -1  # for a runtime's site: of the SiteTable that has numbered it
        self.is_entry_code = False
        self.is_provisional = False  # its location may still change, so it is not shared
        self.missing: MissingFrames | None = None  # if it replaces frames that could not be read
        self.rule = rule
        self.image = image
        self.last_caller: Site | None = None
        self.offset: i64 = -1  # of a return address, in the file
        self.address = address
        self.method_failures: MethodFailures | None = None
        self.failure: Outcome | None = None  # why the rule, a guess, last failed
        # Computed on demand, for an interrupted PC and for a return address respectively.
        self.follows_clone: bool | None = None
        self.follows_call: bool | None = None
        # For sites that a runtime has made and named. They get their numbers in `intern`.
        self.location: Location | None = None

    def is_entry_frame(self, initial_sp: i64, sp: i64) -> bool:
        return self.is_entry_code and -8 <= initial_sp - sp <= _ENTRY_FRAME_BYTES


_RETIRED: Final = Site(-1, None, 0, ending_rule(Outcome.BAD_PC))


class SiteTable:
    """Numbers the sites of all images, so that a stack trace is a short string of numbers."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.steps = vec[i64]()  # by number: how often the site has led to a caller
        self._unmapped: dict[int, Site] = {}
        self._runtime_sites: dict[int, Site] = {}  # by hash, with linear probing
        self._generation: i32 = 0
        self._free: list[int] = []  # numbers, the lowest last

    def add(self, image: Image | None, address: int, rule: Rule) -> Site:
        return self._number(Site(-1, image, address, rule))

    def intern(self, site: Site) -> None:
        """Numbers a runtime's site. Sites with equal names share a number, across processes."""
        if site.generation != self._generation and site.location is not None:
            shared = self._shared_site(site, site.location)
            site.number, site.location = shared.number, shared.location
            site.generation = self._generation

    def _shared_site(self, site: Site, location: Location) -> Site:
        key = id(site) if site.is_provisional else _hash_of(location)
        while (other := self._runtime_sites.get(key)) is not None:
            may_share = not (site.is_provisional or other.is_provisional)
            if other is site or (may_share and _has_same_lines(location, other.location)):
                return other
            key += 1
        self._runtime_sites[key] = self._number(site)
        return site

    def _number(self, site: Site) -> Site:
        if self._free:
            site.number = self._free.pop()
            self.sites[site.number] = site
        else:
            site.number = len(self.sites)
            self.sites.append(site)
            self.steps = with_room(self.steps, len(self.sites))
        self.steps[i64(site.number)] = 0
        return site

    def without_image(self) -> list[Site]:
        return [*self._unmapped.values(), *self._runtime_sites.values()]

    def images(self) -> set[Image]:
        return {site.image for site in self.sites if site.image is not None}

    def keep_only(self, numbers: set[int]) -> None:
        """No stack trace may contain any other number, since those are reused."""
        self._unmapped = {k: s for k, s in self._unmapped.items() if int(s.number) in numbers}
        self._runtime_sites = {
            k: site for k, site in self._runtime_sites.items() if int(site.number) in numbers
        }
        self._generation += 1
        for site in self._runtime_sites.values():
            site.generation = self._generation
        del self.sites[max(numbers, default=-1) + 1 :]
        self._free = [n for n in range(len(self.sites) - 1, -1, -1) if n not in numbers]
        for number in self._free:
            self.sites[number] = _RETIRED
        for site in self.sites:
            site.last_caller = None

    def retire(self, sites: list[Site]) -> None:
        """Frees the sites, but not their numbers, which counted stack traces contain."""
        for site in sites:
            self.sites[site.number] = _RETIRED
            site.last_caller = None

    def unmapped(self, pc: int) -> Site:
        if pc not in self._unmapped:
            self._unmapped[pc] = self.add(None, pc, ending_rule(Outcome.BAD_PC))
        return self._unmapped[pc]


def _hash_of(location: Location) -> int:
    """A tuple of all the lines would take more memory than the location itself."""
    result = (hash(location.function) & _HASH_MASK) + location.line
    for line in location.inlined:
        name = line.function.system_name or line.function.name
        result = 1021 * (result & _HASH_MASK) + (hash(name) & _HASH_MASK) + line.number
    return result


def _has_same_lines(one: Location, other: Location | None) -> bool:
    if other is None or len(one.inlined) != len(other.inlined) or one.line != other.line:
        return False
    for index, line in enumerate(one.inlined):
        others = other.inlined[index]
        if line.number != others.number or line.function != others.function:
            return False
    return one.function == other.function and one.mapping == other.mapping


class ImageSites:
    """One image's sites by file offset, which may carry the Thumb bit."""

    def __init__(self, image: Image, arch: Arch, finder: RuleFinder, table: SiteTable) -> None:
        self.image = image
        self._arch = arch
        self._thumb_mask: i64 = arch.instruction_set_mask
        self._sp: i64 = arch.sp
        self._return_register: i64 = arch.return_register
        self._frame_pointer: i64 = arch.frame_records[0][0].base
        self._finder = finder
        self.has_runtime_method = finder.runtime_method is not None
        self.methods = finder.enabled
        self._table = table
        self._interrupted: IntMap[Site] = IntMap()
        self._returns: IntMap[Site] = IntMap()
        self._alternative_rules: dict[Site, Rule | None] = {}
        self._confirmed: dict[Site, bool] = {}
        self._tried_as_threaded: set[Site] = set()
        # By the offsets that words on the stack point at.
        self._is_after_call: dict[int, bool] = {}
        self._called_stubs: dict[int, FrameLayout | None] = {}

    def all(self) -> list[Site]:
        return [*self._interrupted.values(), *self._returns.values()]

    def keep_only(self, numbers: set[int]) -> None:
        self._interrupted = self._interrupted.only(lambda site: int(site.number) in numbers)
        self._returns = self._returns.only(lambda site: int(site.number) in numbers)
        self._alternative_rules.clear()
        self._confirmed.clear()
        self._tried_as_threaded.clear()

    def interrupted_at(self, offset: i64) -> Site:
        site = self._interrupted.get(offset)
        if site is None:
            thumb_bit = offset & self._thumb_mask
            failures: MethodFailures = {}
            pc = self.image.address_of(offset - thumb_bit)
            site = self._add(pc, self._finder.at_pc(pc, thumb_bit, failures), failures)
            self._interrupted.put(offset, site)
        return site

    def caller_of(self, callee: Site, offset: i64) -> Site:
        """The site of a return address. It is usually the callee's last caller."""
        site = callee.last_caller
        if site is not None and site.offset == offset and site.image is self.image:
            return site
        site = self._returns.get(offset)
        if site is None:
            site = self._at_return_address(offset)
            self._returns.put(offset, site)
        callee.last_caller = site
        return site

    def site_with_rule(
        self, rule_at: Callable[[int, bool], Rule], offset: i64, is_interrupted: bool
    ) -> Site:
        """A site whose rule a runtime supplies. `rule_at` takes the link address of the PC."""
        sites = self._interrupted if is_interrupted else self._returns
        site = sites.get(offset)
        if site is None or site.method_failures:  # made before the runtime was detected
            pc = self.image.address_of(offset)
            rule = rule_at(pc, is_interrupted)
            site = site or self._add(pc if is_interrupted else pc - 1, rule, {})
            sites.put(offset, site)
            site.rule, site.method_failures = rule, None
            site.offset = i64(-1) if is_interrupted else offset
        return site

    def alternative_rule(self, site: Site, offset: i64) -> Rule | None:
        """The rule from code analysis, for a leaf whose table has led to no caller."""
        by_runtime = self._finder.runtime_method
        if by_runtime is not None and site.rule.method == by_runtime.name:
            return None
        if site.rule.method != "dwarf" and site.rule.ending is not Outcome.COMPLETE:
            return None
        if site not in self._alternative_rules:
            pc = site.address | int(offset & self._thumb_mask)
            self._alternative_rules[site] = self._finder.alternative_rule(site.rule, pc)
        return self._alternative_rules[site]

    def is_confirmed_by_code(self, site: Site) -> bool:
        """Whether the instructions at an interrupted PC agree with its rule."""
        if site not in self._confirmed:
            self._confirmed[site] = self._finder.is_confirmed_by_code(site.rule, site.address)
        return self._confirmed[site]

    def sp_change_until_jump(self, site: Site) -> int | None:
        """For threaded code. It answers once for each site, since one try decides the rule."""
        if site in self._tried_as_threaded or self._thumb_mask:
            return None
        self._tried_as_threaded.add(site)
        analyzer, is_interrupted = self._finder.analyzer(), site.offset < 0
        address = site.address if is_interrupted else site.address + 1
        return analyzer.sp_change_until_jump(address, is_interrupted) if analyzer else None

    def stub_called_before(self, offset: i64) -> FrameLayout | None:
        """The frame of a stub that enters threaded code, if this is the return address of one."""
        if not self.is_after_call(offset):
            return None
        if offset not in self._called_stubs:
            analyzer, address = self._finder.analyzer(), self.image.address_of(offset)
            self._called_stubs[offset] = analyzer.stub_called_before(address) if analyzer else None
        return self._called_stubs[offset]

    def is_after_call(self, offset: i64) -> bool:
        """Like `follows_call`, for any word on the stack. It makes no site."""
        known, elf = self._is_after_call.get(offset), self.image.elf
        if known is None:
            if len(self._is_after_call) == _MAX_CHECKED_WORDS:
                self._is_after_call, self._called_stubs = {}, {}
            address = self.image.address_of(offset)
            known = elf is not None and self._arch.follows_call(elf.read_at, address)
            self._is_after_call[offset] = known
        return known

    def follows_clone(self, site: Site) -> bool:
        """Whether a new thread can be interrupted at this site before it has any caller."""
        if site.follows_clone is None:
            is_native = site.image is self.image
            site.follows_clone = is_native and self._finder.follows_clone(site.address)
        return site.follows_clone

    def follows_call(self, site: Site) -> bool:
        """Whether a guessed return address is plausible. True if the code cannot be read."""
        if site.follows_call is None:
            elf, address = self.image.elf, site.address + 1 | int(site.offset & self._thumb_mask)
            site.follows_call = elf is None or self._arch.follows_call(elf.read_at, address)
        return site.follows_call

    def _at_return_address(self, offset: i64) -> Site:
        thumb_bit = offset & self._thumb_mask
        failures: MethodFailures = {}
        address = self.image.address_of(offset - thumb_bit - 1) + 1  # it may end its segment
        rule, is_trampoline = self._finder.at_return_address(address, thumb_bit, failures)
        site = self._add(address if is_trampoline else address - 1, rule, failures)
        site.offset = offset
        if is_trampoline:
            site.follows_call = rule is not PLANTED
        return site

    def _add(self, address: int, rule: Rule, failures: MethodFailures) -> Site:
        site, elf = self._table.add(self.image, address, rule), self.image.elf
        site.method_failures = failures or None
        if rule.return_register == self._return_register:
            rule.classify(self._sp, self._frame_pointer)
        if elf is not None and elf.entry:
            entry = elf.entry & ~int(self._thumb_mask)
            site.is_entry_code = 0 <= address - entry < _ENTRY_CODE_BYTES
        return site


class RuleCache:
    """The sites and rules of every image, for one CPU architecture."""

    def __init__(self, arch: Arch, methods: frozenset[str], table: SiteTable) -> None:
        self._arch = arch
        self._methods = methods
        self._table = table
        self._by_image: dict[Image, ImageSites] = {}

    def sites_in(self, space: AddressSpace, mapping: CodeMapping) -> ImageSites:
        image = space.image_of(mapping)
        sites = self._by_image.get(image)
        if sites is None:
            finder = RuleFinder(image, self._arch, self._methods)
            sites = self._by_image[image] = ImageSites(image, self._arch, finder, self._table)
        return sites

    def sites_of(self, site: Site) -> ImageSites | None:
        return self._by_image.get(site.image) if site.image is not None else None

    def forget(self, image: Image) -> list[Site]:
        sites = self._by_image.pop(image, None)
        return sites.all() if sites else []

    def keep_only(self, numbers: set[int]) -> None:
        for sites in self._by_image.values():
            sites.keep_only(numbers)
