"""Locations that came as bare addresses."""

from ebpfprof.profile.model import Function, Location, Mapping


def nameless(mapping: Mapping | None) -> Function:
    """As pprof shows them. A name for each address would only scatter the weight."""
    file = mapping.path.rpartition("/")[2] if mapping else ""
    return Function(f"[{file}]" if file else "<unknown>", "")


def is_nameless(location: Location) -> bool:
    return location.function == nameless(location.mapping)
