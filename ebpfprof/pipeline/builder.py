"""From a ledger to a profile's samples and mappings."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.pipeline.final_outcomes import with_final_outcomes
from ebpfprof.pipeline.kernel_locations import KernelLocations, KernelSource
from ebpfprof.pipeline.mode import Mode
from ebpfprof.pipeline.packed_counts import Count, PackedCounts, Role, StackKey, parts_of
from ebpfprof.pipeline.site_names import SiteNames
from ebpfprof.process.containers import owner_labels
from ebpfprof.profile.model import Function, Labels, Location, Mapping, PackedStack, Sample, pack
from ebpfprof.unwind.outcome import Outcome

_FAILURES: Final = [outcome for outcome in Outcome if outcome.is_failure]
_UNWIND_LABELS: Final = {outcome: ("unwind", outcome.value) for outcome in Outcome}


class ProfileBuilder:
    """The stacks stay packed. Kernel frames and the roots of failures are numbered after sites."""

    def __init__(
        self,
        packed_counts: PackedCounts,
        mode: Mode,
        names: SiteNames,
        mappings: list[Mapping],
        kernel: KernelSource,
    ) -> None:
        self.samples: list[Sample] = []
        self.outcomes: dict[str, int] = {}
        self._mappings = mappings
        self._samples_by_executable: dict[str, int] = {}
        self._locations = names.by_site_number.copy()
        self._failures = names.failures
        self._roots = {outcome: self._number(_root_of(outcome)) for outcome in _FAILURES}
        self._kernel = KernelLocations(packed_counts, kernel, self._locations)
        self._add_rows(packed_counts, mode)

    def mappings(self) -> list[Mapping]:
        """pprof takes the first for the main program. Of several, that is the busiest."""
        weights = self._samples_by_executable
        user = sorted(self._mappings, key=lambda mapping: -weights.get(mapping.path, 0))
        return user + self._kernel.mappings

    def _add_rows(self, packed_counts: PackedCounts, mode: Mode) -> None:
        keys = with_final_outcomes(list(packed_counts.stacks), self._locations, self._failures)
        roles = list(packed_counts.roles)
        packed_counts.stacks.clear()  # to make room
        stacks = [self._stack(key) for key in keys]
        role_labels = [_labels_of(role) for role in roles]
        thread = (-1, -1, -1)
        groups: list[_Group] = []
        by_outcome: dict[Outcome, _Group] = {}
        shared_values: dict[tuple[int, ...], tuple[int, ...]] = {}  # most stacks are seen once
        count = Count()
        for pid, tid, role, stack, samples, weight, items in packed_counts.rows():
            if thread != (pid, tid, role):
                thread, by_outcome = (pid, tid, role), {}
            _, _, outcome, state = parts_of(keys[stack])
            group = by_outcome.get(outcome)
            if group is None:
                labels = (("pid", pid), ("tid", tid), *role_labels[role], _UNWIND_LABELS[outcome])
                group = by_outcome[outcome] = _Group(labels, outcome, roles[role][2])
                groups.append(group)
            count.samples, count.weight, count.items = samples, weight, items
            entry = mode.entry(stacks[stack], state, count, group.labels)
            entry.values = shared_values.setdefault(entry.values, entry.values)
            entry.taken = samples
            group.samples += samples
            self.samples.append(entry)
        for group in groups:
            _add(self.outcomes, group.outcome, group.samples)
            _add(self._samples_by_executable, group.executable, group.samples)

    def _stack(self, key: StackKey) -> PackedStack:
        if isinstance(key, bytes):
            return PackedStack(key, self._locations)
        kernel_stack, sites, outcome, _ = key
        numbers = (
            self._kernel.by_stack.get(kernel_stack, b"") + sites + self._roots.get(outcome, b"")
        )
        return PackedStack(numbers, self._locations)

    def _number(self, location: Location) -> bytes:
        self._locations.append(location)
        return pack([len(self._locations) - 1])


class _Group:
    """A thread's samples that have ended alike."""

    def __init__(self, labels: Labels, outcome: Outcome, executable: str) -> None:
        self.labels = labels
        self.outcome = outcome
        self.executable = executable
        self.samples = 0


def _add(totals: dict[str, int], key: str, samples: int) -> None:
    totals[key] = totals.get(key, 0) + samples


def _root_of(failure: Outcome) -> Location:
    return Location(Function(f"[incomplete: {failure}]", ""), None, 0)


def _labels_of(role: Role) -> Labels:
    process_name, thread_name, executable, cgroup = role
    known = {"executable": executable, "cgroup": cgroup} | owner_labels(cgroup)
    present = [(name, value) for name, value in known.items() if value]
    return (("comm", process_name), ("thread", thread_name), *present)
