"""Return sites: the instructions behind calls. A call that ends in a tail callee ends there."""

from collections.abc import Collection

from ebpfprof.arch.instructions.effects import Flow
from ebpfprof.binary.plt import got_slot_of, got_slots, plt_section_at
from ebpfprof.uprobes.planning.entry import takes_probe
from ebpfprof.uprobes.planning.functions import Function, Functions
from ebpfprof.uprobes.planning.hosts import Hosts
from ebpfprof.uprobes.planning.sites import Exit, ExitKind, sites_of

_MAX_WRAPPER_DEPTH = 2
_MAX_RETURNS = 8
_PIECE_BYTES = 1 << 20
_OVERLAP_BYTES = 8  # a branch may lie across the end of a piece


def caller_at(address: int, hosts: Hosts, functions: Functions) -> Function | None:
    """The function of a return address, if a probe can go there."""
    if (host := hosts.around(address)) is None:
        return None
    function, body = host
    follows_call = any(each.end == address and each.flow is Flow.CALL for each in body.transfers)
    return function if follows_call and takes_probe(address, body, functions.code) else None


def return_sites(
    functions: Functions, starts: Collection[int], imports: Collection[str], limit: int
) -> tuple[dict[int, Function], set[int]]:
    """Of the direct calls to these functions, and to wrappers that only jump to them.

    Past the limit, the callees that have the fewest calls are served first. Also returns the
    starts that no direct branch leads to.
    """
    sites: dict[int, Function] = {}
    hosts, slots = Hosts(functions), got_slots(functions.tables.elf, imports)
    targets, seen, unreached = {*starts, *slots}, set(starts), set(starts)
    for _ in range(1 + _MAX_WRAPPER_DEPTH):
        if not targets:
            break
        by_target = _branches_to(functions, targets, slots)
        unreached -= by_target.keys()
        by_callee = sorted(by_target.values(), key=len)
        branches = [address for each in by_callee for address in each][: limit - len(sites)]
        targets, slots = set(), set()
        for address in sorted(branches):
            if (host := hosts.around(address)) is None:
                continue
            function, body = host
            transfer = body.next_transfer(address)
            if transfer and transfer.flow is Flow.CALL:
                if caller := caller_at(transfer.end, hosts, functions):
                    sites[transfer.end] = caller
            elif function.start not in seen and all(
                each is transfer or each.flow is Flow.CALL or each.target in body.instructions
                for each in body.transfers
            ):
                targets.add(function.start)
        seen |= targets
    return sites, unreached


def returns_of(start: int, hosts: Hosts, functions: Functions) -> list[Exit]:
    """Of a tail callee. Empty unless probes on them see each of its calls end."""
    callee = functions.covering(start)
    if callee is None or callee.start != start or callee.is_go:
        return []
    exits = [each for each in sites_of(callee, functions).exits if each.kind is not ExitKind.LOOP]
    # One that is a return site too might get the probe of a return site instead.
    is_plain = len(exits) <= _MAX_RETURNS and all(
        each.kind is ExitKind.RETURN and not caller_at(each.address, hosts, functions)
        for each in exits
    )
    return exits if is_plain else []


def _branches_to(functions: Functions, targets: set[int], slots: set[int]) -> dict[int, list[int]]:
    """Where branches may start, by their targets. Only the bytes are looked at."""
    elf, code = functions.tables.elf, functions.code
    found: dict[int, list[int]] = {}
    stubs = _stubs_of(functions, slots)
    targets = targets | stubs
    for segment in elf.code_segments():
        for start in range(segment.address, segment.address + segment.size, _PIECE_BYTES):
            piece = code.read(start, _PIECE_BYTES + _OVERLAP_BYTES)
            for address, target in code.scanner.direct_branches(piece, start):
                is_new = target in targets and address < start + _PIECE_BYTES
                if is_new and not plt_section_at(elf, address):
                    found.setdefault(target, []).append(address)
    return found


def _stubs_of(functions: Functions, slots: set[int]) -> set[int]:
    elf, code = functions.tables.elf, functions.code
    tables = [s for s in elf.sections if slots and s.is_code and plt_section_at(elf, s.address)]
    places = (at for s in tables for at in range(s.address, s.address + min(s.size, elf.size), 8))
    stubs = filter(None, map(code.stub_at, places))
    return {stub.start for stub in stubs if got_slot_of(elf, stub) in slots}
