"""Bounds the pipeline's memory and open files."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import MAX_TIME_NS
from ebpfprof.native import i64
from ebpfprof.pipeline.site_locations import SiteSymbolizer
from ebpfprof.process.images import Image, Images
from ebpfprof.process.table import ProcessTable
from ebpfprof.process.unused_files import IsMapped, UnusedFiles

# On the events' clock, so that a replay evicts just what the recording did.
_SIZE_INTERVAL_NS: Final = 10_000_000_000


class Evictor:
    """Closes images. Their sites are symbolized first."""

    def __init__(self, images: Images, processes: ProcessTable, symbolizer: SiteSymbolizer) -> None:
        self._images = images
        self._processes = processes
        self._symbolizer = symbolizer
        self._unused_files = UnusedFiles(images, processes)
        self._sizes_due: i64 = 0

    def after_sample(self, now: i64) -> None:
        images = self._images
        if images.is_overfull():
            self._close(images.least_recently_used()[: len(images) // 8 + 1])
        self._update_sizes(now)

    def after_flush(self, now: int) -> None:
        if (images_with_sites := self._symbolizer.expire_sites()) is not None:
            self._close_all_but(images_with_sites)
        self._update_sizes(min(now, MAX_TIME_NS))  # an idle target has no sample to cause this

    def close_unused_files(self, is_mapped: IsMapped) -> None:
        """For a live capture, after each batch: open files keep mounts and disk space busy."""
        self._close(self._unused_files.find(is_mapped))
        for image in self._images.take_moved():
            self._symbolizer.close_debug_files(image)

    def drop_caches(self) -> None:
        """Call it right after a flush."""
        self._symbolizer.drop_caches()
        self._close_all_but(set())

    def _update_sizes(self, now: i64) -> None:
        if now >= self._sizes_due:
            self._sizes_due = min(now, MAX_TIME_NS) + _SIZE_INTERVAL_NS
            self._images.update_sizes()

    def _close_all_but(self, wanted: set[Image]) -> None:
        """Also spares files that are deleted and still mapped, which might not be found again."""
        images, mapped = self._images, self._processes.images_in_use()
        unwanted = [image for image in images.least_recently_used() if image not in wanted]
        self._close([i for i in unwanted if not (i in mapped and images.holds_mount_or_space(i))])

    def _close(self, images: list[Image]) -> None:
        if images:
            for image in images:
                self._symbolizer.release(image)
            self._images.retire(images)
