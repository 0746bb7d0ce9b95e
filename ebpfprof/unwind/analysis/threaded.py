"""Analyzes threaded code, which ends with a computed jump and never returns."""

from ebpfprof.arch.descriptor import FrameLayout
from ebpfprof.arch.instructions.effects import Flow, Instruction
from ebpfprof.unwind.analysis.from_entry import layout_since_entry
from ebpfprof.unwind.analysis.machine import MachineState
from ebpfprof.unwind.analysis.search import CodePath, QueryContext, entry_path

_STEPS = 2000
_STEPS_IN_A_STUB = 64


def sp_change_until_jump(
    context: QueryContext, address: int, call: Instruction | None
) -> int | None:
    """What the code adds to SP before it jumps away. `call` is the one in progress, if any."""
    convention, search = context.code.convention, context.search(_STEPS)
    path = CodePath(address, MachineState(convention))
    if call is None:
        search.add(path)
    else:
        search.add_after_call(path, call)
    for path, instruction in search:
        if instruction.flow in (Flow.COMPUTED_JUMP, Flow.TAIL_CALL):
            sp = path.machine.sp
            return sp.offset if sp.origin == convention.sp and not search.sp_drifts else None
    return None


def entry_stub_layout(context: QueryContext, start: int) -> FrameLayout | None:
    """The frame of a function that only builds it and then jumps away, without any branch."""
    convention, search = context.code.convention, context.search(_STEPS_IN_A_STUB)
    search.add(entry_path(convention, start))
    for path, instruction in search:
        if instruction.flow is not Flow.COMPUTED_JUMP:
            return None
        layout = layout_since_entry(path.machine, search)
        has_frame = layout and layout.base == convention.sp and len(layout.saved) > 1
        return layout if has_frame else None
    return None
