"""Adapters pass arguments between compiled and interpreted code.

To make room for them they move the return address by way of RAX, and keep the caller's SP in R13.
The code that is still to run tells how far they have come.
"""

import re
from typing import Final

from ebpfprof.runtimes.hotspot.exits import R13, RAX, Exit, register, returning_from
from ebpfprof.unwind.runtime import Cursor

# mov %rsp, %r13; sub $N, %rsp; and $-16, %rsp; and then push %rax, or mov %rax, (%rsp)
_MOVING: Final = re.compile(
    rb"(?P<keep>\x4c\x8b\xec)?(?:\x48\x83\xec.|\x48\x81\xec..\0\0)?(?:\x48\x83\xe4\xf0)?"
    rb"(?:\x50|\x48\x89\x04\x24)",
    re.DOTALL,
)
# mov %rsp, %r13, or lea 8(%rsp), %r13; mov %r13, %rsp; the jump into either kind of code
_NEXT_STEP: Final = re.compile(
    rb"\x4c\x8b\xec|\x4c\x8d\x6c\x24\x08|(?P<back>\x49\x8b\xe5)|(?P<interpret>\xff\xe1)|\x41\xff\xe3"
)


def way_out(ahead: bytes, cursor: Cursor) -> Exit:
    sp, kept = int(cursor.sp), register(cursor, R13)
    step = _NEXT_STEP.search(ahead)
    if step is not None and step["back"]:  # it is calling the VM to patch its caller
        return returning_from(kept)
    if moving := _MOVING.match(ahead):
        return Exit(sp if moving["keep"] else kept, 0, RAX)
    # An interpreted caller is found by RBP, so it does no harm that its SP has been moved.
    return Exit(kept, sp) if step is not None and step["interpret"] else returning_from(sp)
