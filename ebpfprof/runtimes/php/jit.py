"""Unwinds the code of opcache's JIT.

The interpreter jumps to that code, so it runs in the frame of `execute_ex`. Only its helpers and
its trace exits put more on the stack.
"""

# Compiled with mypyc.

from collections import Counter
from typing import Final

from ebpfprof.arch.descriptor import Arch, FrameLayout
from ebpfprof.binary.symbols import find_symbols
from ebpfprof.binary.tables import ElfTables
from ebpfprof.native import i64
from ebpfprof.unwind.dwarf import DwarfMethod
from ebpfprof.unwind.frame import ADDRESS_LIMIT
from ebpfprof.unwind.rule import Rule, layout_rule
from ebpfprof.unwind.runtime import FrameCursor

# What can lie below the evaluator's frame: arguments, a helper's frame, or all the registers.
_EXTRA_BYTES: Final = (0, 16, 8, 32, 24, 48, 256, 272, 264, 512, 528)
_ADDRESS_MASK: Final = (1 << 48) - 1  # on arm64, a signature may be above
_PROBED_ROWS: Final = 8
# The functions that call the evaluator, or into which a compiler can inline such a call.
_CALLERS: Final = (
    "zend_execute",
    "zend_execute_script",
    "zend_execute_scripts",
    "zend_eval_stringl",
    "zend_call_function",
    "zend_generator_resume",
)


def return_address_by(rule: Rule, cursor: FrameCursor) -> i64:
    """What the rule would find, or 0."""
    registers, stack, saved = cursor.registers, cursor.stack, rule.saved
    if rule.leaves_return_address_in(rule.return_register) and registers.has(rule.return_register):
        return registers.values[rule.return_register] & _ADDRESS_MASK
    base = registers.values[rule.base] if registers.has(rule.base) else i64(0)
    if 0 < base < ADDRESS_LIMIT:
        for index in range(0, len(saved), 2):
            slot = base + rule.size + saved[index + 1]
            if saved[index] == rule.return_register and stack.has_word(slot):
                return stack.word(slot) & _ADDRESS_MASK
    return 0


class JitRules:
    """The rules for the generated code of one build."""

    def __init__(self, tables: ElfTables, arch: Arch, start: int, size: int) -> None:
        self._elf, self._arch = tables.elf, arch
        self._callers = list(find_symbols(tables.elf, _CALLERS).values())
        self._is_after_call: dict[int, bool] = {}  # by link address
        self.rules: list[Rule] = []
        dwarf = DwarfMethod(arch)
        points = range(start + size // _PROBED_ROWS, start + size, size // _PROBED_ROWS + 1)
        usual = Counter([dwarf.rule_at(tables, at) for at in points]).most_common(1)
        body = usual[0][0] if usual else None
        if body is None or body.row is not None or body.ending is not None:
            return
        numbers = list(body.saved)
        saved = tuple(zip(numbers[::2], numbers[1::2], strict=True))
        for extra in _EXTRA_BYTES if body.base == arch.sp else _EXTRA_BYTES[:1]:
            rule = layout_rule("php", FrameLayout(body.base, body.size + extra, saved), arch)
            rule.classify(arch.sp, arch.frame_records[0][0].base)
            self.rules.append(rule)

    def rule_at(self, cursor: FrameCursor, bias: int) -> Rule | None:
        """The first rule that leads to the evaluator's caller. None in code of another JIT."""
        for rule in self.rules:
            if self._is_in_caller(int(return_address_by(rule, cursor)) - bias):
                return rule
        return None

    def _is_in_caller(self, address: int) -> bool:
        if address not in self._is_after_call:
            if not any(start < address < start + size for start, size in self._callers):
                return False
            self._is_after_call[address] = self._arch.follows_call(self._elf.read_at, address)
        return self._is_after_call[address]
