"""What a probe does and reads, and the notes that it sends: bpf/recipes.h."""

from enum import IntEnum
from struct import Struct
from typing import Final, NamedTuple

from ebpfprof.arch.descriptor import Arch

MAX_OPERANDS: Final = 12
MAX_STRING_BYTES: Final = 256

NOTE_HIT: Final = 1
NOTE_HIT_WITH_STACK: Final = 2
NOTE_STRING: Final = 3
NOTE_ASKED: Final = 4
NOTE_RETURNED: Final = 5
NOTE_LEFT: Final = 6
NOTE_FREED: Final = 7
NOTE_RESIZING: Final = 8
NOTE_UNMAPPED: Final = 9
NOTE_FREES_MISSED: Final = 10

ASKED_WITH_STACK: Final = 1
ASKED_FOR_MAPPING: Final = 2
ASKED_TO_RESIZE_OLDER: Final = 4

_HEAD: Final = Struct("=BBBx")
_OPERAND: Final = Struct("=HHBBBxi")
_NO_REGISTER: Final = 0xFFFF
_OLD_BLOCK: Final = 3

RECIPE_BYTES: Final = _HEAD.size + (1 + MAX_OPERANDS) * _OPERAND.size
RECIPE_STRIDE: Final = RECIPE_BYTES + 7 & ~7  # the kernel aligns the values of an array


class Action(IntEnum):
    REPORT = 0
    REPORT_WITH_STACK = 1
    ALLOCATE = 2
    ALLOCATE_UNSEEN = 3
    MAP_MEMORY = 4
    RETURN = 5
    DETOUR = 6
    ABANDON = 7
    FREE = 8
    UNMAP = 9
    REPORT_WITH_CALLER = 10
    REPORT_RETURN = 11


ALLOCATING: Final = (Action.ALLOCATE, Action.ALLOCATE_UNSEEN, Action.MAP_MEMORY)


class Value(NamedTuple):
    """base + scaled * scale + displacement, or the word there. Registers go by DWARF numbers."""

    base: int = -1
    scaled: int = -1
    scale: int = 1
    displacement: int = 0
    is_memory: bool = False
    is_string: bool = False  # the bytes that it points at are sent too


def constant(number: int) -> Value:
    return Value(displacement=number)


def argument(arch: Arch, position: int) -> Value:
    """Of a C function, at its entry."""
    calling = arch.calling
    if position < len(calling.arguments):
        return Value(calling.arguments[position])
    offset = calling.stack_arguments_at + (position - len(calling.arguments)) * arch.word_size
    return Value(arch.sp, displacement=offset, is_memory=True)


def return_address(arch: Arch) -> Value:
    """At a function's entry."""
    is_pushed = arch.return_register == arch.pc
    return Value(arch.sp, is_memory=True) if is_pushed else Value(arch.return_register)


class Recipe(NamedTuple):
    action: Action
    operands: tuple[Value, ...] = ()
    sp_offset: int = 0  # from SP at the probe to SP at the function's entry

    def may_release_memory(self) -> bool:
        if self.action in (Action.ALLOCATE, Action.ALLOCATE_UNSEEN):
            return self.operands[_OLD_BLOCK] != constant(0)
        return self.action in (Action.FREE, Action.UNMAP, Action.MAP_MEMORY)  # with MAP_FIXED

    def encode(self, arch: Arch, host: Arch) -> bytes:
        saved = dict(host.kernel.saved_registers)[arch.elf_machine]

        def place(register: int) -> int:
            return _NO_REGISTER if register < 0 else saved.index(register) * host.word_size

        operands = [
            _OPERAND.pack(
                place(v.base), place(v.scaled), v.scale, v.is_memory, v.is_string, v.displacement
            )
            for v in (Value(arch.sp, displacement=self.sp_offset), *self.operands)
        ]
        head = _HEAD.pack(self.action, arch.word_size, len(self.operands))
        return b"".join([head, *operands]).ljust(RECIPE_BYTES, b"\0")
