"""From a finished tally to a profile's samples and mappings."""

from collections import Counter

from ebpfprof.aggregate.kernel_locations import KernelLocations
from ebpfprof.aggregate.methods import MethodUse
from ebpfprof.aggregate.site_names import UserLocations
from ebpfprof.aggregate.tally import Tally, ThreadTally
from ebpfprof.events import FileSource, Thread
from ebpfprof.native import i64, read_i32_le
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Labels, Location, Mapping, Sample
from ebpfprof.unwind.outcome import Outcome


class Builder:
    """Empties the tally as it goes, so that no stack is held twice."""

    def __init__(self, tally: Tally, files: FileSource, with_lines: bool = True) -> None:
        kernel_stacks = {key[0] for thread in tally.threads.values() for key in thread.stacks}
        self._kernel = KernelLocations(kernel_stacks, files)
        self._user = UserLocations(tally.unwinder.table.sites, with_lines)
        self.method_use = MethodUse(tally.unwinder.table.sites, self._user.by_site_number)
        self._roots = {
            outcome: Location(Function(f"[incomplete: {outcome}]", ""), None, 0)
            for outcome in Outcome
            if outcome.is_failure
        }
        self._samples_by_program: Counter[Image | None] = Counter()
        self.samples: list[Sample] = []
        for thread in list(tally.threads):
            self._add_thread(thread, tally.threads.pop(thread))

    def mappings(self) -> list[Mapping]:
        """pprof takes the first for the main program. Of several, that is the busiest."""
        user, weights = self._user.mappings, self._samples_by_program
        images = sorted(user, key=lambda image: -weights[image])
        return [mapping for image in images for mapping in user[image]] + self._kernel.mappings

    def _add_thread(self, thread: Thread, tally: ThreadTally) -> None:
        labels: dict[Outcome, Labels] = {}
        total = 0
        while tally.stacks:
            (kernel_stack, sites, outcome), count = tally.stacks.popitem()
            if outcome not in labels:
                labels[outcome] = _labels(thread, outcome)
            stack = self._kernel.by_stack[kernel_stack] + self._user_stack(sites)
            if outcome in self._roots:
                stack.append(self._roots[outcome])
            self.samples.append(Sample(stack, (count.samples, count.weight), labels[outcome]))
            total += count.samples
        self._samples_by_program[tally.program] += total

    def _user_stack(self, sites: bytes) -> list[Location]:
        locations = self._user.by_site_number
        return [locations[i64(read_i32_le(sites, offset))] for offset in range(0, len(sites), 4)]


def _labels(thread: Thread, outcome: Outcome) -> Labels:
    return (
        ("pid", thread.pid),
        ("tid", thread.tid),
        ("comm", thread.process_name),
        ("thread", thread.name),
        ("unwind", outcome.value),
    )
