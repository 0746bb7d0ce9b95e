"""The sites of every image, for one CPU."""

# Compiled with mypyc.

from ebpfprof.arch.descriptor import Arch
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace, Mapping
from ebpfprof.unwind.methods import Methods
from ebpfprof.unwind.sites import ImageSites, Site, SiteTable


class RuleCache:
    def __init__(self, arch: Arch, methods: frozenset[str], table: SiteTable) -> None:
        self._arch = arch
        self._methods = methods
        self._table = table
        self._by_image: dict[Image, ImageSites] = {}

    def sites_in(self, space: AddressSpace, mapping: Mapping) -> ImageSites:
        image = space.image_of(mapping)
        sites = self._by_image.get(image)
        if sites is None:
            methods = Methods(image, self._arch, self._methods)
            sites = self._by_image[image] = ImageSites(image, self._arch, methods, self._table)
        return sites

    def forget(self, image: Image) -> list[Site]:
        sites = self._by_image.pop(image, None)
        return sites.all() if sites else []

    def keep_only(self, numbers: set[int]) -> None:
        for sites in self._by_image.values():
            sites.keep_only(numbers)
