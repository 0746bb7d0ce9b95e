"""A compiler may list its code only after that has been sampled. Such a stack is then complete."""

from ebpfprof.aggregate.ledger import StackKey
from ebpfprof.profile.model import MANAGED_PATHS, Location
from ebpfprof.unwind.outcome import Outcome


def settled(keys: list[StackKey], by_site_number: list[Location]) -> list[StackKey]:
    """Once all sites are named."""
    for index, key in enumerate(keys):
        if not isinstance(key, bytes) and key[2] is Outcome.NOT_IN_JIT_MAP:
            kernel, sites, _, state = key
            if not any(_is_nameless(by_site_number[n]) for n in memoryview(sites).cast("i")):
                keys[index] = (kernel, sites, Outcome.COMPLETE, state)
    return keys


def _is_nameless(location: Location) -> bool:
    mapping = location.mapping
    return (
        not location.function.system_name and mapping is not None and mapping.path in MANAGED_PATHS
    )
