"""Decodes the frames of .NET's methods on x86_64, whose prologues and epilogues have few forms.

A method that sets up RBP has a frame record there. Any other keeps SP constant between its prologue
and its epilogues. `unwind.analysis` does not know the frames of on-stack replacement (OSR).
Prologues are decoded only for code that a perf map lists, which comes without unwind info.
"""

# Compiled with mypyc.

import re
from typing import Final

from ebpfprof.arch.descriptor import FrameLayout, ReadCode
from ebpfprof.arch.patterns import signed_number
from ebpfprof.arch.x86_64 import BY_ENCODING, RBP, RIP, RSP
from ebpfprof.runtimes.jit.lookahead import FRAME_RECORD, Lookahead

_PROLOGUE_BYTES: Final = 128
EPILOGUE_BYTES: Final = 24
_STUB_BYTES: Final = 32
_MAX_SEARCHED_BYTES: Final = 1 << 18

_PROLOGUE_STEP: Final = re.compile(
    rb"(?P<push_rbp>\x55)|(?P<push>[\x50\x53\x56\x57]|\x41[\x54-\x57])"
    rb"|\x48\x83\xec(?P<sub8>.)|\x48\x81\xec(?P<sub32>....)"
    rb"|\x4c\x8d\x9c\x24(?P<probed>....)"  # lea r11, [rsp - N]; a helper then touches the pages
    rb"|(?P<probe>\xe8....|\xff\x15....)(?=\x49\x8b\xe3)|(?P<from_r11>\x49\x8b\xe3)"
    rb"|(?P<link>\x48\x8b\xec|\x48\x8d\x2c\x24|\x48\x8d\x6c\x24.|\x48\x8d\xac\x24....)"
    rb"|\xc5\xf8\x77|\x85\x84\x24....",  # vzeroupper; test [rsp - N], eax
    re.DOTALL,
)
_POPS: Final = rb"((?:[\x5b\x5d-\x5f]|\x41[\x5c-\x5f])*)"
# Then ret, or a tail call: through a cell, marked by REX.W, or direct.
_EPILOGUE: Final = re.compile(
    _POPS + rb"(?:\xc3|\xff\x25|[\x48\x49]\xff[\x20-\x27\x60-\x67\xa0-\xa7\xe0-\xe7]|\xe9(....))",
    re.DOTALL,
)
_POP_RAX: Final = 0x58
_POP: Final = re.compile(rb"\x41?.", re.DOTALL)

# Moves between registers, of constants and from memory, and then a jump or ret.
_STRAIGHT_STUB: Final = re.compile(
    rb"(?:[\x48\x49][\xb8-\xbf\xa1].{8}|\x48\x8b(?:[\x07\xf7]|\x40.|[\x05\x80]....))*"
    rb"(?:[\xc3\xe9]|\xff[\x20\x25\x60\xa0\xe0])",
    re.DOTALL,
)

# An OSR method extends the frame of the method that it replaces. It copies the saved RBP, but
# not the return address: mov rax, [rbp]; push rax
_OSR_START: Final = b"\x48\x8b\x45\x00\x50"
_OSR_PROLOGUE: Final = re.compile(
    rb"(?:\x48\x83\xec.|\x48\x81\xec....)?(?:\xc5\xf8\x77)?"
    rb"(?:[\x48\x4c]\x89(?:[\x5c\x64\x6c\x74\x7c]\x24(.)|[\x9c\xa4\xac\xb4\xbc]\x24(....)))?"
    rb".*?(?:\x48\x8b\xec|\x48\x8d\x2c\x24|\x48\x8d\x6c\x24(.)|\x48\x8d\xac\x24(....))",
    re.DOTALL,
)
_OSR_EPILOGUE: Final = re.compile(
    rb"(?:\x48\x83\xc4(.)|\x48\x81\xc4(....))" + _POPS + rb"(?<=\x5d)\xc3", re.DOTALL
)


def layout_at(
    read: ReadCode, start: int, end: int, pc: int, is_interrupted: bool
) -> FrameLayout | None:
    if is_interrupted and (
        layout := layout_in_epilogue(read(pc, EPILOGUE_BYTES), pc, range(start, end))
    ):
        return layout
    head = read(start, min(_PROLOGUE_BYTES, end - start))
    if head.startswith(_OSR_START):
        return _in_osr_method(read(start, min(_MAX_SEARCHED_BYTES, end - start)), pc - start)
    return _after_prologue(head, pc - start)


def layout_in_stub(read: ReadCode, pc: int) -> FrameLayout:
    """A stub sets up no frame, but some push a register or two before they jump on."""
    if not _STRAIGHT_STUB.match(read(pc, _STUB_BYTES)):
        layout = Lookahead(read).layout_at(pc)
        if layout and layout.base == RSP and layout.size > 0:
            return layout
    return _layout_from_sp(8, 0)


def _after_prologue(head: bytes, offset: int) -> FrameLayout:
    """The layout after the part of the prologue that lies before `offset`."""
    position, size, probed, rbp_offset = 0, 8, 0, 0
    while position < offset and (step := _PROLOGUE_STEP.match(head, position)):
        position, kind = step.end(), step.lastgroup
        if kind == "link":
            return FRAME_RECORD
        if kind in ("push", "push_rbp"):
            size += 8
            rbp_offset = -size if kind == "push_rbp" else rbp_offset
        elif kind in ("sub8", "sub32"):
            size += signed_number(step[kind])
        elif kind == "probed":
            probed = -signed_number(step[kind])
        elif kind == "from_r11":
            size += probed
    return _layout_from_sp(size, rbp_offset)


def layout_in_epilogue(code: bytes, pc: int, method: range) -> FrameLayout | None:
    match = _EPILOGUE.match(code)
    if match is None or (match[2] and pc + match.end() + signed_number(match[2]) in method[1:]):
        return None
    pops = _POP.findall(match[1])
    size = 8 * len(pops) + 8
    numbers = [pop[-1] - _POP_RAX + 8 * (len(pop) - 1) for pop in pops]
    saved = [(BY_ENCODING[number], 8 * place - size) for place, number in enumerate(numbers)]
    return FrameLayout(RSP, size, (*saved, (RIP, -8)))


def _in_osr_method(code: bytes, offset: int) -> FrameLayout | None:
    """Locates the real frame record by the registers saved just below it, or by the epilogue."""
    prologue = _OSR_PROLOGUE.match(code[:_PROLOGUE_BYTES], len(_OSR_START))
    if prologue is None:
        return None
    if offset < prologue.end():
        return FRAME_RECORD  # of the method that it replaces
    if first_saved := prologue[1] or prologue[2]:
        size = signed_number(first_saved) + 24
    elif epilogue := _OSR_EPILOGUE.search(code):
        size = signed_number(epilogue[1] or epilogue[2]) + 8 * len(_POP.findall(epilogue[3])) + 8
    else:
        return None
    return FRAME_RECORD._replace(size=size - signed_number(prologue[3] or prologue[4] or b""))


def _layout_from_sp(size: int, rbp_offset: int) -> FrameLayout:
    return FrameLayout(RSP, size, ((RBP, rbp_offset), (RIP, -8)) if rbp_offset else ((RIP, -8),))
