"""Identifies a CPython build, even a stripped one, and gives the offsets in its structures.

The offsets are for 64-bit CPUs. A test compares them with each version's headers.
"""

from struct import Struct, unpack_from
from typing import NamedTuple

from ebpfprof.binary.elf import Elf
from ebpfprof.binary.symbols import find_symbols
from ebpfprof.runtimes.unsupported import WHOLE_FILE, FunctionSet

_EVALUATOR = "_PyEval_EvalFrameDefault"
# The evaluator up to 3.5, and its callers, since its cold part has no symbol.
_EVALUATING = (
    _EVALUATOR,
    "PyEval_EvalFrameEx",
    "PyEval_EvalCode",
    "PyEval_EvalCodeEx",
    "_PyEval_EvalCodeWithName",
    "_PyFunction_Vectorcall",
)
# Before Py_Version, which came with 3.11: a function that each version was the first to export.
_FIRST_EXPORTED = {"PyIter_Send": 10, "PyFrame_GetCode": 9, "PyCode_NewWithPosOnlyArgs": 8}
_OTHER_SYMBOLS = ("_PyRuntime", "Py_Version", "Py_GetVersion", "_Py_PrintReferences")
_FATAL_MESSAGE = b"Fatal Python error"
_MAX_DATA_BYTES = 16 << 20
_FINAL_RELEASE = 0xF0
_KNOWN = "ebpfprof knows the releases of CPython 3.8 to 3.14"

DEBUG_COOKIE = b"xdebugpy"
DEBUG_OFFSETS_BYTES = 1024
_IS_FREE_THREADED_AT = 16
_MAX_HEAD_BYTES = 248  # what BPF reads of an object


class UnknownBuildError(Exception):
    pass


class Offsets(NamedTuple):
    """As in `struct interpreter` of bpf/cpython_records.h."""

    interpreter_next: int = 0
    interpreter_threads: int = 8
    thread_next: int = 8
    thread_id: int = 176
    thread_frame: int = 24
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
    bytes_bytes: int = 32
    bytes_length: int = 16


class PythonLayout(NamedTuple):
    minor: int
    offsets: Offsets
    first_interpreter: int  # in _PyRuntime
    code_instructions: int = 0
    string_kind_bit: int = 2  # of the word after the hash

    @property
    def non_ascii_bytes(self) -> int:
        """The further fields before the text of such a string."""
        return 24 if self.minor < 12 else 16

    def for_bpf(self, runtime: int, salt: int) -> bytes:
        first = runtime + self.first_interpreter
        return _INTERPRETER.pack(
            first, salt, *self.offsets, self.string_kind_bit, self.non_ascii_bytes
        )


class PythonBuild(NamedTuple):
    """Addresses are link addresses."""

    path: str
    layout: PythonLayout
    runtime: int
    evaluator: range
    evaluating: FunctionSet


_INTERPRETER = Struct(f"=QQ{len(Offsets._fields)}HBB")


_V3_11 = Offsets(
    interpreter_threads=16,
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
    thread_id=136,
    cframe_frame=0,
    frame_previous=8,
    frame_code=0,
    frame_owner=70,
    code_first_line=68,
    string_bytes=40,
)


FIXED = {
    8: PythonLayout(8, Offsets(), 32),
    9: PythonLayout(9, Offsets(), 32),
    10: PythonLayout(10, Offsets(frame_instruction=96), 32),
    11: PythonLayout(11, _V3_11, 40, code_instructions=184),
    12: PythonLayout(12, _V3_12, 40, code_instructions=192),
}


# Later versions describe themselves. These are positions in _Py_DebugOffsets, in 3.13 and 3.14.
SELF_DESCRIBING = (13, 14)


DESCRIBED_AT = {
    "first_interpreter": (40, 40),
    "interpreter_next": (64, 64),
    "interpreter_threads": (72, 72),
    "thread_next": (168, 192),
    "thread_frame": (184, 208),
    "thread_id": (192, 216),
    "frame_previous": (232, 256),
    "frame_code": (240, 264),
    "frame_instruction": (248, 272),
    "frame_owner": (264, 288),
    "code_file": (280, 320),
    "code_name": (288, 328),
    "code_full_name": (296, 336),
    "code_lines": (304, 344),
    "code_first_line": (312, 352),
    "code_instructions": (344, 384),
    "bytes_length": (520, 600),
    "bytes_bytes": (528, 608),
    "string_length": (552, 632),
    "string_bytes": (560, 640),
}


def identify_build(elf: Elf, path: str) -> PythonBuild | None:
    """None if the file only uses an interpreter in another file. Raises UnknownBuildError."""
    symbols = find_symbols(elf, [*_EVALUATING, *_OTHER_SYMBOLS, *_FIRST_EXPORTED])
    section = elf.section(".PyRuntime")
    if "Py_GetVersion" not in symbols and section is None and not _is_static_python(elf):
        return None
    if elf.word_size != 8:
        raise UnknownBuildError("Python's frames are read only in 64-bit processes")
    runtime = section.address if section else symbols.get("_PyRuntime", (0, 0))[0]
    debug_offsets = elf.read_at(runtime, DEBUG_OFFSETS_BYTES) if runtime else b""
    if debug_offsets.startswith(DEBUG_COOKIE):
        minor = _minor(debug_offsets[8:12])
    elif "Py_Version" in symbols:
        minor = _minor(elf.read_at(symbols["Py_Version"][0], 4))
    elif "Py_GetVersion" in symbols:
        minor = max((m for name, m in _FIRST_EXPORTED.items() if name in symbols), default=0)
    else:
        raise UnknownBuildError(
            "before 3.13, CPython's version is known only from its exported symbols"
        )

    if minor in SELF_DESCRIBING:
        layout = described_layout(minor, debug_offsets)
    elif "_Py_PrintReferences" in symbols:
        raise UnknownBuildError("a CPython built --with-trace-refs has a different object layout")
    else:
        layout = FIXED.get(minor)
    if layout is None or not runtime:
        raise UnknownBuildError(
            f"it is {f'Python 3.{minor}' if minor else 'older than 3.8'}; {_KNOWN}"
        )
    start, size = symbols.get(_EVALUATOR, (0, 0))
    return PythonBuild(
        path, layout, runtime, range(start, start + size), _evaluating(path, symbols)
    )


def evaluator_functions(elf: Elf, path: str) -> FunctionSet:
    """The functions whose frames show that a thread runs Python, in any version."""
    return _evaluating(path, find_symbols(elf, _EVALUATING))


def _evaluating(path: str, symbols: dict[str, tuple[int, int]]) -> FunctionSet:
    return FunctionSet(path, [symbols[n] for n in _EVALUATING if n in symbols] or WHOLE_FILE)


def _is_static_python(elf: Elf) -> bool:
    """A stripped static program still has its messages."""
    data = None if elf.section(".dynamic") else elf.section(".rodata")
    return data is not None and _FATAL_MESSAGE in elf.read(
        data.offset, min(data.size, _MAX_DATA_BYTES)
    )


def _minor(version: bytes) -> int:
    level, _, minor, major = version.ljust(4, b"\0")
    if major != 3 or level != _FINAL_RELEASE:
        raise UnknownBuildError(f"it is Python {major}.{minor}, and not a final release; {_KNOWN}")
    return minor


def described_layout(minor: int, debug_offsets: bytes) -> PythonLayout | None:
    """The layout that a _Py_DebugOffsets gives, or None if it is implausible."""
    if len(debug_offsets) < DEBUG_OFFSETS_BYTES:
        return None
    column = SELF_DESCRIBING.index(minor)
    at = {name: unpack_from("<Q", debug_offsets, p[column])[0] for name, p in DESCRIBED_AT.items()}
    for kind in ("frame", "code"):
        last = max(at[name] for name in Offsets._fields if name.startswith(kind) and name in at)
        at[f"{kind}_bytes"] = last // 8 * 8 + 8
    at["string_hash"] = at["string_length"] + 8
    heads = (at["frame_bytes"], at["code_bytes"], at["string_bytes"], at["bytes_bytes"])
    if max(at.values()) >= 1 << 16 or max(heads) > _MAX_HEAD_BYTES:
        return None
    if at["string_hash"] + 12 > at["string_bytes"] or at["bytes_length"] + 8 > at["bytes_bytes"]:
        return None
    first_interpreter, instructions = at.pop("first_interpreter"), at.pop("code_instructions")
    # In a free-threaded build, the bits before a string's kind have a byte to themselves.
    kind_bit = 8 if minor >= 14 and debug_offsets[_IS_FREE_THREADED_AT] else 2
    return PythonLayout(minor, Offsets(**at), first_interpreter, instructions, kind_bit)
