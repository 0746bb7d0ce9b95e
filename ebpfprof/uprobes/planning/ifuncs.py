"""The implementations among which an ifunc's resolver chooses."""

from ebpfprof.uprobes.planning.catalog import Catalog, Extent
from ebpfprof.uprobes.planning.code import Code

_MAX_RESOLVER_BYTES = 4096
_MAX_HELPERS = 8


def implementations(resolver: Extent, catalog: Catalog, code: Code) -> list[Extent]:
    """The functions whose addresses it computes; failing that, those that its helpers do."""
    if any(alias.is_thumb for alias in resolver.aliases):
        return []
    if found := _functions_named_in(resolver, catalog, code):
        return found
    transfers = code.scanner.transfers(code.instructions(resolver.start, _end(resolver)))
    helpers = [catalog.starting_at(each.target) for each in transfers if each.target]
    return [
        function
        for helper in [*filter(None, helpers)][:_MAX_HELPERS]
        for function in _functions_named_in(helper, catalog, code)
    ]


def _functions_named_in(extent: Extent, catalog: Catalog, code: Code) -> list[Extent]:
    found = {}
    for address in code.addresses(code.instructions(extent.start, _end(extent))):
        # An address outside the code may be a slot of the GOT, which holds the function's.
        start = address if code.is_executable(address) else code.pointer_at(address)
        start &= ~code.arch.instruction_set_mask
        function = catalog.starting_at(start) if code.is_executable(start) else None
        if function and start != extent.start and not code.stub_at(start):
            found[start] = function
    return list(found.values())


def _end(extent: Extent) -> int:
    return min(extent.end, extent.start + _MAX_RESOLVER_BYTES)
