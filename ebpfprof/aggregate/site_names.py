"""The location of every site."""

from ebpfprof.aggregate.locations import locate
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Location, Mapping
from ebpfprof.unwind.sites import Site


class UserLocations:
    def __init__(self, sites: list[Site], with_lines: bool) -> None:
        self.mappings: dict[Image, list[Mapping]] = {}
        by_image: dict[Image | None, list[Site]] = {}
        for site in sites:
            by_image.setdefault(site.image, []).append(site)
        located: dict[Site, Location] = {}
        for image, its_sites in by_image.items():
            locations = locate(image, [site.address for site in its_sites], with_lines)
            located.update(zip(its_sites, locations, strict=True))
            if image:
                self.mappings[image] = sorted({at.mapping for at in locations if at.mapping})
        self.by_site_number = [located[site] for site in sites]
