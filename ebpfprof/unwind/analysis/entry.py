"""A run that begins at a function's start, and the frame that it has built."""

from ebpfprof.arch.descriptor import FrameLayout
from ebpfprof.arch.instructions.effects import Convention, Instruction
from ebpfprof.unwind.analysis.machine import Machine, Value
from ebpfprof.unwind.analysis.paths import Path, Search


def entry_cfa(convention: Convention) -> Value:
    return Value(convention.sp, convention.word_size if convention.call_pushes else 0)


def entering(convention: Convention, start: int) -> Path:
    machine = Machine(convention)
    if convention.call_pushes:
        machine.memory[machine.sp] = Value(convention.return_register)
    return Path(start, machine)


def is_balanced(path: Path, instruction: Instruction) -> bool:
    """Whether this exit takes down just what was built, and goes back where the call came from."""
    machine, convention = path.after_exit(instruction), path.machine.convention
    link = convention.return_register
    return machine.sp == entry_cfa(convention) and machine.registers[link] == Value(link)


def layout_since_entry(machine: Machine, search: Search) -> FrameLayout | None:
    """Describes the frame that a path from the function's start has built."""
    convention = machine.convention
    anchor = _anchor(machine, search)
    if anchor is None:
        return None
    base, position = anchor
    slots = _saved_slots(machine, position)
    top = entry_cfa(convention)
    if position.origin != top.origin:  # realigned, so the CFA has to come from a slot as well
        if convention.sp not in slots or convention.return_register not in slots:
            return None
        top = slots[convention.return_register].plus(convention.word_size)
    else:
        slots.pop(convention.sp, None)

    return_register = -1
    if convention.return_register not in slots:
        holders = machine.holders(Value(convention.return_register))
        if convention.call_pushes:
            holders = [each for each in holders if each != convention.return_register]
        if not holders:
            return None
        return_register = -1 if convention.return_register in holders else holders[0]
    if any(slot.offset >= top.offset for slot in slots.values()):
        return None  # a spill into a frame that was there before the start
    saved = tuple((register, slot.offset - top.offset) for register, slot in slots.items())
    return FrameLayout(base, top.offset - position.offset, saved, return_register=return_register)


def loses_registers(machine: Machine, layout: FrameLayout) -> bool:
    """Whether one of the caller's registers was overwritten without being saved."""
    saved = dict(layout.saved)
    kept = machine.convention.callee_saved
    return any(each not in saved and machine.registers[each] != Value(each) for each in kept)


def may_have_frame_pointer(machine: Machine) -> bool:
    return bool(_pointers_into_stack(machine))


def _pointers_into_stack(machine: Machine) -> list[tuple[int, Value]]:
    values = [(each, machine.registers[each]) for each in machine.convention.frame_pointers]
    sp = machine.convention.sp
    return [
        (register, value)
        for register, value in values
        if value and (value.origin == sp or value.is_moved_sp)
    ]


def _anchor(machine: Machine, search: Search) -> tuple[int, Value] | None:
    """The register to measure from, and its value.

    Another path may have called alloca, so a true frame pointer is better than SP. But the
    same register may point at a local on this path only, so it must point at a frame record,
    or have been seen to restore SP.
    """
    convention = machine.convention
    cfa = entry_cfa(convention)
    pointers = _pointers_into_stack(machine)
    for register, value in pointers:
        record = (Value(register), Value(convention.return_register))
        if value == cfa or machine.memory.get(value) in record or register in search.sp_sources:
            return register, value
    if machine.sp.origin == convention.sp and not search.sp_drifts:
        return (convention.sp, machine.sp) if machine.sp.offset <= cfa.offset else None
    for register, value in pointers:
        if value.origin == convention.sp:
            return register, value
    return next(
        ((register, cfa) for register in machine.holders(cfa) if not search.sp_drifts), None
    )


def _saved_slots(machine: Machine, position: Value) -> dict[int, Value]:
    """Where each of the caller's registers was first stored."""
    convention = machine.convention
    wanted = {Value(each): each for each in (*convention.callee_saved, convention.return_register)}
    wanted[entry_cfa(convention)] = convention.sp
    slots: dict[int, Value] = {}
    for slot, value in machine.memory.items():
        if value in wanted and slot.origin == position.origin:
            slots.setdefault(wanted[value], slot)
    return slots
