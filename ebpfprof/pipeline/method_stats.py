"""Statistics of the unwinding methods, summed over the sites."""

# Compiled with mypyc.

from collections import Counter

from ebpfprof.profile.model import Location
from ebpfprof.unwind.methods import MethodFailures
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.sites import Site


class UnwindMethodStats:
    def __init__(self) -> None:
        self.method_failures: dict[Location, MethodFailures] = {}
        self.disagreements: Counter[Location] = Counter()  # frames where code overruled a table
        self._frames: dict[str, int] = {}

    @property
    def frames(self) -> Counter[str]:
        """The number of frames that each method has unwound."""
        return Counter(self._frames)

    def replace(self, old: Location, new: Location) -> None:
        if old in self.method_failures:
            self.method_failures[new] = self.method_failures.pop(old)
        if old in self.disagreements:
            self.disagreements[new] = self.disagreements.pop(old)

    def add(self, site: Site, steps: int, location: Location) -> None:
        if steps:
            self._frames[site.rule.method] = self._frames.get(site.rule.method, 0) + steps
        if site.method_failures or site.failure:
            reasons = self.method_failures[location] = dict(site.method_failures or {})
            if site.failure:
                reasons[site.rule.method] = site.failure
            if steps and Outcome.TABLE_DISAGREES in reasons.values():
                self.disagreements[location] += steps
