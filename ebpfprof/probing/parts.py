"""Tells a jump to another function from a jump to a part that the compiler has moved away."""

from ebpfprof.arch.instructions.effects import Flow
from ebpfprof.arch.scanning.scanner import Transfer
from ebpfprof.probing.body import Body
from ebpfprof.probing.catalog import Catalog, Extent
from ebpfprof.probing.code import Code

_MAX_PEEKED_BYTES = 4096


def add_cold_parts(body: Body, catalog: Catalog, code: Code) -> None:
    pending = _outward(body.transfers, body)
    while pending:
        jump, target = pending.pop()
        if target in body or code.stub_at(target) or code.scanner.through_helper(jump, code.read):
            continue
        extent = catalog.covering(target)
        if extent and extent.start < extent.end and _is_part(extent, jump, body, code):
            pending += _outward(body.add(extent.start, extent.end), body)


def _outward(transfers: list[Transfer], body: Body) -> list[tuple[Transfer, int]]:
    return [
        (jump, jump.target)
        for jump in transfers
        if jump.flow is Flow.JUMP
        and jump.target is not None
        and jump.target not in body.instructions
    ]


def _is_part(extent: Extent, jump: Transfer, body: Body, code: Code) -> bool:
    if extent.aliases:
        return extent.is_cold
    # No function starts with a frame, is entered with one, or jumps into the middle of another.
    if code.has_frame_by_tables(extent.start) or code.has_frame_by_tables(jump.address):
        return True
    if jump.target != extent.start and extent.start in body.jump_targets():
        return True
    instructions = code.instructions(
        extent.start, min(extent.end, extent.start + _MAX_PEEKED_BYTES)
    )
    return any(
        back.flow is Flow.JUMP and back.target != body.start and back.target in body.instructions
        for back in code.scanner.transfers(instructions)
    )
