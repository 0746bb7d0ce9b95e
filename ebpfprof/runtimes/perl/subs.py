"""Names Perl's frames. It reads the same words as `perl_sub_name` in bpf/perl.h copies."""

from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.listing.lists import ListedFrame
from ebpfprof.runtimes.listing.reader import Code, Memory
from ebpfprof.runtimes.perl.builds import PerlLayout

# As in bpf/perl.h.
TOP_LEVEL, SORT_BLOCK = 1, 2
COP_LINE = 36
CV_STASH, CV_START, CV_NAME, CV_FLAGS = 32, 40, 56, 92
GV_NAME, GV_STASH = 32, 40
HV_BUCKETS, HV_MAX = 16, 24
AUX_NAME_COUNT = 28
HEK_TEXT = 8
CV_IS_NAMED = 0x8000

_HEK_LENGTH = 4
_MAX_NAME_BYTES = 1024
_WITHOUT_SUB = {TOP_LEVEL: "(top level)", SORT_BLOCK: "(sort block)"}


class Sub(Code):
    def lines_at(self, position: int) -> list[Line]:
        return [Line(self.function, position & 0x7FFFFFFF or self.function.start_line)]


def read_sub(layout: PerlLayout, memory: Memory, frame: ListedFrame) -> Sub | None:
    file = _text(memory.read(frame.address, frame.position >> 32))
    name, start_line = _WITHOUT_SUB.get(frame.code), 0
    if name is None:
        body = memory.word(frame.code)
        name = _full_name(layout, memory, body)
        # The first op is a statement. Any other kind has padding there.
        start_line = memory.number(memory.word(body + CV_START) + COP_LINE, 4) & 0x7FFFFFFF
    if not name or memory.has_missed:
        return None
    # With a system name, pprof would take it for C++.
    return Sub(Function(name, "", file, start_line))


def _full_name(layout: PerlLayout, memory: Memory, body: int) -> str:
    name, stash = memory.word(body + CV_NAME), memory.word(body + CV_STASH)
    if not name:  # the main program, which a pattern's code block runs in
        return _WITHOUT_SUB[TOP_LEVEL]
    if not memory.number(body + CV_FLAGS, 4) & CV_IS_NAMED:
        glob = memory.word(name)
        name, stash = memory.word(glob + GV_NAME), memory.word(glob + GV_STASH)
    package = _key(memory, _stash_name(layout, memory, stash)) if stash else ""
    own = _key(memory, name)
    return own and f"{package or '__ANON__'}::{own}"


def _stash_name(layout: PerlLayout, memory: Memory, stash: int) -> int:
    body = memory.word(stash)
    aux = body + layout.stash_aux
    if not layout.stash_aux:
        aux = memory.word(stash + HV_BUCKETS) + 8 * memory.word(body + HV_MAX) + 8
    name = memory.word(aux)
    return memory.word(name) if memory.number(aux + AUX_NAME_COUNT, 4) else name


def _key(memory: Memory, key: int) -> str:
    length = memory.number(key + _HEK_LENGTH, 4) if key else 0
    return _text(memory.read(key + HEK_TEXT, length)) if length <= _MAX_NAME_BYTES else ""


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
