"""Outcomes that are known only once a stack is named.

A compiler may list its code after that has been sampled, and naming a file can fail.
"""

from ebpfprof.pipeline.packed_counts import StackKey, parts_of
from ebpfprof.profile.model import MANAGED_PATHS, Location
from ebpfprof.unwind.outcome import Outcome


def with_final_outcomes(
    keys: list[StackKey], by_site_number: list[Location], failures: dict[int, Outcome]
) -> list[StackKey]:
    for index, key in enumerate(keys):
        if not isinstance(key, bytes) and key[2] is Outcome.NOT_IN_JIT_MAP:
            kernel, sites, _, state = key
            if not any(_is_nameless(by_site_number[n]) for n in memoryview(sites).cast("i")):
                keys[index] = (kernel, sites, Outcome.COMPLETE, state)
    for index, key in enumerate(keys if failures else []):
        kernel, sites, outcome, state = parts_of(key)
        failed = [failures[n] for n in memoryview(sites).cast("i") if n in failures]
        if failed and outcome is Outcome.COMPLETE:
            keys[index] = (kernel, sites, failed[0], state)
    return keys


def _is_nameless(location: Location) -> bool:
    mapping = location.mapping
    return (
        not location.function.system_name and mapping is not None and mapping.path in MANAGED_PATHS
    )
