"""Finds the parts of a function that the compiler has moved away, as being seldom run."""

from ebpfprof.arch.instructions.effects import Flow
from ebpfprof.arch.scanning.scanner import Transfer
from ebpfprof.uprobes.planning.body import Body
from ebpfprof.uprobes.planning.catalog import Catalog, Extent
from ebpfprof.uprobes.planning.code import Code

_MAX_PEEKED_BYTES = 4096


class PartFinder:
    def __init__(self, body: Body, catalog: Catalog, code: Code) -> None:
        self._body = body
        self._catalog = catalog
        self._code = code

    def add_parts(self) -> None:
        pending, asked = self._outward(self._body.transfers) + self._unseen(), set()
        while pending:
            self._body.parse_budget.tick()
            address = pending.pop()
            if address in asked or address in self._body or self._code.stub_at(address):
                continue
            asked.add(address)
            extent = self._catalog.covering(address)
            if self._is_veneer(address):
                self._body.add(address, address + self._code.scanner.veneer_bytes)
            elif extent and extent.start < extent.end and self._is_part(extent, address):
                pending += self._outward(self._body.add(extent.start, extent.end))

    def _outward(self, transfers: list[Transfer]) -> list[int]:
        """Leaves out millicode, which has a frame at its start as a part does."""
        return [
            jump.target
            for jump in transfers
            if jump.flow is Flow.JUMP
            and jump.target is not None
            and jump.target not in self._body.instructions
            and not self._code.scanner.through_helper(jump, self._code.read)
        ]

    def _unseen(self) -> list[int]:
        """Where a part may be to which only a switch or an exception leads."""
        start = self._body.start
        has_switch = any(each.flow is Flow.COMPUTED_JUMP for each in self._body.transfers)
        if not has_switch and not self._code.has_landing_pads(start):
            return []
        following = self._next_described()
        return self._catalog.cold_starts(start) if following is None else [following]

    def _is_veneer(self, address: int) -> bool:
        """It runs an instruction that the linker has taken out, and jumps back behind the gap."""
        size = self._code.scanner.veneer_bytes
        return size > 0 and any(
            back.flow is Flow.JUMP and back.end == address + size and self._is_inner(back.target)
            for back in self._transfers(address, address + size)
        )

    def _is_part(self, extent: Extent, entered_at: int) -> bool:
        if extent.aliases:
            return extent.is_cold
        # No function starts with a frame, or jumps into the middle of the one that jumps to it.
        if self._code.frames.is_up_by_tables(extent.start):
            return True
        # A part lies below its function; a neighbour above may just share its tail.
        is_below = extent.start < self._body.start
        is_jumped_to = entered_at in self._body.jump_targets
        if is_below and is_jumped_to and extent.start == self._next_described():
            return True
        if not is_below and not is_jumped_to:
            return False
        peeked = self._transfers(extent.start, min(extent.end, extent.start + _MAX_PEEKED_BYTES))
        return any(back.flow is Flow.JUMP and self._is_inner(back.target) for back in peeked)

    def _next_described(self) -> int | None:
        return self._code.next_in_unwind_table(self._body.start)

    def _is_inner(self, address: int | None) -> bool:
        return address != self._body.start and address in self._body.instructions

    def _transfers(self, start: int, end: int) -> list[Transfer]:
        return self._code.scanner.transfers(self._code.instructions(start, end))
