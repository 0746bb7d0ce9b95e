"""From a ledger to a profile's samples and mappings."""

from ebpfprof.aggregate.book import Mode
from ebpfprof.aggregate.kernel_locations import KernelLocations, KernelSource
from ebpfprof.aggregate.ledger import Count, Ledger, Role, StackKey, parts_of
from ebpfprof.native import i64, read_i32_le
from ebpfprof.process.containers import owners
from ebpfprof.profile.model import Function, Labels, Location, Mapping, Sample
from ebpfprof.unwind.outcome import Outcome


class Builder:
    """Empties the ledger as it goes, so that no stack is held twice."""

    def __init__(
        self,
        ledger: Ledger,
        mode: Mode,
        by_site_number: list[Location],
        mappings: list[Mapping],
        kernel: KernelSource,
    ) -> None:
        self._by_site_number = by_site_number
        self._mappings = mappings
        self._kernel = KernelLocations({parts_of(key)[0] for key in ledger.stacks}, kernel)
        self._roots = {
            outcome: Location(Function(f"[incomplete: {outcome}]", ""), None, 0)
            for outcome in Outcome
            if outcome.is_failure
        }
        outcomes = [parts_of(key)[2] for key in ledger.stacks]
        states = [parts_of(key)[3] for key in ledger.stacks]
        stacks = [self._stack(ledger.stacks.popitem()[0]) for _ in outcomes][::-1]

        roles = list(ledger.roles)
        role_labels = [_labels_of(role) for role in roles]
        self._samples_by_executable: dict[str, int] = {}
        self.samples: list[Sample] = []
        self.outcomes: dict[str, int] = {}
        thread = (-1, -1, -1)
        labels: dict[Outcome, Labels] = {}
        count = Count()
        for pid, tid, role, stack, samples, weight, items in ledger.rows():
            if thread != (pid, tid, role):
                thread, labels = (pid, tid, role), {}
            outcome = outcomes[stack]
            if outcome not in labels:
                ids: Labels = (("pid", pid), ("tid", tid))
                labels[outcome] = (*ids, *role_labels[role], _UNWIND_LABELS[outcome])
            count.samples, count.weight, count.items = samples, weight, items
            entry = mode.entry(stacks[stack], states[stack], count, labels[outcome])
            entry.taken = samples
            self.samples.append(entry)
            self.outcomes[outcome] = self.outcomes.get(outcome, 0) + samples
            totals, executable = self._samples_by_executable, roles[role][2]
            totals[executable] = totals.get(executable, 0) + samples

    def mappings(self) -> list[Mapping]:
        """pprof takes the first for the main program. Of several, that is the busiest."""
        weights = self._samples_by_executable
        user = sorted(self._mappings, key=lambda mapping: -weights.get(mapping.path, 0))
        return user + self._kernel.mappings

    def _stack(self, key: StackKey) -> list[Location]:
        kernel_stack, sites, outcome, _ = parts_of(key)
        locations = self._by_site_number
        kernel, root = self._kernel.by_stack[kernel_stack], self._roots.get(outcome)
        user = [locations[i64(read_i32_le(sites, at))] for at in range(0, i64(len(sites)), 4)]
        return kernel + user if root is None else [*kernel, *user, root]


_UNWIND_LABELS = {outcome: ("unwind", outcome.value) for outcome in Outcome}


def _labels_of(role: Role) -> Labels:
    process_name, thread_name, executable, cgroup = role
    known = {"executable": executable, "cgroup": cgroup} | owners(cgroup)
    present = [(name, value) for name, value in known.items() if value]
    return (("comm", process_name), ("thread", thread_name), *present)
