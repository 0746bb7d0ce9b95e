"""Gives each site its location in the profile: function, line, inlined calls and mapping."""

# Compiled with mypyc.

from contextlib import closing, suppress
from typing import TYPE_CHECKING, Final

from ebpfprof.fs.stalls import StalledError
from ebpfprof.native import i64
from ebpfprof.pipeline.counts import CountTable, StackTrace
from ebpfprof.pipeline.locations import addresses_of, locations_of, unmapped
from ebpfprof.pipeline.method_stats import UnwindMethodStats
from ebpfprof.process.images import Image, Images
from ebpfprof.profile.model import Function, Location, Mapping
from ebpfprof.symbolize.symbolizer import Symbolizer, SymbolizerCache, SymbolizeResult
from ebpfprof.syscalls import trim_malloc
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.sites import Site
from ebpfprof.unwind.unwinder import Unwinder

if TYPE_CHECKING:
    from ebpfprof.pipeline.debuginfod_names import DebuginfodNames

# Either limit ends a generation, and the sites that none of its stacks has held are dropped.
WINDOWS_PER_GENERATION: Final = 12
_SITES_PER_GENERATION: Final = 40_000
_UNNAMED: Final = Location(Function("", ""), None, 0)


class SiteSymbolizer:
    """For a single flush. It symbolizes each image once: at the flush, or before it is closed."""

    def __init__(self, images: Images, unwinder: Unwinder, with_lines: bool) -> None:
        self.locations: list[Location] = []  # by site number
        self.failures: dict[int, Outcome] = {}  # why a site has no name, by its number
        self.method_stats = UnwindMethodStats()
        self._mappings: dict[Mapping, None] = {}  # an ordered set
        self._images = images
        self._unwinder = unwinder
        self._with_lines = with_lines
        self._downloads: DebuginfodNames | None = None
        if client := images.search.debuginfod:
            from ebpfprof.pipeline import debuginfod_names  # noqa: PLC0415 - seldom used

            self._downloads = debuginfod_names.DebuginfodNames(images.search, client, with_lines)

    def symbolize(self, counts: CountTable, open_stacks: list[StackTrace]) -> list[Mapping]:
        """Fills `locations` for the sites of these stacks, and returns their mappings."""
        for image in self._images.least_recently_used():
            self.release(image)
        self._add(None, self._unwinder.table.without_image())
        self._images.close()  # their tables take memory, and downloads can take minutes
        if self._downloads:
            self._downloads.download_all()
            for old, new in self._downloads.rename(self.locations, self.close_debug_files):
                self.method_stats.replace(old, new)
        trim_malloc()
        return list(self._mappings)

    def release(self, image: Image) -> None:
        """Symbolizes an image's sites and makes the unwinder forget it, so it can be closed."""
        self._add(image, self._unwinder.forget(image))

    def close_debug_files(self, image: Image) -> None:
        pass

    def expire_sites(self) -> set[Image] | None:
        """After a flush. If it drops any sites, it returns the images that still have some."""
        return None

    def drop_caches(self) -> None:
        pass

    def close(self) -> None:
        if self._downloads:
            self._downloads.close()

    def _add(self, image: Image | None, sites: list[Site]) -> None:
        mappings: set[Mapping] = set()
        last: Mapping | None = None  # nearly all have the same, and it is slow to hash
        for site, location in zip(sites, self._locate(image, sites), strict=True):
            self.method_stats.add(site, self._unwinder.table.steps[i64(site.number)], location)
            if location.mapping is not None and location.mapping is not last:
                mappings.add(last := location.mapping)
        self._mappings |= dict.fromkeys(sorted(mappings))

    def _locate(self, image: Image | None, sites: list[Site]) -> list[Location]:
        if not sites:
            return []
        if image:
            with suppress(StalledError):  # the look-up reports it
                self._images.reopen(image)
            addresses = addresses_of(image, sites)
            result = self._look_up(image, addresses)
            locations = locations_of(image, addresses, result.frames)
            self.failures |= {int(s.number): s.missing.outcome for s in sites if s.missing}
            if result.failure:
                failure = Outcome(result.failure)
                self.failures |= {int(site.number): failure for site in sites}
            if self._downloads:
                self._downloads.remember(image, sites, locations)
        else:
            locations = [site.location or unmapped(site.number) for site in sites]
        self._grow()
        for site, location in zip(sites, locations, strict=True):
            self.locations[site.number] = location
        return locations

    def _look_up(self, image: Image, addresses: list[int]) -> SymbolizeResult:
        with closing(Symbolizer(image, self._with_lines)) as symbolizer:
            return symbolizer.symbolize(addresses)

    def _grow(self) -> None:
        self.locations += [_UNNAMED] * (len(self._unwinder.table.sites) - len(self.locations))


class WindowSymbolizer(SiteSymbolizer):
    """For repeated flushes. It symbolizes only new sites, and keeps debug files open."""

    def __init__(self, images: Images, unwinder: Unwinder, with_lines: bool) -> None:
        super().__init__(images, unwinder, with_lines)
        self._cache = SymbolizerCache(with_lines)
        self._windows = 0  # in this generation
        self._used: set[int] = set()  # the site numbers of this generation
        self._open: set[int] = set()  # and of the stacks that the mode may still count
        if self._downloads:
            self._downloads.download_in_background()

    def symbolize(self, counts: CountTable, open_stacks: list[StackTrace]) -> list[Mapping]:
        counted = counts.site_numbers()
        nodes = [int(stack.node) for stack in open_stacks]  # they are all in one tree
        self._open = open_stacks[0].tree.frames_in(nodes) if open_stacks else set()
        self._used |= counted | self._open
        self._grow()
        if self._downloads:
            self._downloads.rename(self.locations, self.close_debug_files)
        new: dict[Image | None, list[Site]] = {}
        for number in counted | self._open:
            if self.locations[number] is _UNNAMED:
                site = self._unwinder.table.sites[number]
                new.setdefault(site.image, []).append(site)
        for image, sites in new.items():
            self._locate(image, sites)
        mappings = {self.locations[number].mapping for number in counted}
        return sorted(mapping for mapping in mappings if mapping)

    def release(self, image: Image) -> None:
        self._grow()
        sites = self._unwinder.forget(image)
        self._locate(image, [site for site in sites if self.locations[site.number] is _UNNAMED])
        self._cache.remove(image)

    def close_debug_files(self, image: Image) -> None:
        self._cache.remove(image)

    def expire_sites(self) -> set[Image] | None:
        self._windows += 1
        if self._windows < WINDOWS_PER_GENERATION and len(self._used) <= _SITES_PER_GENERATION:
            return None
        self._keep_only(self._used)
        return self._unwinder.table.images()

    def drop_caches(self) -> None:
        self._keep_only(self._open)
        self._cache.clear()

    def close(self) -> None:
        self._cache.clear()
        super().close()

    def _keep_only(self, numbers: set[int]) -> None:
        self._unwinder.keep_only(numbers)
        kept = [_UNNAMED] * len(self._unwinder.table.sites)
        for number in numbers:
            kept[number] = self.locations[number]
        self.locations = kept
        self.failures = {n: failure for n, failure in self.failures.items() if n in numbers}
        self._windows, self._used = 0, set()

    def _look_up(self, image: Image, addresses: list[int]) -> SymbolizeResult:
        return self._cache.symbolize(image, addresses)
