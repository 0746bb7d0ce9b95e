"""The location of every site, found an image at a time."""

from ebpfprof.aggregate.locations import locate
from ebpfprof.aggregate.methods import MethodUse
from ebpfprof.process.images import Image, Images
from ebpfprof.profile.model import Function, Location, Mapping
from ebpfprof.unwind.sites import Site
from ebpfprof.unwind.walk import Unwinder

_UNNAMED = Location(Function("", ""), None, 0)


class SiteNames:
    def __init__(self, images: Images, unwinder: Unwinder, with_lines: bool) -> None:
        self.by_site_number: list[Location] = []
        self.mappings: dict[Mapping, None] = {}  # a set that keeps its order
        self.method_use = MethodUse()
        self._images = images
        self._unwinder = unwinder
        self._with_lines = with_lines

    def name(self, image: Image) -> None:
        """The unwinder forgets it, and needs its file no more."""
        self._images.mend(image)
        self._name(image, self._unwinder.forget(image))

    def name_all(self) -> None:
        for image in self._images.least_lately_used():
            self.name(image)
        self._name(None, list(self._unwinder.table.outside_images.values()))

    def _name(self, image: Image | None, sites: list[Site]) -> None:
        if not sites:
            return
        missing = len(self._unwinder.table.sites) - len(self.by_site_number)
        self.by_site_number += [_UNNAMED] * missing
        locations = locate(image, [site.address for site in sites], self._with_lines)
        for site, location in zip(sites, locations, strict=True):
            self.by_site_number[site.number] = location
            self.method_use.add(site, location)
        mappings = {location.mapping for location in locations if location.mapping}
        self.mappings |= dict.fromkeys(sorted(mappings))
