"""How many of a file's functions get all their probes, and how fast: probe_sites.py FILE..."""

import sys
from collections import Counter
from time import process_time

from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.tables import ElfTables
from ebpfprof.uprobes.planning.functions import FileFunctions
from ebpfprof.uprobes.planning.sites import probe_sites_of


def measure(path):
    with open(path, "rb") as file:
        functions = FileFunctions(ElfTables(Elf(file.fileno()), DebugSearch(), None), path)
        if not (every := functions.matching(["*"])):
            sys.exit(f"{path} has no function symbols")
        start = process_time()
        found = [probe_sites_of(function, functions) for function in every]
        rate = len(found) / (process_time() - start)
    entry_only = sum(bool(sites.entry_only) for sites in found) / len(found)
    refused = sum(bool(sites.refusal) for sites in found) / len(found)
    shares = f"{entry_only:.1%} entry only, {refused:.1%} refused"
    print(f"{path}: {len(found)} functions, {shares}, {rate:.0f} a second")
    reasons = Counter(sites.entry_only or sites.refusal for sites in found)
    for reason, count in reasons.most_common():
        if reason:
            print(f"{count:8} {reason}")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        measure(argument)
