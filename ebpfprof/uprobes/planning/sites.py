"""Where the probes of one function go. docs/methods.md has the rules and their reasons.

A probe in the middle of an instruction, or on data, corrupts the target. So whatever is not
understood costs the function its exit probes.
"""

from typing import NamedTuple

from ebpfprof.arch.scanning.scanner import Operand
from ebpfprof.arch.scanning.x86_kernel import is_taken
from ebpfprof.binary.elf import BadFileError
from ebpfprof.uprobes.planning.body import Body, DoubtError
from ebpfprof.uprobes.planning.entry import after_stack_check, entry_from
from ebpfprof.uprobes.planning.exits import Exit, ExitFinder, ExitKind
from ebpfprof.uprobes.planning.functions import Function, Functions
from ebpfprof.uprobes.planning.parts import PartFinder

__all__ = [
    "Exit",
    "ExitKind",
    "Operand",
    "Sites",
    "is_taken",
    "oldest_kernel",
    "refusal_of",
    "sites_of",
]


class Sites(NamedTuple):
    entry: int
    exits: tuple[Exit, ...]
    parts: tuple[tuple[int, int], ...]  # its code, with the cold parts last
    doubt: str = ""  # why it gets its entry probe only
    refusal: str = ""  # why it gets no probe at all

    @property
    def is_certain(self) -> bool:
        return not (self.doubt or self.refusal)


def sites_of(function: Function, functions: Functions) -> Sites:
    code, start = functions.code, function.start
    parts = ((start, function.end),)
    if refusal := refusal_of(function, functions):
        return Sites(start, (), parts, refusal=refusal)

    body, doubt = Body(code, start), ""
    try:
        _read_body(body, function, functions)
    except (DoubtError, BadFileError) as error:
        doubt = str(error)
    if not body.instructions:
        body.add_opening()
    opening = after_stack_check(body) if function.is_go else start
    entry = entry_from(opening, body, code)
    if entry is None:
        return Sites(start, (), parts, refusal="the kernel cannot probe its first instruction")
    if doubt:
        return Sites(entry, (), parts, doubt)
    try:
        exits = ExitFinder(body, range(opening, entry + 1), functions.catalog, code).exits()
        # Go's code has no data but its pools, some unused, and nothing jumps to where panics end.
        if not function.is_go:
            body.check_ends()
            body.check_for_data()
            body.check_reached([each.address for each in exits])
    except (DoubtError, BadFileError) as error:
        return Sites(entry, (), parts, str(error))
    return Sites(entry, tuple(exits), tuple(body.parts))


def oldest_kernel(functions: Functions) -> tuple[int, int]:
    """An older one turns down some of this file's sites, and may not say so."""
    return functions.code.scanner.oldest_kernel


def refusal_of(function: Function, functions: Functions) -> str:
    """Why no probe can go anywhere in it, if so."""
    code = functions.code
    if copied := functions.copied.refusal(function.start, function.end):
        return copied
    if function.is_unresolved:
        return "it is an ifunc whose implementations were not found"
    if function.is_in_vdso:
        return "it runs in the vDSO, which lies in no file"
    if function.is_thumb:
        return "it is Thumb code, which a probe would corrupt"
    is_sure_of_mode = function.is_typed and function.start < function.end
    if code.arch.instruction_set_mask and not is_sure_of_mode:
        return "it may be Thumb code, which a probe would corrupt"
    is_code = function.is_typed or code.has_unwind_entry_at(function.start)
    if not is_code or function.start % code.scanner.alignment:
        return "its symbol may label data"
    return "" if code.is_executable(function.start) else "it lies outside the file's code"


def _read_body(body: Body, function: Function, functions: Functions) -> None:
    code = functions.code
    if function.start == function.end:
        raise DoubtError("its size is unknown")
    body.add(function.start, function.end)
    if function.is_go and not code.scanner.go_has_goroutine_register:
        raise DoubtError("Go keeps no register for the goroutine on this CPU")
    if not function.is_go:
        PartFinder(body, functions.catalog, code).add_parts()
    body.check_flow()
