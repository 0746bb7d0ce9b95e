"""The instructions by which control leaves a function, or comes back to its entry probe."""

from enum import Enum, auto
from typing import NamedTuple

from ebpfprof.arch.descriptor import PltStub
from ebpfprof.arch.instructions.effects import Flow
from ebpfprof.arch.scanning.scanner import Operand, Transfer
from ebpfprof.uprobes.planning.body import Body, DoubtError
from ebpfprof.uprobes.planning.catalog import Catalog
from ebpfprof.uprobes.planning.code import Code


class ExitKind(Enum):
    RETURN = auto()
    TAIL_CALL = auto()  # direct, or through the PLT or the GOT
    COMPUTED = auto()  # a tail call, unless its target lies in the function's parts
    LOOP = auto()  # the entry probe may fire again, and that is no new call


class Exit(NamedTuple):
    address: int
    kind: ExitKind
    sp_offset: int = 0  # added to SP before the instruction, it gives SP at the entry
    condition: int = -1  # of an x86 jump; the kernel skips an ARM instruction whose condition fails
    target: int = 0  # of a direct tail call within the file
    target_name: str = ""  # the symbol behind the PLT or the GOT
    operand: Operand | None = None


class ExitFinder:
    """`loop_heads` are the places from which the entry probe fires without a new call."""

    def __init__(self, body: Body, loop_heads: range, catalog: Catalog, code: Code) -> None:
        self._body = body
        self._loop_heads = loop_heads
        self._catalog = catalog
        self._code = code
        self._returns = [each.address for each in body.transfers if each.flow is Flow.RETURN]

    def exits(self) -> list[Exit]:
        found = []
        for transfer in self._body.transfers:
            if transfer.flow in (Flow.CALL, Flow.TRAP) or not (way_out := self._exit(transfer)):
                continue
            # Whether a loop goes round shows at the entry probe.
            needs_test = transfer.is_conditional and way_out.kind is not ExitKind.LOOP
            if needs_test and not self._code.scanner.can_tell_if_taken(transfer):
                raise DoubtError("it leaves on a condition that a probe cannot test")
            if not self._code.scanner.can_probe(self._body.instructions[transfer.address]):
                raise DoubtError("the kernel cannot probe one of its exits")
            found.append(way_out)
        return found

    def _exit(self, transfer: Transfer) -> Exit | None:
        target = transfer.target
        is_past_entry = not self._body.start <= transfer.address < self._loop_heads.start
        is_loop = is_past_entry and target is not None and target in self._loop_heads
        if target in self._body.instructions and not is_loop:
            return None
        self._body.parse_budget.tick()
        plain = Exit(transfer.address, ExitKind.RETURN, transfer.sp_offset, transfer.condition)
        if transfer.flow is Flow.RETURN:
            return plain
        if transfer.slot:
            return self._through(transfer.slot, plain)
        if target is None:
            if self._is_switch(transfer):
                return None
            return plain._replace(kind=ExitKind.COMPUTED, operand=transfer.operand)
        if is_loop:
            return plain._replace(kind=ExitKind.LOOP)
        if meant := self._code.scanner.through_helper(transfer, self._code.read):
            return self._exit(meant)
        return self._tail_call(target, plain)

    def _is_switch(self, jump: Transfer) -> bool:
        """False when in doubt: a probe on a switch only costs time."""
        if jump.operand is None:
            return True
        is_table = jump.operand.is_memory and jump.operand.base < 0
        first_case = self._code.word_at(jump.operand.displacement) if is_table else None
        if first_case in self._body.instructions and first_case != self._body.start:
            return True
        return self._code.frames.is_up(jump.address, self._returns) is True

    def _tail_call(self, target: int, plain: Exit) -> Exit:
        stub = self._code.stub_at(target)
        callee = None if stub else self._catalog.covering(target)
        if callee and callee.start != target:
            raise DoubtError("it jumps into the middle of another function")
        frames, address = self._code.frames, plain.address
        if frames.is_up_by_tables(address) and frames.is_up(address, self._returns) is not False:
            raise DoubtError("it jumps away with its frame still up")
        if stub:
            return self._through(stub, plain)
        if not self._code.is_executable(target):
            raise DoubtError("it jumps out of the file's code")
        return plain._replace(kind=ExitKind.TAIL_CALL, target=target)

    def _through(self, stub: PltStub, plain: Exit) -> Exit:
        plain = plain._replace(kind=ExitKind.TAIL_CALL)
        is_variable = stub.start == plain.address and not self._code.is_in_got(stub.got_slot or 0)
        behind = None if is_variable else self._code.behind(stub)
        if behind is None or behind.name:
            return plain._replace(target_name=behind.name if behind else "")
        callee = self._catalog.starting_at(behind.resolver & ~self._code.arch.instruction_set_mask)
        aliases = callee.aliases if callee else ()
        ifuncs = [alias for alias in aliases if alias.is_ifunc]
        return plain._replace(target_name=(ifuncs or aliases)[0].name) if aliases else plain
