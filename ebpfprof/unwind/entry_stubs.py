"""Finds the native caller of threaded code, such as GHC's, which has no frame of its own.

Native code enters it by calling a stub, which saves the registers and jumps:

    higher  | native caller  |
            | return address |  follows a direct call to the stub
            | stub's frame   |  its size follows from the stub's instructions
    SP  ->  +----------------+  at each computed jump

The stack also has old return addresses, so one counts only at exactly the right distance.
"""

# Compiled with mypyc.

from typing import Final

from ebpfprof.arch.descriptor import Arch
from ebpfprof.native import i64
from ebpfprof.process.space import AddressSpace
from ebpfprof.unwind.frame import StackMemory
from ebpfprof.unwind.rule import Rule, guessed_rule
from ebpfprof.unwind.sites import RuleCache

_MAX_FRAME_BYTES: Final = 32 << 10  # GHC's is 16 KiB


def rule_by_entry_stub(
    cache: RuleCache, arch: Arch, space: AddressSpace, stack: StackMemory, sp: i64, change: i64
) -> Rule | None:
    """The rule for code that will add `change` to SP, and then jump away."""
    bottom = sp + change
    slot = bottom
    while slot < bottom + _MAX_FRAME_BYTES and slot < stack.top:
        word = stack.word(slot) if stack.has_word(slot) else i64(0)
        mapping = space.find(word - 1) if word > 0 else None
        if mapping is not None and mapping.origin.inode:
            layout = cache.sites_in(space, mapping).stub_called_before(word + mapping.to_offset)
            if layout and (arch.return_register, slot - bottom - layout.size) in layout.saved:
                return guessed_rule("code", layout._replace(size=layout.size + change), arch)
        slot += stack.word_size
    return None
