"""Finds a frame's layout by running to its function's exit. This needs no function bounds."""

from typing import NamedTuple

from ebpfprof.arch.descriptor import FrameLayout
from ebpfprof.arch.instructions.effects import EXITS, Flow, Instruction
from ebpfprof.unwind.analysis.machine import MachineState, SymbolicValue
from ebpfprof.unwind.analysis.search import CodePath, QueryContext

_STEPS = 6000


class ExitLayout(NamedTuple):
    layout: FrameLayout
    is_certain: bool
    unsaved: tuple[int, ...]  # listed as saved, although the prologue may not have saved them yet


def layout_from_exit(
    context: QueryContext, address: int, call: Instruction | None
) -> ExitLayout | None:
    """Uses the first return that restores all registers, or a likely tail call, or any return.

    `call` is the one in progress, if `address` is its return address.
    """
    convention = context.code.convention
    search = context.search(_STEPS)
    if call is None:
        search.add(CodePath(address, MachineState(convention)))
    else:
        search.add_after_call(CodePath(address, MachineState(convention)), call)

    likely = private = None
    for path, instruction in search:
        if instruction.flow not in EXITS and instruction.flow is not Flow.COMPUTED_JUMP:
            continue
        machine = path.after_exit(instruction)
        found = _exit(machine)
        is_private = found is None and instruction.flow is Flow.RETURN and not path.is_doubtful
        if is_private and private is None:
            found = _exit(_without_clobbered(machine))
        if found is None or (search.sp_drifts and found.layout.base == convention.sp):
            continue
        if not context.are_plausible(path.calls, machine.sp):
            continue
        if is_private:
            private = found._replace(is_certain=False)
        elif instruction.flow in EXITS:
            return found._replace(is_certain=False) if path.is_doubtful else found
        # This path has run an epilogue, and no switch follows one.
        elif path.calls or len(found.layout.saved) > convention.call_pushes:
            likely = likely or found._replace(is_certain=False)
    return likely or private


def _without_clobbered(machine: MachineState) -> MachineState:
    """A local subroutine in assembly may change any register, since its caller expects that."""
    convention, cfa, result = machine.convention, machine.sp, machine.copy()
    if cfa.origin != convention.sp and cfa.origin not in convention.frame_pointers:
        return machine  # it switches stacks
    for register in convention.callee_saved:
        value = machine.registers[register]
        origin = value.origin if value is not None and not value.offset else None
        slot = origin if isinstance(origin, SymbolicValue) else None
        if slot is None or slot.origin != cfa.origin or slot.offset >= cfa.offset:
            result.registers[register] = SymbolicValue(register)
    return result


def _exit(machine: MachineState) -> ExitLayout | None:
    convention, cfa = machine.convention, machine.sp
    slots: dict[int, SymbolicValue] = {}
    return_register = -1
    for register in (*convention.callee_saved, convention.return_register):
        value = machine.registers[register]
        if value is None or value.offset:
            return None
        if isinstance(value.origin, SymbolicValue):
            slots[register] = value.origin
        elif register == convention.return_register and value.origin != register:
            return_register = value.origin
            if return_register < 0:
                return None

    top = _top_of_realigned_frame(machine, slots) if isinstance(cfa.origin, SymbolicValue) else cfa
    if top is None or not isinstance(top.origin, int) or top.origin < 0:
        return None
    if top.origin == convention.sp and top.offset < 0:
        return None
    # A subroutine may move its return address into its caller's frame, as PCRE's JIT does.
    movable = convention.return_register if convention.call_pushes else None
    for register, slot in slots.items():
        if slot.origin != top.origin or (slot.offset >= top.offset and register != movable):
            return None
    saved = tuple((register, slot.offset - top.offset) for register, slot in slots.items())
    layout = FrameLayout(top.origin, top.offset, saved, return_register=return_register)
    unsaved = _stored_elsewhere(machine, slots)
    return ExitLayout(layout, not unsaved, unsaved)


def _top_of_realigned_frame(
    machine: MachineState, slots: dict[int, SymbolicValue]
) -> SymbolicValue | None:
    """gcc keeps the CFA of a realigned frame in a slot, under a copy of the return address:

    | return address |
    | (alignment)    |
    | its copy       |  <- the top of the frame, as recorded in `slots`
    | frame pointer  |
    | CFA            |
    """
    convention, cfa = machine.convention, machine.sp
    record = slots.get(convention.frame_pointers[0])
    if record is None or not convention.call_pushes or cfa.offset:
        return None
    assert isinstance(cfa.origin, SymbolicValue)
    slots[convention.sp] = cfa.origin
    slots[convention.return_register] = record.plus(convention.word_size)
    return record.plus(2 * convention.word_size)


def _stored_elsewhere(machine: MachineState, slots: dict[int, SymbolicValue]) -> tuple[int, ...]:
    """A register that is stored by SP and reloaded by the frame pointer may be in one slot."""
    sp = machine.convention.sp
    stored = [
        value.origin
        for address, value in machine.memory.items()
        if address.origin == sp and value and isinstance(value.origin, int) and not value.offset
    ]
    unsaved = [each for each in stored if each in slots and slots[each].origin != sp]
    if sp in slots and len(unsaved) < len(stored):  # any other register may have held the CFA
        unsaved.append(sp)
    return tuple(unsaved)
