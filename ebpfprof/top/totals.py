"""The figures of a span of time: each function's weight, in each process and in all."""

from collections import Counter
from collections.abc import Mapping
from copy import copy
from operator import add
from typing import NamedTuple

from ebpfprof.capture.metadata import CaptureCounts
from ebpfprof.profile.model import Labels, Profile, Sample
from ebpfprof.report.functions import Files, FunctionWeights, total_weight
from ebpfprof.report.programs import program_weights
from ebpfprof.report.waits import wait_weights

TRIMMED = "[trimmed]"


class HistoryLimits(NamedTuple):
    """Of what a history keeps."""

    functions: int = 40_000
    processes: int = 2_000
    entries: int = 160_000  # functions in processes
    stack_words: int = 1_500_000


class ProcessKey(NamedTuple):
    """With its name, an exec or a pid that is used again makes a new one."""

    pid: int
    name: str


OTHERS = ProcessKey(0, "[others]")


class FunctionTotals:
    def __init__(self) -> None:
        self.weight = 0
        self.own: Counter[str] = Counter()
        self.total: Counter[str] = Counter()
        self.states: Counter[str] = Counter()  # of waits
        self.owner = ""  # a process's container or unit

    def add(self, other: "FunctionTotals") -> None:
        self.weight += other.weight
        self.own.update(other.own)
        self.total.update(other.total)
        self.states.update(other.states)
        self.owner = other.owner

    def renamed(self, names: Mapping[str, str]) -> "FunctionTotals":
        twin = copy(self)
        twin.own, twin.total, twin.states = Counter(), Counter(), self.states.copy()
        for old, new in ((self.own, twin.own), (self.total, twin.total)):
            for name, weight in old.items():
                new[names.get(name, name)] += weight
        return twin

    def keep_heaviest(self, count: int) -> None:
        self.total = Counter(dict(self.total.most_common(count)))
        self.own = Counter({n: w for n, w in self.own.items() if n in self.total and n != TRIMMED})
        self.own[TRIMMED] = self.total[TRIMMED] = self.weight - self.own.total()


class Totals:
    def __init__(self) -> None:
        self.duration_ns = 0
        self.counts = CaptureCounts()
        self.outcomes: Counter[str] = Counter()
        self.overall = FunctionTotals()
        self.processes: dict[ProcessKey, FunctionTotals] = {}
        self.files: Files = {}

    def add(self, other: "Totals") -> None:
        self.duration_ns += other.duration_ns
        self.counts = CaptureCounts(*map(add, self.counts, other.counts))
        self.outcomes.update(other.outcomes)
        self.overall.add(other.overall)
        for process, tally in other.processes.items():
            self.processes.setdefault(process, FunctionTotals()).add(tally)
        self.add_files(other.files)

    def add_files(self, files: Files) -> None:
        """Two are enough to know that a name has several. The sets are shared, and never change."""
        for name, new in files.items():
            known = self.files.setdefault(name, new)
            if len(known) < 2 and not new <= known:
                self.files[name] = known | new

    def renamed(self, names: Mapping[str, str]) -> "Totals":
        twin = copy(self)
        twin.outcomes, twin.overall = self.outcomes.copy(), self.overall.renamed(names)
        twin.processes = {each: tally.renamed(names) for each, tally in self.processes.items()}
        twin.files = {names.get(name, name): files for name, files in self.files.items()}
        return twin

    def of(self, process: ProcessKey | None) -> FunctionTotals:
        return self.overall if process is None else self.processes.get(process) or FunctionTotals()

    def keep_within(self, bounds: HistoryLimits) -> None:
        """Whatever goes over its bound is cut to half of it, so that this is seldom needed."""
        for tally in (self.overall, *self.processes.values()):
            if len(tally.total) > bounds.functions:
                tally.keep_heaviest(bounds.functions // 2)
        if len(self.files) > bounds.functions:
            self.files = {n: files for n, files in self.files.items() if n in self.overall.total}
        entries = sum(len(tally.total) for tally in self.processes.values())
        if len(self.processes) > bounds.processes or entries > bounds.entries:
            self._fold_light_processes(entries, bounds)

    def _fold_light_processes(self, entries: int, bounds: HistoryLimits) -> None:
        others = self.processes.pop(OTHERS, None) or FunctionTotals()
        for process in sorted(self.processes, key=lambda each: self.processes[each].weight):
            if len(self.processes) <= bounds.processes // 2 and entries <= bounds.entries // 2:
                break
            tally = self.processes.pop(process)
            others.weight += tally.weight
            entries -= len(tally.total)
        self.processes[OTHERS] = others


def totals_of(profile: Profile, counts: CaptureCounts, outcomes: dict[str, int]) -> Totals:
    sums = Totals()
    sums.duration_ns, sums.counts, sums.outcomes = profile.duration_ns, counts, Counter(outcomes)
    for process, samples in by_process(profile).items():
        part = profile._replace(samples=samples)
        weights = FunctionWeights(part)
        tally = sums.processes[process] = FunctionTotals()
        tally.weight, tally.own, tally.total = total_weight(part), weights.own, weights.totals()
        [program] = program_weights(part._replace(samples=samples[-1:]))
        tally.owner = program.owner
        if is_of_waits(profile):
            tally.own = Counter()
            for wait, time in wait_weights(part).items():
                tally.own[wait.place.function] += time
                tally.states[wait.state] += time
        sums.overall.add(tally)
        sums.add_files(weights.files)
    return sums


def is_of_waits(profile: Profile) -> bool:
    return profile.sample_types[profile.default_type].name == "off_cpu"


def by_process(profile: Profile) -> dict[ProcessKey, list[Sample]]:
    groups: dict[ProcessKey, list[Sample]] = {}
    known: dict[Labels, list[Sample]] = {}
    for sample in profile.samples:
        if sample.values[profile.default_type]:
            if (group := known.get(sample.labels)) is None:
                labels = dict(sample.labels)
                process = ProcessKey(int(labels.get("pid", 0)), str(labels.get("comm", "")))
                group = known[sample.labels] = groups.setdefault(process, [])
            group.append(sample)
    return groups


Tally = FunctionTotals  # FORWARD  # noqa  # fmt: skip
Sums = Totals  # FORWARD  # noqa  # fmt: skip
sums_of = totals_of  # FORWARD  # noqa  # fmt: skip
Bounds = HistoryLimits  # FORWARD  # noqa  # fmt: skip
Process = ProcessKey  # FORWARD  # noqa  # fmt: skip
