"""Where the probe of an inlined copy goes: on an instruction that runs once for each call."""

from collections.abc import Iterator, Sequence

from ebpfprof.uprobes.planning.body import Body
from ebpfprof.uprobes.planning.code import Code
from ebpfprof.uprobes.planning.debug_info import Instance
from ebpfprof.uprobes.planning.entry import takes_probe

Ranges = Sequence[tuple[int, int]]


def inlined_entry(address: int, instance: Instance, body: Body, code: Code) -> int | None:
    """None if control also comes there without a call."""
    ranges, instructions = instance.ranges, body.instructions
    # Without a marked entry it is the start of a range, which may pad the head of a loop.
    while not instance.has_entry and code.scanner.is_padding(instructions[address]):
        if (address := address + len(instructions[address])) not in instructions:
            return None
    transfer = body.next_transfer(address)
    last = transfer.address if transfer else body.parts[0][1]
    if address in body.jump_targets:
        # An entry that has no code of its own gets the address of whatever follows it.
        runs_into_copy = any(start <= last and address < end for start, end in ranges)
        if not runs_into_copy or _heads_own_loop(address, ranges, body):
            return None
    return next((at for at in _block(address, last, body) if takes_probe(at, body, code)), None)


def _block(address: int, last: int, body: Body) -> Iterator[int]:
    """Instructions that run exactly when this one does: itself, later ones, and earlier ones."""
    at = address
    while at <= last and at in body.instructions and (at == address or at not in body.jump_targets):
        yield at
        at += len(body.instructions[at])
    while address not in body.jump_targets and (before := body.before(address)) is not None:
        if (transfer := body.next_transfer(before)) and transfer.address == before:
            return
        yield (address := before)


def _heads_own_loop(address: int, ranges: Ranges, body: Body) -> bool:
    """A loop of the caller's has some of the caller's code in it. True when in doubt."""

    def is_inside(at: int) -> bool:
        return any(start <= at < end for start, end in ranges)

    for back in body.transfers:
        if back.target == address <= back.address and is_inside(back.address):
            between = (each for each in body.transfers if address <= each.address < back.address)
            code = (at for at in range(address, back.address) if at in body.instructions)
            if all(map(is_inside, code)) or not all(each.may_go_on for each in between):
                return True
    return False
