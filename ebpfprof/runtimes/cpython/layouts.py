"""The offsets in CPython's structures. A test compares the fixed ones with their headers."""

from struct import Struct
from typing import NamedTuple

from ebpfprof.arch.arm import ARM
from ebpfprof.arch.i386 import I386

DEBUG_COOKIE = b"xdebugpy"
DEBUG_OFFSETS_BYTES = 1024
_IS_FREE_THREADED_AT = 16
_MAX_HEAD_BYTES = 248  # what BPF reads of an object


class Offsets(NamedTuple):
    """As in `struct python_layout` of bpf/cpython.h. The defaults are those of 3.9."""

    first_interpreter: int = 32
    interpreter_next: int = 0
    interpreter_threads: int = 8
    gil: int = 352
    has_own_gil: int = False
    gil_holder: int = 8
    gil_locked: int = 16
    thread_next: int = 8
    thread_interpreter: int = 16
    thread_id: int = 176
    thread_frame: int = 24
    thread_base_frame: int = 0
    has_cframe: int = False  # then `thread_frame` points to the cframe
    cframe_frame: int = 0
    frame_bytes: int = 112
    frame_previous: int = 24
    frame_code: int = 32
    frame_instruction: int = 104
    frame_owner: int = 0  # if there are entry frames
    code_bytes: int = 128
    code_name: int = 112
    code_full_name: int = 112
    code_file: int = 104
    code_lines: int = 120
    code_first_line: int = 40
    string_bytes: int = 48
    string_length: int = 16
    string_hash: int = 24
    string_kind_bit: int = 2
    non_ascii_bytes: int = 24
    bytes_bytes: int = 32
    bytes_length: int = 16


class PythonLayout(NamedTuple):
    minor: int
    offsets: Offsets
    frame_locals: int
    code_instructions: int = 0

    def for_bpf(self, runtime: int) -> bytes:
        return _BPF_LAYOUT.pack(runtime, *self.offsets)


_BPF_LAYOUT = Struct(f"=Q{len(Offsets._fields)}I")

_V3_11 = Offsets(
    first_interpreter=40,
    interpreter_threads=16,
    gil=360,
    thread_id=152,
    thread_frame=56,
    has_cframe=True,
    cframe_frame=8,
    frame_bytes=72,
    frame_previous=48,
    frame_instruction=56,
    code_bytes=144,
    code_name=120,
    code_full_name=128,
    code_file=112,
    code_lines=136,
    code_first_line=72,
)
_V3_12 = _V3_11._replace(
    interpreter_threads=72,
    gil=384,
    has_own_gil=True,
    thread_id=136,
    cframe_frame=0,
    frame_previous=8,
    frame_code=0,
    frame_owner=70,
    code_first_line=68,
    string_bytes=40,
    non_ascii_bytes=16,
)
_FIXED = {
    8: PythonLayout(8, Offsets(gil=1152), frame_locals=360),
    9: PythonLayout(9, Offsets(), frame_locals=360),
    10: PythonLayout(10, Offsets(frame_instruction=96), frame_locals=352),
    11: PythonLayout(11, _V3_11, frame_locals=72, code_instructions=184),
    12: PythonLayout(12, _V3_12, frame_locals=72, code_instructions=192),
}
_V3_11_I386 = Offsets(
    first_interpreter=28,
    interpreter_threads=12,
    gil=192,
    gil_holder=4,
    gil_locked=8,
    thread_next=4,
    thread_interpreter=8,
    thread_id=88,
    thread_frame=40,
    has_cframe=True,
    cframe_frame=4,
    frame_bytes=32,
    frame_previous=24,
    frame_code=16,
    frame_instruction=28,
    code_bytes=96,
    code_name=84,
    code_full_name=88,
    code_file=80,
    code_lines=92,
    code_first_line=48,
    string_bytes=24,
    string_length=8,
    string_hash=12,
    non_ascii_bytes=12,
    bytes_bytes=16,
    bytes_length=8,
)
# By ELF machine, since i386 aligns 64-bit fields to 4 bytes.
_FIXED_32_BIT = {
    (11, I386.elf_machine): _V3_11_I386,
    (11, ARM.elf_machine): _V3_11_I386._replace(interpreter_threads=16, gil=200),
}

# Later versions describe themselves. These are the numbers of words in _Py_DebugOffsets. A version
# after the last is tried with the last column.
SELF_DESCRIBING = (13, 14, 15)
DESCRIBED_AT = {
    "first_interpreter": (5, 5, 5),
    "interpreter_next": (8, 8, 8),
    "interpreter_threads": (9, 9, 9),
    "gil": (14, 15, 15),
    "own_gil": (15, 16, 16),
    "gil_locked": (17, 18, 18),
    "gil_holder": (18, 19, 19),
    "thread_next": (21, 24, 24),
    "thread_interpreter": (22, 25, 25),
    "thread_frame": (23, 26, 26),
    "thread_base_frame": (0, 0, 27),
    "thread_id": (24, 27, 30),
    "frame_previous": (29, 32, 40),
    "frame_code": (30, 33, 41),
    "frame_instruction": (31, 34, 42),
    "frame_locals": (32, 35, 43),
    "frame_owner": (33, 36, 44),
    "code_file": (35, 40, 48),
    "code_name": (36, 41, 49),
    "code_full_name": (37, 42, 50),
    "code_lines": (38, 43, 51),
    "code_first_line": (39, 44, 52),
    "code_instructions": (43, 48, 56),
    "bytes_length": (65, 75, 87),
    "bytes_bytes": (66, 76, 88),
    "string_length": (69, 79, 91),
    "string_bytes": (70, 80, 92),
}


def fixed_layout(minor: int, machine: int, word_size: int) -> PythonLayout | None:
    if word_size == 8:
        return _FIXED.get(minor)
    offsets = _FIXED_32_BIT.get((minor, machine))
    return offsets and PythonLayout(minor, offsets, frame_locals=40, code_instructions=116)


def described_layout(minor: int, debug_offsets: bytes, word_size: int) -> PythonLayout | None:
    """The layout that a _Py_DebugOffsets gives, or None if its fields are not where we look."""
    if len(debug_offsets) < DEBUG_OFFSETS_BYTES or minor < SELF_DESCRIBING[0]:
        return None
    column = SELF_DESCRIBING.index(min(minor, SELF_DESCRIBING[-1]))
    words = memoryview(debug_offsets)[:DEBUG_OFFSETS_BYTES].cast("Q")
    at = {name: words[places[column]] for name, places in DESCRIBED_AT.items() if places[column]}
    for kind in ("frame", "code"):
        last = max(at[name] for name in Offsets._fields if name.startswith(kind) and name in at)
        at[f"{kind}_bytes"] = last // 8 * 8 + 8
    own_gil = at.pop("own_gil")
    at["gil_locked"] -= own_gil
    at["gil_holder"] -= own_gil
    at["string_hash"] = at["string_length"] + word_size
    if not _is_consistent(at, word_size):
        return None
    # In a free-threaded build, the bits before a string's kind have a byte to themselves.
    kind_bit = 8 if minor >= 14 and debug_offsets[_IS_FREE_THREADED_AT] else 2
    frame_locals, instructions = at.pop("frame_locals"), at.pop("code_instructions")
    offsets = Offsets(
        **at, has_own_gil=True, string_kind_bit=kind_bit, non_ascii_bytes=2 * word_size
    )
    return PythonLayout(minor, offsets, frame_locals, instructions)


def _is_consistent(at: dict[str, int], word: int) -> bool:
    """A field that a new version inserts into the table shifts those after it, and breaks these."""
    heads = (at["frame_bytes"], at["code_bytes"], at["string_bytes"], at["bytes_bytes"])
    return (
        0 <= min(at.values()) <= max(at.values()) < 1 << 16
        and max(*heads, at["gil_locked"]) <= _MAX_HEAD_BYTES
        and at["thread_next"] + word == at["thread_interpreter"]
        and at["thread_frame"] < at["thread_id"]
        and at["code_file"] + word == at["code_name"] == at["code_full_name"] - word
        and at["bytes_length"] == at["string_length"] == at["bytes_bytes"] - 2 * word
        and at["string_hash"] + word + 4 <= at["string_bytes"]
    )
