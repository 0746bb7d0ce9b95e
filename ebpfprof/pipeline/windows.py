"""A tally that is emptied again and again, and remembers only what has been of use lately."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.pipeline.builder import ProfileBuilder
from ebpfprof.pipeline.kernel_locations import KernelSource
from ebpfprof.pipeline.loop import Tally
from ebpfprof.pipeline.mode import WindowedMode
from ebpfprof.pipeline.packed_counts import parts_of
from ebpfprof.pipeline.site_names import LastingNames
from ebpfprof.process.images import Image, Images
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.unwind.unwinder import Unwinder

# A generation ends with either. Sites and images that none of its stacks has held end with it.
WINDOWS_PER_GENERATION = 12
_SITES_PER_GENERATION: Final = 40_000


class Windows:
    def __init__(
        self,
        images: Images,
        unwinder: Unwinder,
        host: RuntimeContext,
        mode: WindowedMode,
    ) -> None:
        self._images = images
        self._unwinder = unwinder
        self._mode = mode
        self._names = LastingNames(images, unwinder, host.with_lines)
        self.tally = Tally(images, unwinder, host, mode, self._names)
        self._age = 0  # of the generation, in windows
        self._in_use: set[int] = set()  # the numbers of its sites

    def cut(self, kernel: KernelSource, now: int) -> ProfileBuilder:
        packed_counts = self._mode.stack_counts.take_packed_counts()
        counted = _numbers_in([parts_of(key)[1] for key in packed_counts.stacks])
        in_use = counted | self._held_by_the_mode()
        self._names.name_sites(in_use)
        builder = ProfileBuilder(
            packed_counts, self._mode, self._names, self._names.mappings_of(counted), kernel
        )
        self._in_use |= in_use
        self._age += 1
        if self._age >= WINDOWS_PER_GENERATION or len(self._in_use) > _SITES_PER_GENERATION:
            self._forget_all_but(self._in_use)
        self.tally.sweep(now)  # which otherwise only a sample brings about
        return builder

    def processes_to_review(self) -> dict[int, int]:
        """Once in a generation: how much is on record of each, by its pid."""
        return {} if self._age else self.tally.processes.sizes()

    def shed(self) -> None:
        self._forget_all_but(self._held_by_the_mode())
        self._retire_images_but(set())
        self._names.symbolizer_cache.clear()

    def close(self) -> None:
        self.tally.runtime_manager.close()
        self._names.close()

    def _held_by_the_mode(self) -> set[int]:
        return _numbers_in([stack.sites for stack in self._mode.open_stacks()])

    def _forget_all_but(self, numbers: set[int]) -> None:
        self._unwinder.keep_only(numbers)
        self._names.keep_only(numbers)
        self._retire_images_but(self._unwinder.table.images())
        self._age, self._in_use = 0, set()

    def _retire_images_but(self, wanted: set[Image]) -> None:
        """A file that is deleted and still mapped might not be found again."""
        images, mapped = self._images, self.tally.processes.images_in_use()
        unwanted = [image for image in images.least_recently_used() if image not in wanted]
        self.tally.retire(
            [i for i in unwanted if not (i in mapped and images.holds_mount_or_space(i))]
        )


def _numbers_in(stacks: list[bytes]) -> set[int]:
    return set(memoryview(b"".join(stacks)).cast("i"))
