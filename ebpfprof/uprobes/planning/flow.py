"""The exits of code that has neither a symbol nor an unwind entry, as in a stripped musl.

Only instructions that control reaches are looked at, so no bounds are needed. Which function
an exit belongs to is not known; its SP tells at run time whether it ends the call.
"""

from ebpfprof.arch.instructions.effects import Flow
from ebpfprof.arch.scanning.scanner import Transfer
from ebpfprof.uprobes.planning.exits import Exit, ExitKind
from ebpfprof.uprobes.planning.functions import Functions

_MAX_RUNS = 2048
_MAX_RUN_BYTES = 1024


def exits_by_flow(start: int, functions: Functions) -> list[Exit] | None:
    """A jump to code that is known counts as a tail call. None if anything is unclear."""
    code, catalog = functions.code, functions.catalog
    exits: dict[int, Exit] = {}
    seen, waiting = {start}, [start]
    while waiting:
        address = waiting.pop()
        instructions = code.instructions(address, address + _MAX_RUN_BYTES)
        transfers = code.scanner.transfers(instructions) if code.is_executable(address) else []
        if not transfers or len(seen) > _MAX_RUNS or code.scanner.has_literal_pools:
            return None
        transfer, onward = transfers[0], []
        # A call that does not return may be the last thing before another function.
        if transfer.may_go_on and not catalog.covering(transfer.end):
            onward.append(transfer.end)
        target = transfer.target if transfer.flow is Flow.JUMP else None
        if target is not None and not (catalog.covering(target) or code.stub_at(target)):
            onward.append(target)
        elif transfer.flow not in (Flow.CALL, Flow.TRAP):
            can_tell = not transfer.is_conditional or code.scanner.can_tell_if_taken(transfer)
            if not can_tell or not code.scanner.can_probe(instructions[transfer.address]):
                return None
            exits[transfer.address] = _exit(transfer, target)
        waiting += [each for each in onward if each not in seen]
        seen.update(onward)
    return list(exits.values())


def _exit(transfer: Transfer, target: int | None) -> Exit:
    kind = ExitKind.RETURN if transfer.flow is Flow.RETURN else ExitKind.TAIL_CALL
    return Exit(transfer.address, kind, transfer.sp_offset, transfer.condition, target or 0)
