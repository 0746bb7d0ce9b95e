"""Builds a profile from counts and locations."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.pipeline.counts import Count, PackedCounts, StackKey, ThreadLabels, parts_of
from ebpfprof.pipeline.kernel_locations import KernelLocations
from ebpfprof.pipeline.mode import Mode
from ebpfprof.pipeline.site_locations import SiteSymbolizer
from ebpfprof.process.containers import owner_labels
from ebpfprof.profile.model import (
    MANAGED_PATHS,
    Function,
    Labels,
    Location,
    Mapping,
    PackedStack,
    Profile,
    Sample,
    pack,
)
from ebpfprof.unwind.outcome import Outcome

_FAILURES: Final = [outcome for outcome in Outcome if outcome.is_failure]
_UNWIND_LABELS: Final = {outcome: ("unwind", outcome.value) for outcome in Outcome}


class ProfileBuilder:
    """Stacks stay packed as location numbers: sites, then roots of failures, then the kernel."""

    def __init__(
        self, counts: PackedCounts, mode: Mode, sites: SiteSymbolizer, kernel: KernelLocations
    ) -> None:
        self.outcomes: dict[str, int] = {}  # the number of stacks with each
        self._mode = mode
        self._samples: list[Sample] = []
        self._samples_by_executable: dict[str, int] = {}
        self._failures = sites.failures
        self._locations = sites.locations.copy()
        self._roots: dict[Outcome, bytes] = {}
        for failure in _FAILURES:
            self._roots[failure] = pack([len(self._locations)])
            self._locations.append(Location(Function(f"[incomplete: {failure}]", ""), None, 0))
        self._kernel_mappings = kernel.mappings
        self._kernel_stacks = kernel.packed_stacks(len(self._locations))
        self._locations += kernel.locations
        self._add_rows(counts)

    def profile(self, mappings: list[Mapping]) -> Profile:
        """It has no times. pprof takes the first mapping for the program, so the busiest leads."""
        weights = self._samples_by_executable
        user = sorted(mappings, key=lambda mapping: -weights.get(mapping.path, 0))
        return Profile(*self._mode.units, 0, 0, user + self._kernel_mappings, self._samples)

    def _add_rows(self, counts: PackedCounts) -> None:
        keys = [self._with_final_outcome(key) for key in counts.stacks]
        counts.stacks.clear()  # lowers the peak memory
        stacks = [self._packed(key) for key in keys]
        threads = list(counts.labels)
        thread_labels = [_labels_of(each) for each in threads]
        current = (-1, -1, -1)
        groups: list[_SampleGroup] = []
        by_outcome: dict[Outcome, _SampleGroup] = {}
        shared_values: dict[tuple[int, ...], tuple[int, ...]] = {}  # most stacks are seen once
        count = Count()
        for pid, tid, thread, stack, samples, weight, items in counts.rows():
            if current != (pid, tid, thread):
                current, by_outcome = (pid, tid, thread), {}
            _, _, outcome, state = parts_of(keys[stack])
            group = by_outcome.get(outcome)
            if group is None:
                ids = (("pid", pid), ("tid", tid))
                labels = (*ids, *thread_labels[thread], _UNWIND_LABELS[outcome])
                group = by_outcome[outcome] = _SampleGroup(labels, outcome, threads[thread][2])
                groups.append(group)
            count.samples, count.weight, count.items = samples, weight, items
            sample = self._mode.profile_sample(stacks[stack], state, count, group.labels)
            sample.values = shared_values.setdefault(sample.values, sample.values)
            sample.taken = samples
            group.samples += samples
            self._samples.append(sample)
        for group in groups:
            _add(self.outcomes, group.outcome, group.samples)
            _add(self._samples_by_executable, group.executable, group.samples)

    def _with_final_outcome(self, key: StackKey) -> StackKey:
        """A JIT may list its code after that was sampled, and symbolizing a file can fail."""
        if isinstance(key, bytes) and not self._failures:
            return key
        kernel, sites, first_outcome, state = parts_of(key)
        outcome, numbers = first_outcome, memoryview(sites).cast("i")
        if outcome is Outcome.NOT_IN_JIT_MAP and not any(
            _is_nameless_jit_code(self._locations[n]) for n in numbers
        ):
            outcome = Outcome.COMPLETE
        if outcome is Outcome.COMPLETE and self._failures:
            outcome = next((self._failures[n] for n in numbers if n in self._failures), outcome)
        return key if outcome is first_outcome else (kernel, sites, outcome, state)

    def _packed(self, key: StackKey) -> PackedStack:
        if isinstance(key, bytes):
            return PackedStack(key, self._locations)
        kernel, sites, outcome, _ = key
        numbers = self._kernel_stacks.get(kernel, b"") + sites + self._roots.get(outcome, b"")
        return PackedStack(numbers, self._locations)


class _SampleGroup:
    """One thread's samples with one outcome. They share their labels."""

    def __init__(self, labels: Labels, outcome: Outcome, executable: str) -> None:
        self.labels = labels
        self.outcome = outcome
        self.executable = executable
        self.samples = 0


def _add(totals: dict[str, int], key: str, samples: int) -> None:
    totals[key] = totals.get(key, 0) + samples


def _is_nameless_jit_code(location: Location) -> bool:
    mapping = location.mapping
    return (
        not location.function.system_name and mapping is not None and mapping.path in MANAGED_PATHS
    )


def _labels_of(thread: ThreadLabels) -> Labels:
    process_name, thread_name, executable, cgroup = thread
    known = {"executable": executable, "cgroup": cgroup} | owner_labels(cgroup)
    present = [(name, value) for name, value in known.items() if value]
    return (("comm", process_name), ("thread", thread_name), *present)
