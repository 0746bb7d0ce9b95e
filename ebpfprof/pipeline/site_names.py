"""The location of every site, found an image at a time."""

# Compiled with mypyc.

from contextlib import suppress
from typing import TYPE_CHECKING

from ebpfprof.fs.stalls import StalledError
from ebpfprof.pipeline.locations import addresses_of, locate, locations_of, unmapped
from ebpfprof.pipeline.methods import MethodUse
from ebpfprof.process.images import Image, Images
from ebpfprof.profile.model import Function, Location, Mapping
from ebpfprof.symbolize.symbolizer import SymbolizerCache
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.sites import Site
from ebpfprof.unwind.unwinder import Unwinder

if TYPE_CHECKING:
    from ebpfprof.pipeline.late_names import LateNames

_UNNAMED = Location(Function("", ""), None, 0)


class SiteNames:
    """For a recording, which names each image once."""

    def __init__(self, images: Images, unwinder: Unwinder, with_lines: bool) -> None:
        self.by_site_number: list[Location] = []
        self.failures: dict[int, Outcome] = {}  # why a site has no name, by its number
        self.mappings: dict[Mapping, None] = {}  # a set that keeps its order
        self.method_use = MethodUse()
        self._images = images
        self._unwinder = unwinder
        self._with_lines = with_lines
        self._late: LateNames | None = None
        if client := images.search.debuginfod:
            from ebpfprof.pipeline import late_names  # noqa: PLC0415 - seldom on

            self._late = late_names.LateNames(images.search, client, with_lines)

    def name(self, image: Image) -> None:
        """The unwinder forgets it, and needs its file no more."""
        self._name(image, self._unwinder.forget(image))

    def close_debug_files(self, image: Image) -> None:
        """None stays open."""

    def name_all(self) -> None:
        for image in self._images.least_recently_used():
            self.name(image)
        self._name(None, self._unwinder.table.without_image())
        if self._late:
            self._images.close()  # downloads can take minutes
            self._late.download_all()
            for old, new in self._late.rename(self.by_site_number, lambda image: None):
                self.method_use.replace(old, new)

    def _name(self, image: Image | None, sites: list[Site]) -> None:
        locations = self._locate(image, sites)
        mappings: set[Mapping] = set()
        last: Mapping | None = None  # nearly all have the same, and it is slow to hash
        for site, location in zip(sites, locations, strict=True):
            self.method_use.add(site, location)
            if location.mapping is not None and location.mapping is not last:
                mappings.add(last := location.mapping)
        self.mappings |= dict.fromkeys(sorted(mappings))

    def _locate(self, image: Image | None, sites: list[Site]) -> list[Location]:
        if not sites:
            return []
        if image:
            with suppress(StalledError):  # the look-up will tell
                self._images.reopen(image)
            image.naming_failure = ""
            locations = self._look_up(image, addresses_of(image, sites))
            if image.naming_failure:
                failure = Outcome(image.naming_failure)
                self.failures |= {int(site.number): failure for site in sites}
            if self._late:
                self._late.remember(image, sites, locations)
        else:
            locations = [site.location or unmapped(site.number) for site in sites]
        self._make_room()
        for site, location in zip(sites, locations, strict=True):
            self.by_site_number[site.number] = location
        return locations

    def _look_up(self, image: Image, addresses: list[int]) -> list[Location]:
        return locate(image, addresses, self._with_lines)

    def _make_room(self) -> None:
        missing = len(self._unwinder.table.sites) - len(self.by_site_number)
        self.by_site_number += [_UNNAMED] * missing


class LastingNames(SiteNames):
    """For windows, each of which names only the sites that are new."""

    def __init__(self, images: Images, unwinder: Unwinder, with_lines: bool) -> None:
        super().__init__(images, unwinder, with_lines)
        self.symbolizer_cache = SymbolizerCache(with_lines)
        if self._late:
            self._late.download_in_background()

    def close(self) -> None:
        self.symbolizer_cache.clear()
        if self._late:
            self._late.close()

    def name(self, image: Image) -> None:
        self._make_room()
        sites = self._unwinder.forget(image)
        self._locate(image, [s for s in sites if self.by_site_number[s.number] is _UNNAMED])
        self.symbolizer_cache.remove(image)

    def close_debug_files(self, image: Image) -> None:
        self.symbolizer_cache.remove(image)

    def name_sites(self, numbers: set[int]) -> None:
        self._make_room()
        if self._late:
            self._late.rename(self.by_site_number, self.symbolizer_cache.remove)
        new: dict[Image | None, list[Site]] = {}
        for number in numbers:
            if self.by_site_number[number] is _UNNAMED:
                site = self._unwinder.table.sites[number]
                new.setdefault(site.image, []).append(site)
        for image, sites in new.items():
            self._locate(image, sites)

    def mappings_of(self, numbers: set[int]) -> list[Mapping]:
        mappings = {self.by_site_number[number].mapping for number in numbers}
        return sorted(mapping for mapping in mappings if mapping)

    def keep_only(self, numbers: set[int]) -> None:
        kept = [_UNNAMED] * len(self._unwinder.table.sites)
        for number in numbers:
            kept[number] = self.by_site_number[number]
        self.by_site_number = kept
        self.failures = {n: failure for n, failure in self.failures.items() if n in numbers}

    def _look_up(self, image: Image, addresses: list[int]) -> list[Location]:
        return locations_of(image, addresses, self.symbolizer_cache.frames_at(image, addresses))
