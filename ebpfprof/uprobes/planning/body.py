"""Splits a function into instructions, checks that they are code, and finds its entry probe."""

from bisect import bisect_left
from itertools import islice

from ebpfprof.arch.instructions.effects import CALLS, Flow
from ebpfprof.arch.scanning.scanner import Instructions, Transfer
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.uprobes.planning.code import MAX_FUNCTION_BYTES, FileCode
from ebpfprof.uprobes.planning.functions import CodeRange, FunctionSymbols

_MAX_PARTS = 64

_MAX_PEEKED_BYTES = 4096

_MAX_STEPS = 16
_MAX_STACK_CHECKS = 2  # a huge frame has a second, against wrapping around


class UncertainCodeError(Exception):
    """A function's exits cannot be probed safely. The message says why, and calls it `it`."""


class FunctionBody:
    """A function's instructions, including those of its cold parts."""

    def __init__(self, code: FileCode, start: int) -> None:
        self.code = code
        self.start = start
        self.parts: list[tuple[int, int]] = []
        self.instructions: Instructions = {}
        self.transfers: list[Transfer] = []
        self.jump_targets: set[int] = set()
        self.parse_budget = ParseBudget()
        self._run_ends: list[int] = []  # where a run of instructions ends, at data or other code

    def __contains__(self, address: int) -> bool:
        return any(start <= address < end for start, end in self.parts)

    def add(self, start: int, end: int) -> list[Transfer]:
        """Adds a range of code, and returns its control transfers."""
        size = end - start + sum(last - first for first, last in self.parts)
        if size > MAX_FUNCTION_BYTES or len(self.parts) == _MAX_PARTS:
            raise UncertainCodeError("it is too large")
        if any(start < last and first < end for first, last in self.parts):
            raise UncertainCodeError("its parts overlap")
        instructions = self.code.instructions(start, end)
        transfers = self.code.scanner.transfers(instructions)
        self.parts.append((start, end))
        self.instructions |= instructions
        self.transfers = sorted(self.transfers + transfers) if self.transfers else transfers
        self.jump_targets |= {
            jump.target for jump in transfers if jump.flow is Flow.JUMP and jump.target is not None
        }
        if sum(map(len, instructions.values())) == end - start:
            self._run_ends.append(end)
        elif self.code.scanner.has_literal_pools and self.code.read(end - 1, 1):
            ends = (address + len(code) for address, code in instructions.items())
            self._run_ends += [address for address in ends if address not in instructions]
        else:
            raise UncertainCodeError("it contains bytes that are not a known instruction")
        return transfers

    def add_first_instruction(self) -> None:
        """For a function of unknown size, of which only the first instruction is certain."""
        end = self.start + self.code.scanner.longest_instruction
        self.instructions = dict(islice(self.code.instructions(self.start, end).items(), 1))

    def next_transfer(self, address: int) -> Transfer | None:
        index = bisect_left(self.transfers, (address,))
        return self.transfers[index] if index < len(self.transfers) else None

    def transfer_at(self, address: int) -> Transfer | None:
        transfer = self.next_transfer(address)
        return transfer if transfer and transfer.address == address else None

    def can_probe_at(self, address: int) -> bool:
        """Whether a probe on this instruction is safe, and fires each time that it is reached."""
        transfer = self.transfer_at(address) if self.code.may_have_shadow_stack else None
        if transfer and transfer.flow in CALLS:
            return False  # older kernels do not update the shadow stack, so the return faults
        instruction, scanner = self.instructions[address], self.code.scanner
        return scanner.can_probe(instruction) and scanner.always_fires(instruction)

    def check_flow(self) -> None:
        """Checks that every jump and call within the body lands on an instruction's start."""
        if any(target in self for target in self.jump_targets - self.instructions.keys()):
            raise UncertainCodeError("it jumps into the middle of an instruction, or into data")
        for call in self.transfers:
            # i386 calls the next instruction to learn its address.
            is_inner = call.flow is Flow.CALL and call.target not in (None, self.start, call.end)
            if is_inner and (call.target or 0) in self:
                raise UncertainCodeError("it calls into its own body")

    def check_ends(self) -> None:
        for end in self._run_ends:
            if end not in self.instructions and self._falls_through_to(end):
                raise UncertainCodeError(
                    "it may run into data" if end in self else "it runs off its end"
                )

    def check_for_data(self) -> None:
        """An address within the body that the code computes is data, unless it is also run."""
        for address in self.code.addresses(self.instructions):
            if address == self.start or address not in self:
                continue
            is_known_data = self.code.scanner.has_literal_pools and not any(
                address - offset in self.instructions for offset in range(4)
            )
            if not is_known_data and not self._is_label(address):
                raise UncertainCodeError("it may hold data among its instructions")

    def check_reached(self, exits: list[int]) -> None:
        """Unreachable exits may be data, unless a switch or an exception can lead there."""
        if any(self.code.has_landing_pads(start) for start, _ in self.parts):
            return
        reached = self._reached()
        if any(transfer.flow is Flow.COMPUTED_JUMP for transfer in reached.values()):
            return
        # glibc's system calls end in an unreachable return. On x86 that single byte could be data.
        dead = {each.end for each in reached.values()} if self.code.scanner.alignment > 1 else ()
        returns = {each.address for each in self.transfers if each.flow is Flow.RETURN}
        if set(exits) - reached.keys() - returns.intersection(dead):
            raise UncertainCodeError("some of its code is unreachable, and may be data")

    def _reached(self) -> dict[int, Transfer]:
        reached: dict[int, Transfer] = {}
        pending = [self.start]
        while pending:
            address = pending.pop()
            transfer = self.next_transfer(address) if address in self.instructions else None
            if transfer is None or transfer.address in reached:
                continue
            reached[transfer.address] = transfer
            if transfer.may_fall_through:
                pending.append(transfer.end)
            if transfer.flow is Flow.JUMP and transfer.target is not None:
                pending.append(transfer.target)
        return reached

    def _is_label(self, address: int) -> bool:
        return address in self.instructions and (
            address in self.jump_targets or self._falls_through_to(address)
        )

    def _falls_through_to(self, address: int) -> bool:
        """Assumes that a call just before the address does not return."""
        while (previous := self.before(address)) is not None:
            self.parse_budget.tick()
            if not self.code.scanner.is_padding(self.instructions[previous]):
                last = self.transfer_at(previous)
                return last is None or last.is_conditional
            if previous in self.jump_targets or previous == self.start:
                return True
            address = previous
        return False

    def before(self, address: int) -> int | None:
        for size in range(1, self.code.scanner.longest_instruction + 1):
            if len(self.instructions.get(address - size, b"")) == size:
                return address - size
        return None


class ColdPartFinder:
    """Adds to a body the rarely run parts that the compiler has moved out of it."""

    def __init__(self, body: FunctionBody, index: FunctionSymbols) -> None:
        self._body = body
        self._index = index
        self._code = body.code

    def add_parts(self) -> None:
        pending, asked = self._outward_targets(self._body.transfers) + self._indirect_parts(), set()
        while pending:
            self._body.parse_budget.tick()
            address = pending.pop()
            if address in asked or address in self._body or self._code.stub_at(address):
                continue
            asked.add(address)
            extent = self._index.covering(address)
            if self._is_veneer(address):
                self._body.add(address, address + self._code.scanner.veneer_bytes)
            elif extent and extent.start < extent.end and self._is_part(extent, address):
                pending += self._outward_targets(self._body.add(extent.start, extent.end))

    def _outward_targets(self, transfers: list[Transfer]) -> list[int]:
        """Jump targets outside the body, except millicode, which would look like a part."""
        return [
            jump.target
            for jump in transfers
            if jump.flow is Flow.JUMP
            and jump.target is not None
            and jump.target not in self._body.instructions
            and not self._code.scanner.resolve_thunk(jump, self._code.read)
        ]

    def _indirect_parts(self) -> list[int]:
        """Candidates for a part that only a switch or an exception reaches."""
        start = self._body.start
        has_switch = any(each.flow is Flow.COMPUTED_JUMP for each in self._body.transfers)
        if not has_switch and not self._code.has_landing_pads(start):
            return []
        following = self._code.next_in_unwind_table(start)
        return self._index.cold_starts(start) if following is None else [following]

    def _is_veneer(self, address: int) -> bool:
        """A linker veneer runs one displaced instruction, and jumps back to the next one."""
        size = self._code.scanner.veneer_bytes
        return size > 0 and any(
            back.flow is Flow.JUMP and back.end == address + size and self._is_inner(back.target)
            for back in self._code.transfers(address, address + size)
        )

    def _is_part(self, extent: CodeRange, entered_at: int) -> bool:
        if extent.aliases:
            return extent.is_cold
        # No function starts with a frame, or jumps into the middle of the one that jumps to it.
        if self._code.has_frame_by_cfi(extent.start):
            return True
        # A part lies below its function; a neighbour above may just share its tail.
        start = self._body.start
        is_below = extent.start < start
        is_jumped_to = entered_at in self._body.jump_targets
        if is_below and is_jumped_to and extent.start == self._code.next_in_unwind_table(start):
            return True
        if not is_below and not is_jumped_to:
            return False
        peeked = self._code.transfers(
            extent.start, min(extent.end, extent.start + _MAX_PEEKED_BYTES)
        )
        return any(back.flow is Flow.JUMP and self._is_inner(back.target) for back in peeked)

    def _is_inner(self, address: int | None) -> bool:
        return address != self._body.start and address in self._body.instructions


def find_entry(start: int, body: FunctionBody) -> int | None:
    """Where the entry probe goes: a place at which SP and the arguments are as at the call.

    It skips padding, which the kernel would single-step, while it emulates the usual next
    instruction. It stays before any loop head, where it would fire on each iteration.
    """
    address, fallback, scanner = start, None, body.code.scanner
    for _ in range(_MAX_STEPS):
        instruction = body.instructions.get(address)
        if instruction is None or (address != start and address in body.jump_targets):
            break
        is_padding = scanner.is_padding(instruction)
        can_probe = body.can_probe_at(address)
        if can_probe and not is_padding:
            return address
        if can_probe and fallback is None:
            fallback = address
        if not is_padding and (
            fallback is not None or not scanner.preserves_arguments(instruction)
        ):
            break
        address += len(instruction)
    return fallback


def after_stack_check(body: FunctionBody) -> int:
    """Skips Go's stack check, which runs again after the stack has grown."""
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


def _grows_stack(body: FunctionBody, address: int) -> bool:
    call = body.next_transfer(address) if address in body else None
    jump = body.next_transfer(call.end) if call and call.flow is Flow.CALL else None
    return jump is not None and jump.flow is Flow.JUMP and jump.target == body.start
