"""Probe sites in the middle of other functions: return sites, and entries of inlined copies.

A return site is the instruction after a call. A traced call that made a tail call ends there.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from ebpfprof.arch.instructions.effects import Flow
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.plt import got_slot_of, got_slots, plt_section_at
from ebpfprof.runtimes.registry import is_go_program
from ebpfprof.uprobes.planning.body import FunctionBody, UncertainCodeError
from ebpfprof.uprobes.planning.dwarf.inlining import TracedInstance
from ebpfprof.uprobes.planning.functions import ElfFunction, FileFunctions
from ebpfprof.uprobes.planning.sites import ExitKind, FunctionExit, probe_sites_of, refusal_of

_MAX_WRAPPER_DEPTH = 2
_MAX_RETURNS = 8
_PIECE_BYTES = 1 << 20
_OVERLAP_BYTES = 8  # a branch may lie across the end of a piece

Ranges = Sequence[tuple[int, int]]


class EnclosingFunctions:
    """Finds the function around an address. It caches the last one, so sort the addresses."""

    def __init__(self, functions: FileFunctions) -> None:
        self._functions = functions
        self._last: tuple[ElfFunction, FunctionBody | None] | None = None

    def around(self, address: int) -> tuple[ElfFunction, FunctionBody] | None:
        """None unless an instruction starts there, in code that can have probes."""
        if self._last is None or not self._last[0].start <= address < self._last[0].end:
            if (function := self._covering(address)) is None:
                return None
            self._last = function, self._body_of(function)
        function, body = self._last
        return (function, body) if body and address in body.instructions else None

    def caller_at(self, address: int) -> ElfFunction | None:
        """The function that contains a return address, if a probe can go there."""
        if (around := self.around(address)) is None:
            return None
        function, body = around
        if not any(each.end == address and each.flow is Flow.CALL for each in body.transfers):
            return None
        return function if body.can_probe_at(address) else None

    def callee_returns(self, start: int) -> list[FunctionExit]:
        """The returns of a tail callee. Empty unless probes on them would see every call end."""
        callee = self._functions.covering(start)
        if callee is None or callee.start != start or callee.is_go:
            return []
        exits = probe_sites_of(callee, self._functions).exits
        ends = [each for each in exits if each.kind is not ExitKind.LOOP]
        # A return that is also a return site might get that site's probe instead.
        is_plain = len(ends) <= _MAX_RETURNS and all(
            each.kind is ExitKind.RETURN and not self.caller_at(each.address) for each in ends
        )
        return ends if is_plain else []

    def _covering(self, address: int) -> ElfFunction | None:
        """Prefers the FDE, since symbols are slow to read. Thumb code and Go need the symbols."""
        tables, arch = self._functions.tables, self._functions.code.arch
        fde = tables.fde_if_valid(address)
        if fde is None or arch.instruction_set_mask or is_go_program(tables.elf):
            return self._functions.covering(address)
        return ElfFunction("", (), fde.start, fde.end, is_global=False, is_thumb=False, is_go=False)

    def _body_of(self, function: ElfFunction) -> FunctionBody | None:
        if function.start < function.end and not refusal_of(function, self._functions):
            with suppress(UncertainCodeError, BadFileError):
                body = FunctionBody(self._functions.code, function.start)
                body.add(function.start, function.end)
                body.check_flow()
                return body
        return None


def return_sites(
    functions: FileFunctions, starts: Collection[int], imports: Collection[str], limit: int
) -> tuple[dict[int, ElfFunction], set[int]]:
    """The return sites of direct calls to these functions, or to wrappers that jump to them.

    Callees with few calls have priority within the limit. Also returns the starts that no direct
    branch reaches.
    """
    sites: dict[int, ElfFunction] = {}
    enclosing, slots = EnclosingFunctions(functions), got_slots(functions.tables.elf, imports)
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
            if (around := enclosing.around(address)) is None:
                continue
            function, body = around
            transfer = body.next_transfer(address)
            if transfer and transfer.flow is Flow.CALL:
                if caller := enclosing.caller_at(transfer.end):
                    sites[transfer.end] = caller
            elif function.start not in seen and all(
                each is transfer or each.flow is Flow.CALL or each.target in body.instructions
                for each in body.transfers
            ):
                targets.add(function.start)
        seen |= targets
    return sites, unreached


def _branches_to(
    functions: FileFunctions, targets: set[int], slots: set[int]
) -> dict[int, list[int]]:
    """The addresses of possible branches, by target. The code is searched, not decoded."""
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


def _stubs_of(functions: FileFunctions, slots: set[int]) -> set[int]:
    elf, code = functions.tables.elf, functions.code
    tables = [s for s in elf.sections if slots and s.is_code and plt_section_at(elf, s.address)]
    places = (at for s in tables for at in range(s.address, s.address + min(s.size, elf.size), 8))
    stubs = filter(None, map(code.stub_at, places))
    return {stub.start for stub in stubs if got_slot_of(elf, stub) in slots}


def inlined_entry(address: int, instance: TracedInstance, body: FunctionBody) -> int | None:
    """An instruction that runs exactly once for each call of an inlined copy, if there is one."""
    ranges, instructions = instance.ranges, body.instructions
    # Without a marked entry it is the start of a range, which may pad the head of a loop.
    while not instance.has_entry and body.code.scanner.is_padding(instructions[address]):
        if (address := address + len(instructions[address])) not in instructions:
            return None
    transfer = body.next_transfer(address)
    last = transfer.address if transfer else body.parts[0][1]
    if address in body.jump_targets:
        # An entry that has no code of its own gets the address of whatever follows it.
        runs_into_copy = any(start <= last and address < end for start, end in ranges)
        if not runs_into_copy or _heads_own_loop(address, ranges, body):
            return None
    return next(filter(body.can_probe_at, _basic_block(address, last, body)), None)


def _basic_block(address: int, last: int, body: FunctionBody) -> Iterator[int]:
    """Instructions that run exactly when this one does: itself, later ones, and earlier ones."""
    at = address
    while at <= last and at in body.instructions and (at == address or at not in body.jump_targets):
        yield at
        at += len(body.instructions[at])
    while address not in body.jump_targets and (before := body.before(address)) is not None:
        if body.transfer_at(before):
            return
        yield (address := before)


def _heads_own_loop(address: int, ranges: Ranges, body: FunctionBody) -> bool:
    """Whether the copy starts with a loop of its own, not the caller's. True when in doubt."""

    def is_inside(at: int) -> bool:
        return any(start <= at < end for start, end in ranges)

    for back in body.transfers:
        if back.target == address <= back.address and is_inside(back.address):
            between = (each for each in body.transfers if address <= each.address < back.address)
            code = (at for at in range(address, back.address) if at in body.instructions)
            if all(map(is_inside, code)) or not all(each.may_fall_through for each in between):
                return True
    return False
