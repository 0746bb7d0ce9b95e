"""All of a function's code, and the checks that it is code and has been split rightly."""

from bisect import bisect_left
from itertools import islice

from ebpfprof.arch.instructions.effects import Flow
from ebpfprof.arch.scanning.scanner import Instructions, Transfer
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.uprobes.planning.code import MAX_FUNCTION_BYTES, Code

_MAX_PARTS = 64


class DoubtError(Exception):
    """Why a function's exits cannot be probed, as a phrase about it."""


class Body:
    def __init__(self, code: Code, start: int) -> None:
        self._code = code
        self.start = start
        self.parts: list[tuple[int, int]] = []
        self.instructions: Instructions = {}
        self.transfers: list[Transfer] = []
        self.jump_targets: set[int] = set()
        self.parse_budget = ParseBudget()
        self._run_ends: list[int] = []  # where instructions give way to data or to other code

    def __contains__(self, address: int) -> bool:
        return any(start <= address < end for start, end in self.parts)

    def add(self, start: int, end: int) -> list[Transfer]:
        """Takes in one more part, and returns its transfers."""
        size = end - start + sum(last - first for first, last in self.parts)
        if size > MAX_FUNCTION_BYTES or len(self.parts) == _MAX_PARTS:
            raise DoubtError("it is too large")
        if any(start < last and first < end for first, last in self.parts):
            raise DoubtError("its parts overlap")
        instructions = self._code.instructions(start, end)
        transfers = self._code.scanner.transfers(instructions)
        self.parts.append((start, end))
        self.instructions |= instructions
        self.transfers = sorted(self.transfers + transfers) if self.transfers else transfers
        self.jump_targets |= {
            jump.target for jump in transfers if jump.flow is Flow.JUMP and jump.target is not None
        }
        if sum(map(len, instructions.values())) == end - start:
            self._run_ends.append(end)
        elif self._code.scanner.has_literal_pools and self._code.read(end - 1, 1):
            ends = (address + len(code) for address, code in instructions.items())
            self._run_ends += [address for address in ends if address not in instructions]
        else:
            raise DoubtError("it holds bytes that are no known instruction")
        return transfers

    def add_opening(self) -> None:
        """For a function of unknown extent: only its first instruction is surely its own."""
        end = self.start + self._code.scanner.longest_instruction
        self.instructions = dict(islice(self._code.instructions(self.start, end).items(), 1))

    def next_transfer(self, address: int) -> Transfer | None:
        index = bisect_left(self.transfers, (address,))
        return self.transfers[index] if index < len(self.transfers) else None

    def check_flow(self) -> None:
        """Raises DoubtError unless control stays on the instructions as they were split."""
        if any(target in self for target in self.jump_targets - self.instructions.keys()):
            raise DoubtError("it jumps into the middle of an instruction, or into data")
        for call in self.transfers:
            # i386 calls the next instruction to learn its address.
            is_inner = call.flow is Flow.CALL and call.target not in (None, self.start, call.end)
            if is_inner and (call.target or 0) in self:
                raise DoubtError("it calls into its own body")

    def check_ends(self) -> None:
        for end in self._run_ends:
            if end not in self.instructions and self._runs_on_to(end):
                raise DoubtError("it may run into data" if end in self else "it runs off its end")

    def check_for_data(self) -> None:
        """An address that it takes of itself is a label's only if code leads there as well."""
        for address in self._code.addresses(self.instructions):
            if address == self.start or address not in self:
                continue
            is_known_data = self._code.scanner.has_literal_pools and not any(
                address - offset in self.instructions for offset in range(4)
            )
            if not is_known_data and not self._is_label(address):
                raise DoubtError("it may hold data among its instructions")

    def check_reached(self, exits: list[int]) -> None:
        """What no direct jump leads to is code only if a switch or an exception can lead there."""
        if any(self._code.has_landing_pads(start) for start, _ in self.parts):
            return
        reached = self._reached()
        if any(transfer.flow is Flow.COMPUTED_JUMP for transfer in reached.values()):
            return
        # glibc's system calls end in a dead return. One of a single byte could well be data.
        spare = {each.end for each in reached.values()} if self._code.scanner.alignment > 1 else ()
        returns = {each.address for each in self.transfers if each.flow is Flow.RETURN}
        if set(exits) - reached.keys() - returns.intersection(spare):
            raise DoubtError("nothing leads to some of its code, which may be data")

    def _reached(self) -> dict[int, Transfer]:
        reached: dict[int, Transfer] = {}
        pending = [self.start]
        while pending:
            address = pending.pop()
            transfer = self.next_transfer(address) if address in self.instructions else None
            if transfer is None or transfer.address in reached:
                continue
            reached[transfer.address] = transfer
            if transfer.may_go_on:
                pending.append(transfer.end)
            if transfer.flow is Flow.JUMP and transfer.target is not None:
                pending.append(transfer.target)
        return reached

    def _is_label(self, address: int) -> bool:
        return address in self.instructions and (
            address in self.jump_targets or self._runs_on_to(address)
        )

    def _runs_on_to(self, address: int) -> bool:
        """A call before it is taken not to return."""
        while (previous := self.before(address)) is not None:
            self.parse_budget.tick()
            if not self._code.scanner.is_padding(self.instructions[previous]):
                last = self.next_transfer(previous)
                return last is None or last.address != previous or last.is_conditional
            if previous in self.jump_targets or previous == self.start:
                return True
            address = previous
        return False

    def before(self, address: int) -> int | None:
        for size in range(1, self._code.scanner.longest_instruction + 1):
            if len(self.instructions.get(address - size, b"")) == size:
                return address - size
        return None
