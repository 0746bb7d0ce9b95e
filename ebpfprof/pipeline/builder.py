"""Builds a profile from counts and locations."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.int_map import PairNumbers
from ebpfprof.native import i64
from ebpfprof.pipeline.counts import CountTable, StackDetails, ThreadLabels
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
_OUTCOME_NUMBERS: Final = {outcome: number for number, outcome in enumerate(Outcome)}
_COMPLETE: Final = Outcome.COMPLETE

_FinalStack = tuple[PackedStack, Outcome]


class ProfileBuilder:
    """Stacks stay packed as location numbers: sites, then roots of failures, then the kernel."""

    def __init__(
        self, counts: CountTable, mode: Mode, sites: SiteSymbolizer, kernel: KernelLocations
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
        self._tree = counts.tree
        self._add_rows(counts)

    def profile(self, mappings: list[Mapping]) -> Profile:
        """It has no times. pprof takes the first mapping for the program, so the busiest leads."""
        weights = self._samples_by_executable
        user = sorted(mappings, key=lambda mapping: -weights.get(mapping.path, 0))
        return Profile(*self._mode.units, 0, 0, user + self._kernel_mappings, self._samples)

    def _add_rows(self, counts: CountTable) -> None:
        details, names = list(counts.details), list(counts.labels)
        labels = [_labels_of(each) for each in names]
        stack_numbers, group_numbers = PairNumbers(), PairNumbers()
        stacks: list[PackedStack] = []  # threads share them
        outcomes: list[Outcome] = []  # a pair for each stack would take much more memory
        groups: list[_SampleGroup] = []
        shared_values: dict[tuple[int, ...], tuple[int, ...]] = {}  # most stacks are seen once
        for row in range(counts.rows.count):
            row_group, node = counts.rows.first(row), counts.rows.second(row)
            thread, detail = counts.groups.first(row_group), counts.groups.second(row_group)
            stack_number = stack_numbers.number(detail, node)
            if stack_number == len(stacks):
                stack, outcome = self._final_stack(details[detail], node)
                stacks.append(stack)
                outcomes.append(outcome)
            stack, outcome = stacks[stack_number], outcomes[stack_number]
            group_number = group_numbers.number(thread, _OUTCOME_NUMBERS[outcome])
            if group_number == len(groups):
                process = counts.threads.first(thread)
                own = counts.processes.first(process)
                pid, tid = counts.processes.second(process), counts.threads.second(thread)
                all_labels = (("pid", pid), ("tid", tid), *labels[own], ("unwind", outcome.value))
                groups.append(_SampleGroup(all_labels, outcome, names[own][2]))
            group, count = groups[group_number], counts.count.select(row)
            sample = self._mode.profile_sample(stack, details[detail][2], count, group.labels)
            sample.values = shared_values.setdefault(sample.values, sample.values)
            sample.taken = count.samples
            group.taken += count.samples
            group.samples.append(sample)
        for group in groups:
            self._samples += group.samples
            _add(self.outcomes, group.outcome, group.taken)
            _add(self._samples_by_executable, group.executable, group.taken)

    def _final_stack(self, details: StackDetails, node: i64) -> _FinalStack:
        kernel, outcome, _ = details
        if self._failures or outcome is not _COMPLETE:
            outcome = self._final_outcome(outcome, self._tree.frames(node))
        inner = self._kernel_stacks[kernel] if kernel else b""
        if root := self._roots.get(outcome):
            return PackedStack(inner + self._tree.packed(node) + root, self._locations), outcome
        return PackedStack(inner, self._locations, self._tree, node), outcome

    def _final_outcome(self, outcome: Outcome, numbers: list[int]) -> Outcome:
        """A JIT may list its code after that was sampled, and symbolizing a file can fail."""
        if outcome is Outcome.NOT_IN_JIT_MAP and not any(
            _is_nameless_jit_code(self._locations[n]) for n in numbers
        ):
            outcome = _COMPLETE
        if outcome is _COMPLETE:
            return next((self._failures[n] for n in numbers if n in self._failures), outcome)
        return outcome


class _SampleGroup:
    """One thread's samples with one outcome. They share their labels."""

    def __init__(self, labels: Labels, outcome: Outcome, executable: str) -> None:
        self.labels = labels
        self.outcome = outcome
        self.executable = executable
        self.samples: list[Sample] = []
        self.taken: i64 = 0


def _add(totals: dict[str, int], key: str, samples: int) -> None:
    totals[key] = totals.get(key, 0) + samples


def _is_nameless_jit_code(location: Location) -> bool:
    mapping = location.mapping
    return (
        not location.function.system_name and mapping is not None and mapping.path in MANAGED_PATHS
    )


def _labels_of(thread: ThreadLabels) -> Labels:
    process_name, thread_name, executable, cgroup, added = thread
    known = {"executable": executable, "cgroup": cgroup} | owner_labels(cgroup)
    present = {name: value for name, value in known.items() if value}
    return tuple(({"comm": process_name, "thread": thread_name} | present | dict(added)).items())
