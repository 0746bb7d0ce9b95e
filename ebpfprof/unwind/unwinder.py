"""Walks the samples of any CPU."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.events import NO_USER_STACK, Sample
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace
from ebpfprof.unwind.outcome import METHODS, Outcome
from ebpfprof.unwind.runtime import Runtime
from ebpfprof.unwind.sites import Site, SiteTable
from ebpfprof.unwind.walker import Walk, Walker

_NO_RUNTIMES: Final[list[Runtime]] = []


class Unwinder:
    """The CPU belongs to the sample, so there is a walker for each."""

    def __init__(self, methods: frozenset[str] = frozenset(METHODS)) -> None:
        self.table = SiteTable()
        self._walkers = {n: Walker(arch, methods, self.table) for n, arch in BY_ELF_MACHINE.items()}

    def walk(
        self, sample: Sample, space: AddressSpace, runtimes: list[Runtime] = _NO_RUNTIMES
    ) -> Walk:
        walker = self._walkers.get(sample.machine)
        if walker is not None:
            return walker.walk(sample, space, runtimes)
        if sample.lost:
            return Walk(b"", Outcome.LOST, 0, 0)
        has_none = sample.machine == NO_USER_STACK
        return Walk(b"", Outcome.KERNEL_ONLY if has_none else Outcome.UNSUPPORTED_CPU, 0, 0)

    def forget(self, image: Image) -> list[Site]:
        """Drops all that is known of an image, and returns its sites."""
        sites = [
            site for walker in self._walkers.values() for site in walker.rule_cache.forget(image)
        ]
        self.table.retire(sites)
        return sites

    def keep_only(self, numbers: set[int]) -> None:
        """Drops all other sites."""
        for walker in self._walkers.values():
            walker.rule_cache.keep_only(numbers)
        self.table.keep_only(numbers)
