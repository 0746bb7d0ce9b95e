"""What the local store costs: the writer's CPU and memory, and queries over a simulated day."""

import argparse
import gc
import os
import random
import resource
import tempfile
import time
from collections import Counter
from itertools import accumulate, pairwise
from statistics import median

from costs import EBPFPROF, measure

from ebpfprof.profile.model import Function, Line, Location, Mapping, Profile, Sample, ValueType
from ebpfprof.store.window import ProfileWindow
from ebpfprof.store.writer import Retention, StoreWriter

MIDNIGHT_S = 1_767_225_600  # 2026-01-01T00:00:00Z
WINDOW_NS = 10 * 10**9
PERIOD_NS = 10**9 // 19
SAMPLES_PER_WINDOW = 400
PROGRAMS, PODS_PER_PROGRAM, FUNCTIONS_PER_PROGRAM, LINES_PER_FUNCTION = 10, 4, 800, 3
TYPES = (ValueType("samples", "count"), ValueType("cpu", "nanoseconds"))
DAY = ("--since", "2026-01-01T00:00Z", "--until", "2026-01-02T00:00Z")
RAGGED = ("--since", "2026-01-01T00:07:10Z", "--until", "2026-01-01T23:52:30Z")
HALVES = ("--since", "2026-01-01T12:00Z", *DAY[2:], "--diff-since", DAY[1])
QUERIES = {
    "a day's hottest functions": DAY,
    "the same, with both ends inside an hour": RAGGED,
    "a day, by service": (*DAY, "--by", "service"),
    "a day of one service, with `-o`": (*DAY, "--label", "service=app3", "-o", "one.pb.gz"),
    "a day of everything, with `-o`": (*DAY, "-o", "all.pb.gz"),
    "one half of the day against the other": HALVES,
    "an hour": ("--since", "2026-01-01T12:00Z", "--until", "2026-01-01T13:00Z"),
}


class Host:
    """Its stacks follow Zipf's law: a few are hot, and most are rare."""

    def __init__(self, stack_count):
        self._random = random.Random(1)
        self._mappings = [
            Mapping(f"/usr/bin/app{n}", 0, 1 << 24, 0, f"{n:040x}", True) for n in range(PROGRAMS)
        ]
        trees = [self._stacks(mapping, stack_count // PROGRAMS) for mapping in self._mappings]
        pods = [
            [_labels(program, pod) for pod in range(PODS_PER_PROGRAM)]
            for program in range(PROGRAMS)
        ]
        self._stacks_by_rank = [
            (stack, pods[program])
            for stacks in zip(*trees, strict=True)
            for program, stack in enumerate(stacks)
        ]
        self._ranks = range(len(self._stacks_by_rank))
        self._odds = list(accumulate(1 / (rank + 10) for rank in self._ranks))

    def window(self, number):
        ranks = self._random.choices(self._ranks, cum_weights=self._odds, k=SAMPLES_PER_WINDOW)
        pods = self._random.choices(range(PODS_PER_PROGRAM), k=SAMPLES_PER_WINDOW)
        samples = []
        for (rank, pod), count in Counter(zip(ranks, pods, strict=True)).items():
            stack, labels = self._stacks_by_rank[rank]
            samples.append(Sample(stack, (count, count * PERIOD_NS), labels[pod]))
        start_ns = MIDNIGHT_S * 10**9 + number * WINDOW_NS
        profile = Profile(
            TYPES, 1, TYPES[1], PERIOD_NS, start_ns, WINDOW_NS, self._mappings, samples
        )
        return ProfileWindow(f"{number:032x}", "cpu", {"host": "web-17", "zone": "north"}, profile)

    def _stacks(self, mapping, count):
        """Each branches off an earlier one, so that they form a call tree."""
        pick, between = self._random.choices, self._random.randint
        locations = self._locations(mapping)
        stacks = [pick(locations, k=30)]
        while len(stacks) < count:
            parent = stacks[int(len(stacks) * self._random.random() ** 2)]
            callers = parent[between(0, min(8, len(parent) - 6)) :][-100:]
            stacks.append(pick(locations, k=between(1, 7)) + callers)
        return stacks

    def _locations(self, mapping):
        program = os.path.basename(mapping.path)
        functions = []
        for n in range(FUNCTIONS_PER_PROGRAM):
            name = f"{program}::module{n % 40}::Handler{self._random.getrandbits(32):x}::run"
            functions.append(Function(name, f"_ZN{name}Ev", f"/src/{program}/{n % 40}.cc", n))
        return [
            Location(function, mapping, 256 * n + line, n + line, self._inlined(functions))
            for n, function in enumerate(functions)
            for line in range(LINES_PER_FUNCTION)
        ]

    def _inlined(self, functions):
        return (Line(self._random.choice(functions), 9),) if self._random.random() < 0.2 else ()


def _labels(program, pod):
    name = f"app{program}"
    container = f"{hash((program, pod)) % (1 << 48):012x}"
    return (("service", name), ("comm", name), ("pod", f"{name}-{pod}"), ("container", container))


def write(folder, host, window_count, restarts):
    gc.set_threshold(1_000_000)  # as in the command
    before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    others_s = time.process_time() - time.thread_time()
    rows = frames = written = 0
    bounds = [window_count * run // (restarts + 1) for run in range(restarts + 2)]
    for first, end in pairwise(bounds):
        writer = StoreWriter(folder, Retention(7 * 86400, 1 << 32))
        for number in range(first, end):
            window = host.window(number)
            rows += len(window.profile.samples)
            frames += sum(len(sample.stack) for sample in window.profile.samples)
            writer.submit(window)
            if number % 2 == 0:
                writer.flush()
        writer.close()
        written += writer.counts().written
    cpu_s = time.process_time() - time.thread_time() - others_s
    grown_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib
    counts = writer.counts()
    assert written == window_count, counts
    print(
        f"{window_count:,} windows of {rows / window_count:.0f} distinct samples, "
        f"{frames / rows:.0f} frames deep: {cpu_s / window_count * 1e3:.1f} ms of CPU each, "
        f"{grown_kib / 1024:.0f} MB more memory at the peak, "
        f"{counts.stored_bytes / 1e6:.0f} MB on disk"
    )


def query(folder, rounds):
    print("| query | wall, s | CPU, s | MB |\n|---|--:|--:|--:|")
    for title, arguments in QUERIES.items():
        costs = [measure(EBPFPROF, "query", "--store", folder, *arguments) for _ in range(rounds)]
        cpu_s, wall_s, peak_mb = (median(cost[n] for cost in costs) for n in range(3))
        print(f"| {title} | {wall_s:.2f} | {cpu_s:.2f} | {peak_mb:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stacks", type=int, default=100_000, help="distinct ones on the host")
    parser.add_argument("--store", help="keep the day here, or use the one that is here")
    parser.add_argument("--restarts", type=int, default=0, help="each starts a new dictionary")
    parser.add_argument("--rounds", type=int, default=1, help="a figure is their median")
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = os.path.abspath(parsed.store or os.path.join(scratch, "store"))
        os.chdir(scratch)
        if not os.path.exists(folder):
            write(folder, Host(parsed.stacks), 8640, parsed.restarts)
        query(folder, parsed.rounds)


if __name__ == "__main__":
    main()
