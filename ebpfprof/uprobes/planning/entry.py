"""Where a function's entry probe goes: where SP and the arguments are still as at the call."""

from ebpfprof.arch.instructions.effects import CALLS, Flow
from ebpfprof.uprobes.planning.body import Body
from ebpfprof.uprobes.planning.code import Code

_MAX_STEPS = 16
_MAX_STACK_CHECKS = 2  # a huge frame has a second, against wrapping around


def entry_from(start: int, body: Body, code: Code) -> int | None:
    """Past any padding, since the kernel emulates the usual next instruction and steps that.

    It stays ahead of a loop's head, which would fire it on each round.
    """
    address, fallback, scanner = start, None, code.scanner
    for _ in range(_MAX_STEPS):
        instruction = body.instructions.get(address)
        if instruction is None or (address != start and address in body.jump_targets):
            break
        is_padding = scanner.is_padding(instruction)
        can_probe = takes_probe(address, body, code)
        if can_probe and not is_padding:
            return address
        if can_probe and fallback is None:
            fallback = address
        if not is_padding and (fallback is not None or not scanner.spares_arguments(instruction)):
            break
        address += len(instruction)
    return fallback


def takes_probe(address: int, body: Body, code: Code) -> bool:
    """Whether a probe on this instruction is safe, and fires each time that it is reached."""
    if code.may_have_shadow_stack and _is_call(body, address):
        return False  # older kernels push nothing there, so the callee's return faults
    instruction = body.instructions[address]
    return code.scanner.can_probe(instruction) and code.scanner.always_fires(instruction)


def after_stack_check(body: Body) -> int:
    """A Go function that finds its stack too small has it grown, and then starts again."""
    address = body.start
    for _ in range(_MAX_STACK_CHECKS):
        check = body.next_transfer(address)
        if check is None or not check.is_conditional or check.target is None:
            break
        if _grows_stack(body, check.target):
            address = check.end
        elif _grows_stack(body, check.end):
            address = check.target
        else:
            break
    return address


def _is_call(body: Body, address: int) -> bool:
    transfer = body.next_transfer(address)
    return transfer is not None and transfer.address == address and transfer.flow in CALLS


def _grows_stack(body: Body, address: int) -> bool:
    call = body.next_transfer(address) if address in body else None
    jump = body.next_transfer(call.end) if call and call.flow is Flow.CALL else None
    return jump is not None and jump.flow is Flow.JUMP and jump.target == body.start
