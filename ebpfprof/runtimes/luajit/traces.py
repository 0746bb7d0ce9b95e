"""A compiled trace, and the calls that it has inlined.

A trace keeps those calls off the Lua stack. But each of its snapshots, from which the interpreter
would go on, has their frames, and says where its part of the machine code starts.
"""

from bisect import bisect_right
from collections.abc import Iterator
from struct import Struct, iter_unpack
from typing import NamedTuple

from ebpfprof.profile.model import Function
from ebpfprof.runtimes.listing.reader import Code, Memory

# type, snapshots, IR, first constant, entries; the two tables; code size, code, stack bytes
_HEAD = Struct("<9xBH20xQIIQQ20xIQ6xH")
_FIXED_FIELDS = slice(32, 96)
_SNAPSHOT = Struct("<I2xH2xBx")  # first entry, offset in the machine code, entries
_TYPE_TRACE = 9
_CONSTANTS_END = 0x8000
_IS_LINK = 0x10000
_IR_OBJECT = 24
_IR_WIDE_CONSTANTS = (_IR_OBJECT, 25, 26, 28, 29)  # also two pointers, a double and an integer
_IR_PROTOTYPE, _IR_FUNCTION = 7, 8
_MAX_ENTRIES = 1 << 20

LINK_CONTINUATION, LINK_VARARG = 2, 3  # of the low three bits; 0 of the low two is a PC


class InlinedCall(NamedTuple):
    pc: int  # after the current instruction; 0 in a built-in function
    function: int  # 0 if it is not a constant


class Snapshot(NamedTuple):
    calls: list[InlinedCall]  # innermost first; the last is the frame that is on the Lua stack
    has_tail_call: bool  # another function has taken over that frame
    has_gap: bool = False  # calls start or end before the next snapshot


class Trace(Code):
    def __init__(self, address: int, head: bytes, tables: tuple[bytes, bytes, bytes]) -> None:
        super().__init__(Function("", ""), sum(map(len, tables)))
        self.address, self._head = address, head
        size, self.start, self.stack_bytes = _HEAD.unpack(head)[7:]
        self.end: int = self.start + size
        self.key = hash(head[_FIXED_FIELDS]) % (1 << 56)
        self._snapshots = list(_SNAPSHOT.iter_unpack(tables[0]))
        self._offsets = [offset for _, offset, _ in self._snapshots]
        self._entries, self._constants = tables[1:]

    def exists_in(self, live: Memory) -> bool:
        return live.read(self.address, _HEAD.size)[_FIXED_FIELDS] == self._head[_FIXED_FIELDS]

    def snapshot_number(self, pc: int, unit: int) -> int:
        """The offsets count units of so many bytes."""
        return max(bisect_right(self._offsets, (pc - self.start) // unit) - 1, 0)

    def certain_calls(self, number: int) -> Snapshot:
        """The calls of a snapshot that have not returned by the next one.

        The others end somewhere in its code, and could appear to make a call that follows them.
        """
        calls, has_tail_call, _ = self._snapshot(number)
        later = self._snapshot(number + 1).calls if number + 1 < len(self._snapshots) else []
        depth = 1
        while depth < min(len(calls), len(later)) and calls[-depth].pc == later[-depth].pc:
            depth += 1
        return Snapshot(calls[-depth:], has_tail_call, depth < max(len(calls), len(later)))

    def callees(self) -> Iterator[tuple[int, bool]]:
        """The trace has a constant for each function that it inlines, or for its prototype.

        Yields the address, and whether it is a prototype's.
        """
        at, constants = 0, self._constants
        while at + 16 <= len(constants):
            kind, opcode = constants[at + 4] & 0x1F, constants[at + 5]
            if opcode == _IR_OBJECT and kind in (_IR_PROTOTYPE, _IR_FUNCTION):
                yield int.from_bytes(constants[at + 8 : at + 16], "little"), kind == _IR_PROTOTYPE
            at += 16 if opcode in _IR_WIDE_CONSTANTS else 8

    def _snapshot(self, number: int) -> Snapshot:
        first, _, count = self._snapshots[number]
        end = 4 * (first + count)
        by_slot = {
            each >> 24: each for (each,) in iter_unpack("<I", self._entries[4 * first : end])
        }
        # The PC is that of the next instruction to run.
        pc = (int.from_bytes(self._entries[end : end + 8], "little") >> 8) + 4
        calls: list[InlinedCall] = []
        for slot in sorted(by_slot, reverse=True):
            if slot > 1 and by_slot[slot] & _IS_LINK:
                link = self._constant(by_slot[slot])
                if link % 8 == LINK_VARARG:  # the function's other frame follows
                    continue
                calls.append(InlinedCall(pc, self._constant(by_slot.get(slot - 1, 0))))
                is_continuation = link % 8 == LINK_CONTINUATION
                pc = self._constant(by_slot.get(slot - 2, 0)) if is_continuation else link
                pc = 0 if pc % 4 else pc
        calls.append(InlinedCall(pc, self._constant(by_slot.get(0, 0))))
        return Snapshot(calls, 1 in by_slot)

    def _constant(self, entry: int) -> int:
        """A 64-bit constant is in the instruction after its own. 0 for any other value."""
        at = len(self._constants) - 8 * (_CONSTANTS_END - (entry & 0xFFFF) - 1)
        return int.from_bytes(self._constants[at : at + 8], "little") if at > 0 else 0


def read_trace(memory: Memory, address: int) -> Trace | None:
    """None if it cannot be read, or is not a trace."""
    head = memory.read(address, _HEAD.size)
    if not head:
        return None
    kind, count, ir, first_constant, entry_count, snapshots, entries = _HEAD.unpack(head)[:7]
    is_sane = count and first_constant < _CONSTANTS_END and entry_count < _MAX_ENTRIES
    if kind != _TYPE_TRACE or not is_sane:
        return None
    spans = [(snapshots, count * _SNAPSHOT.size), (entries, entry_count * 4)]
    spans.append((ir + 8 * first_constant, 8 * (_CONSTANTS_END - first_constant)))
    first, second, third = (memory.read(*span) or memory.live().read(*span) for span in spans)
    if not (first and second and third):
        return None
    trace = Trace(address, head, (first, second, third))
    is_copied = not (memory.has_missed or memory.is_live())
    return trace if is_copied or trace.exists_in(memory.live()) else None


def trace_addresses(live: Memory, table_pointer: int) -> list[int]:
    """The compiler's table, whose size is 12 bytes after the pointer to it."""
    count = min(live.number(table_pointer + 12, 4), 1 << 16)
    table = live.read(live.word(table_pointer), 8 * count)
    return [address for (address,) in iter_unpack("<Q", table) if address]


def code_range(live: Memory, address: int) -> tuple[int, int] | None:
    """The start and end of a trace's machine code. None if the memory cannot be read."""
    head = live.read(address, _HEAD.size)
    if not head:
        return None
    kind, *_, size, start, _ = _HEAD.unpack(head)
    return (start, start + size) if kind == _TYPE_TRACE else (0, 0)
