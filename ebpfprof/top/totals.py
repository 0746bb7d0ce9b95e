"""The weight of each function over a span of time, per process and overall."""

from collections import Counter
from collections.abc import Mapping
from copy import copy
from operator import add
from typing import NamedTuple

from ebpfprof.capture.metadata import CaptureCounts
from ebpfprof.profile.model import Labels, Profile, Sample
from ebpfprof.report.summary import program_weights
from ebpfprof.report.waits import wait_weights
from ebpfprof.report.weights import FilesByFunction, FunctionWeights, total_weight

TRIMMED = "[trimmed]"


class HistoryLimits(NamedTuple):
    functions: int = 40_000
    processes: int = 2_000
    entries: int = 160_000  # functions, summed over all processes
    stack_words: int = 1_500_000


class ProcessKey(NamedTuple):
    """Includes the name, so an exec or a reused pid counts as a new process."""

    pid: int
    name: str


OTHERS = ProcessKey(0, "[others]")


class FunctionTotals:
    """Self and total weights by function name, for one process or for all."""

    def __init__(self) -> None:
        self.weight = 0
        self.own: Counter[str] = Counter()
        self.total: Counter[str] = Counter()
        self.states: Counter[str] = Counter()  # wait time by thread state
        self.owner = ""  # a process's container or unit

    def add(self, other: "FunctionTotals") -> None:
        self.weight += other.weight
        self.own.update(other.own)
        self.total.update(other.total)
        self.states.update(other.states)
        self.owner = other.owner

    def renamed(self, names: Mapping[str, str]) -> "FunctionTotals":
        result = copy(self)
        result.own, result.total = _renamed(self.own, names), _renamed(self.total, names)
        result.states = self.states.copy()
        return result

    def keep_heaviest(self, count: int) -> None:
        self.total = Counter(dict(self.total.most_common(count)))
        self.own = Counter({n: w for n, w in self.own.items() if n in self.total and n != TRIMMED})
        self.own[TRIMMED] = self.total[TRIMMED] = self.weight - self.own.total()


def _renamed(weights: Counter[str], names: Mapping[str, str]) -> Counter[str]:
    result = weights.copy()
    moved = [(names[old], result.pop(old)) for old in weights.keys() & names.keys()]
    for new, weight in moved:
        result[new] += weight
    return result


class Totals:
    """All figures that top shows for a span of time."""

    def __init__(self) -> None:
        self.duration_ns = 0
        self.counts = CaptureCounts()
        self.outcomes: Counter[str] = Counter()
        self.overall = FunctionTotals()
        self.processes: dict[ProcessKey, FunctionTotals] = {}
        self.files: FilesByFunction = {}

    def add(self, other: "Totals") -> None:
        self.duration_ns += other.duration_ns
        self.counts = CaptureCounts(*map(add, self.counts, other.counts))
        self.outcomes.update(other.outcomes)
        self.overall.add(other.overall)
        for process, weights in other.processes.items():
            self.processes.setdefault(process, FunctionTotals()).add(weights)
        self.add_files(other.files)

    def add_files(self, files: FilesByFunction) -> None:
        """Two files per name are enough to show "several". The sets are shared: never mutate."""
        for name, new in files.items():
            known = self.files.setdefault(name, new)
            if len(known) < 2 and not new <= known:
                self.files[name] = known | new

    def renamed(self, names: Mapping[str, str]) -> "Totals":
        result = copy(self)
        result.outcomes, result.overall = self.outcomes.copy(), self.overall.renamed(names)
        result.processes = {
            each: weights.renamed(names) for each, weights in self.processes.items()
        }
        result.files = {names.get(name, name): files for name, files in self.files.items()}
        return result

    def of(self, process: ProcessKey | None) -> FunctionTotals:
        return self.overall if process is None else self.processes.get(process) or FunctionTotals()

    def enforce(self, limits: HistoryLimits) -> None:
        """Cuts whatever exceeds its limit to half of it, so that cuts are rare."""
        for weights in (self.overall, *self.processes.values()):
            if len(weights.total) > limits.functions:
                weights.keep_heaviest(limits.functions // 2)
        if len(self.files) > limits.functions:
            self.files = {n: files for n, files in self.files.items() if n in self.overall.total}
        entries = sum(len(weights.total) for weights in self.processes.values())
        if len(self.processes) > limits.processes or entries > limits.entries:
            self._fold_light_processes(entries, limits)

    def _fold_light_processes(self, entries: int, limits: HistoryLimits) -> None:
        others = self.processes.pop(OTHERS, None) or FunctionTotals()
        for process in sorted(self.processes, key=lambda each: self.processes[each].weight):
            if len(self.processes) <= limits.processes // 2 and entries <= limits.entries // 2:
                break
            weights = self.processes.pop(process)
            others.weight += weights.weight
            entries -= len(weights.total)
        self.processes[OTHERS] = others


def totals_of(profile: Profile, counts: CaptureCounts, outcomes: dict[str, int]) -> Totals:
    totals = Totals()
    totals.duration_ns, totals.counts = profile.duration_ns, counts
    totals.outcomes.update(outcomes)
    for process, samples in by_process(profile).items():
        part = profile._replace(samples=samples)
        functions = FunctionWeights(part)
        weights = totals.processes[process] = FunctionTotals()
        weights.weight = total_weight(part)
        weights.own, weights.total = functions.own, functions.totals()
        [program] = program_weights(part._replace(samples=samples[-1:]))
        weights.owner = program.owner
        if profile.sample_types[profile.default_type].name == "off_cpu":
            weights.own = Counter()
            for wait, time in wait_weights(part).items():
                weights.own[wait.place.function] += time
                weights.states[wait.state] += time
        totals.overall.add(weights)
        totals.add_files(functions.files)
    return totals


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
