"""Where a function's entry and exit probes go. docs/methods.md has the rules and their reasons.

A probe in the middle of an instruction, or on data, corrupts the target. So a function whose code
is not fully understood gets no exit probes.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from ebpfprof.arch.descriptor import PltStub
from ebpfprof.arch.instructions.effects import Flow
from ebpfprof.arch.scanning.scanner import JumpOperand, Transfer
from ebpfprof.binary.elf import BadFileError
from ebpfprof.uprobes.planning.body import (
    ColdPartFinder,
    FunctionBody,
    UncertainCodeError,
    after_stack_check,
    find_entry,
)
from ebpfprof.uprobes.planning.functions import ElfFunction, FileFunctions, FunctionSymbols

_MAX_RUNS = 2048
_MAX_RUN_BYTES = 1024

# These functions leave frames without returning from them.
_UNWINDERS = (
    "_Unwind_RaiseException",
    "longjmp",
    "_longjmp",
    "siglongjmp",
    "__longjmp_chk",
    "runtime.gopanic",
)


class ExitKind(Enum):
    RETURN = auto()
    TAIL_CALL = auto()  # direct, or through the PLT or the GOT
    COMPUTED = auto()  # a tail call, unless its target lies in the function's parts
    LOOP = auto()  # the entry probe may fire again, within the same call


class FunctionExit(NamedTuple):
    """An instruction by which control leaves a function, or returns to its entry probe."""

    address: int
    kind: ExitKind
    sp_offset: int = 0  # added to SP before the instruction, it gives SP at the entry
    condition: int = -1  # of an x86 jump; the kernel skips an ARM instruction whose condition fails
    target: int = 0  # of a direct tail call within the file
    target_name: str = ""  # the symbol behind the PLT or the GOT
    operand: JumpOperand | None = None


class ExitFinder:
    """`loop_heads` are the jump targets from which the entry probe fires without a new call."""

    def __init__(self, body: FunctionBody, loop_heads: range, index: FunctionSymbols) -> None:
        self._body = body
        self._loop_heads = loop_heads
        self._index = index
        self._code = body.code
        self._returns = [each.address for each in body.transfers if each.flow is Flow.RETURN]

    def exits(self) -> list[FunctionExit]:
        found = []
        for transfer in self._body.transfers:
            if transfer.flow in (Flow.CALL, Flow.TRAP) or not (exit_ := self._exit(transfer)):
                continue
            # The entry probe shows whether a loop's jump was taken.
            needs_test = transfer.is_conditional and exit_.kind is not ExitKind.LOOP
            if needs_test and not self._code.scanner.can_test_condition(transfer):
                raise UncertainCodeError("it leaves on a condition that a probe cannot test")
            if not self._code.scanner.can_probe(self._body.instructions[transfer.address]):
                raise UncertainCodeError("the kernel cannot probe one of its exits")
            found.append(exit_)
        return found

    def _exit(self, transfer: Transfer) -> FunctionExit | None:
        target = transfer.target
        is_past_entry = not self._body.start <= transfer.address < self._loop_heads.start
        is_loop = is_past_entry and target is not None and target in self._loop_heads
        if target in self._body.instructions and not is_loop:
            return None
        self._body.parse_budget.tick()
        plain = FunctionExit(
            transfer.address, ExitKind.RETURN, transfer.sp_offset, transfer.condition
        )
        if transfer.flow is Flow.RETURN:
            return plain
        if transfer.slot:
            return self._through_stub(transfer.slot, plain)
        if target is None:
            if self._is_switch(transfer):
                return None
            return plain._replace(kind=ExitKind.COMPUTED, operand=transfer.operand)
        if is_loop:
            return plain._replace(kind=ExitKind.LOOP)
        if actual := self._code.scanner.resolve_thunk(transfer, self._code.read):
            return self._exit(actual)
        return self._tail_call(target, plain)

    def _is_switch(self, jump: Transfer) -> bool:
        """False when in doubt: a probe on a switch only costs time."""
        if jump.operand is None:
            return True
        is_table = jump.operand.is_memory and jump.operand.base < 0
        first_case = self._code.word_at(jump.operand.displacement) if is_table else None
        if first_case in self._body.instructions and first_case != self._body.start:
            return True
        return self._code.has_frame(jump.address, self._returns) is True

    def _tail_call(self, target: int, plain: FunctionExit) -> FunctionExit:
        stub = self._code.stub_at(target)
        callee = None if stub else self._index.covering(target)
        if callee and callee.start != target:
            raise UncertainCodeError("it jumps into the middle of another function")
        code, at = self._code, plain.address
        if code.has_frame_by_cfi(at) and code.has_frame(at, self._returns) is not False:
            raise UncertainCodeError("it jumps away without popping its frame")
        if stub:
            return self._through_stub(stub, plain)
        if not self._code.is_executable(target):
            raise UncertainCodeError("it jumps out of the file's code")
        return plain._replace(kind=ExitKind.TAIL_CALL, target=target)

    def _through_stub(self, stub: PltStub, plain: FunctionExit) -> FunctionExit:
        plain = plain._replace(kind=ExitKind.TAIL_CALL)
        is_variable = stub.start == plain.address and not self._code.is_in_got(stub.got_slot or 0)
        plt_target = None if is_variable else self._code.plt_target_of(stub)
        if plt_target is None or plt_target.name:
            return plain._replace(target_name=plt_target.name if plt_target else "")
        resolver = plt_target.resolver & ~self._code.arch.instruction_set_mask
        callee = self._index.starting_at(resolver)
        aliases = callee.aliases if callee else ()
        ifuncs = [alias for alias in aliases if alias.is_ifunc]
        return plain._replace(target_name=(ifuncs or aliases)[0].name) if aliases else plain


class ProbeSites(NamedTuple):
    entry: int
    exits: tuple[FunctionExit, ...]
    parts: tuple[tuple[int, int], ...]  # its code, with the cold parts last
    entry_only: str = ""  # why it gets its entry probe only
    refusal: str = ""  # why it gets no probe at all

    @property
    def is_certain(self) -> bool:
        return not (self.entry_only or self.refusal)


def probe_sites_of(function: ElfFunction, functions: FileFunctions) -> ProbeSites:
    code, start = functions.code, function.start
    parts = ((start, function.end),)
    if refusal := refusal_of(function, functions):
        return ProbeSites(start, (), parts, refusal=refusal)

    body, entry_only = FunctionBody(code, start), ""
    try:
        _read_body(body, function, functions)
    except (UncertainCodeError, BadFileError) as error:
        entry_only = str(error)
    if not body.instructions:
        body.add_first_instruction()
    opening = after_stack_check(body) if function.is_go else start
    entry = find_entry(opening, body)
    if entry is None:
        return ProbeSites(start, (), parts, refusal="the kernel cannot probe its first instruction")
    if entry_only:
        return ProbeSites(entry, (), parts, entry_only)
    try:
        exits = ExitFinder(body, range(opening, entry + 1), functions.index).exits()
        # Go's code has unused literal pools and unreachable ends of panics, but no other data.
        if not function.is_go:
            body.check_ends()
            body.check_for_data()
            body.check_reached([each.address for each in exits])
    except (UncertainCodeError, BadFileError) as error:
        return ProbeSites(entry, (), parts, str(error))
    return ProbeSites(entry, tuple(exits), tuple(body.parts))


def refusal_of(function: ElfFunction, functions: FileFunctions) -> str:
    """Why the function cannot be probed at all; empty if it can."""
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


def _read_body(body: FunctionBody, function: ElfFunction, functions: FileFunctions) -> None:
    if function.start == function.end:
        raise UncertainCodeError("its size is unknown")
    body.add(function.start, function.end)
    if function.is_go and body.code.arch.calling.goroutine < 0:
        raise UncertainCodeError("its goroutine cannot be identified on this CPU")
    if not function.is_go:
        ColdPartFinder(body, functions.index).add_parts()
    body.check_flow()


def exits_by_flow(start: int, functions: FileFunctions) -> list[FunctionExit] | None:
    """The exits of code with neither symbol nor unwind entry, as in a stripped musl.

    It follows the control flow, and so needs no bounds. A jump to known code counts as a tail call.
    SP shows at run time whether an exit ends the call. Returns None if anything is unclear.
    """
    code, index = functions.code, functions.index
    exits: dict[int, FunctionExit] = {}
    seen, waiting = {start}, [start]
    while waiting:
        address = waiting.pop()
        instructions = code.instructions(address, address + _MAX_RUN_BYTES)
        transfers = code.scanner.transfers(instructions) if code.is_executable(address) else []
        if not transfers or len(seen) > _MAX_RUNS or code.scanner.has_literal_pools:
            return None
        transfer, onward = transfers[0], []
        # A call that does not return may be the last thing before another function.
        if transfer.may_fall_through and not index.covering(transfer.end):
            onward.append(transfer.end)
        target = transfer.target if transfer.flow is Flow.JUMP else None
        if target is not None and not (index.covering(target) or code.stub_at(target)):
            onward.append(target)
        elif transfer.flow not in (Flow.CALL, Flow.TRAP):
            can_test = not transfer.is_conditional or code.scanner.can_test_condition(transfer)
            if not can_test or not code.scanner.can_probe(instructions[transfer.address]):
                return None
            kind = ExitKind.RETURN if transfer.flow is Flow.RETURN else ExitKind.TAIL_CALL
            at, sp_offset = transfer.address, transfer.sp_offset
            exits[at] = FunctionExit(at, kind, sp_offset, transfer.condition, target or 0)
        waiting += [each for each in onward if each not in seen]
        seen.update(onward)
    return list(exits.values())


def unwinder_entries(functions: FileFunctions) -> Iterator[tuple[ElfFunction, int]]:
    """The file's unwinding functions, each with the address of its entry probe."""
    found = {f.start: f for named in functions.named(_UNWINDERS).values() for f in named}
    for function in found.values():
        if not (sites := probe_sites_of(function, functions)).refusal:
            yield function, sites.entry
