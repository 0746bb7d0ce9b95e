"""The frames of .NET's methods on x86_64, whose prologues and epilogues have few forms.

A method that sets up RBP leaves a frame record there. Any other keeps SP still, from the end of
its prologue to the start of an epilogue.
"""

import re
from typing import Final

from ebpfprof.arch.descriptor import FrameLayout, ReadCode
from ebpfprof.arch.x86_64 import RBP, RIP, RSP
from ebpfprof.runtimes.jit.lookahead import FRAME_RECORD

_PROLOGUE_BYTES: Final = 128
_EPILOGUE_BYTES: Final = 24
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
_POP: Final = re.compile(rb"\x41?.", re.DOTALL)

# A method that replaces a running one builds on that one's frame. It copies the saved RBP, but
# not the return address: mov rax, [rbp]; push rax
_REPLACEMENT: Final = b"\x48\x8b\x45\x00\x50"
_REPLACEMENT_PROLOGUE: Final = re.compile(
    rb"(?:\x48\x83\xec.|\x48\x81\xec....)?(?:\xc5\xf8\x77)?"
    rb"(?:[\x48\x4c]\x89(?:[\x5c\x64\x6c\x74\x7c]\x24(.)|[\x9c\xa4\xac\xb4\xbc]\x24(....)))?"
    rb".*?(?:\x48\x8b\xec|\x48\x8d\x2c\x24|\x48\x8d\x6c\x24(.)|\x48\x8d\xac\x24(....))",
    re.DOTALL,
)
_REPLACEMENT_EPILOGUE: Final = re.compile(
    rb"(?:\x48\x83\xc4(.)|\x48\x81\xc4(....))" + _POPS + rb"(?<=\x5d)\xc3", re.DOTALL
)


def layout_at(
    read: ReadCode, start: int, end: int, pc: int, is_interrupted: bool
) -> FrameLayout | None:
    if is_interrupted and (
        layout := _in_epilogue(read(pc, _EPILOGUE_BYTES), pc, range(start, end))
    ):
        return layout
    head = read(start, min(_PROLOGUE_BYTES, end - start))
    if head.startswith(_REPLACEMENT):
        return _of_replacement(read(start, min(_MAX_SEARCHED_BYTES, end - start)), pc - start)
    return _after_prologue(head, pc - start)


def _after_prologue(head: bytes, offset: int) -> FrameLayout:
    """Or after as much of it as has run."""
    position, size, probed, rbp_at = 0, 8, 0, 0
    while position < offset and (step := _PROLOGUE_STEP.match(head, position)):
        position, kind = step.end(), step.lastgroup
        if kind == "link":
            return FRAME_RECORD
        if kind in ("push", "push_rbp"):
            size += 8
            rbp_at = -size if kind == "push_rbp" else rbp_at
        elif kind in ("sub8", "sub32"):
            size += _number(step[kind])
        elif kind == "probed":
            probed = -_number(step[kind])
        elif kind == "from_r11":
            size += probed
    return _by_sp(size, rbp_at)


def _in_epilogue(code: bytes, pc: int, method: range) -> FrameLayout | None:
    match = _EPILOGUE.match(code)
    if match is None or (match[2] and pc + match.end() + _number(match[2]) in method[1:]):
        return None
    pops = _POP.findall(match[1])
    size = 8 * len(pops) + 8
    return _by_sp(size, 8 * pops.index(b"\x5d") - size if b"\x5d" in pops else 0)


def _of_replacement(code: bytes, offset: int) -> FrameLayout | None:
    """It saves registers right below the true frame record, and its epilogue climbs up to that."""
    prologue = _REPLACEMENT_PROLOGUE.match(code[:_PROLOGUE_BYTES], len(_REPLACEMENT))
    if prologue is None:
        return None
    if offset < prologue.end():
        return FRAME_RECORD  # of the method that it replaces
    if first_saved := prologue[1] or prologue[2]:
        size = _number(first_saved) + 24
    elif epilogue := _REPLACEMENT_EPILOGUE.search(code):
        size = _number(epilogue[1] or epilogue[2]) + 8 * len(_POP.findall(epilogue[3])) + 8
    else:
        return None
    return FRAME_RECORD._replace(size=size - _number(prologue[3] or prologue[4] or b""))


def _by_sp(size: int, rbp_at: int) -> FrameLayout:
    return FrameLayout(RSP, size, ((RBP, rbp_at), (RIP, -8)) if rbp_at else ((RIP, -8),))


def _number(operand: bytes) -> int:
    return int.from_bytes(operand, "little", signed=True)
