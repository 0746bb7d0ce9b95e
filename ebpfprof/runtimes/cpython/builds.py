"""Tells which CPython a file holds, by what stripping leaves."""

from typing import NamedTuple

from ebpfprof.binary.elf import Elf
from ebpfprof.binary.symtab import find_symbols
from ebpfprof.runtimes.cpython import layouts
from ebpfprof.runtimes.cpython.layouts import Layout
from ebpfprof.runtimes.native_only import WHOLE_FILE, Functions

_EVALUATOR = "_PyEval_EvalFrameDefault"
# The evaluator up to 3.5, and callers that show it where it is in its cold part, without a symbol.
_EVALUATING = (
    _EVALUATOR,
    "PyEval_EvalFrameEx",
    "PyEval_EvalCode",
    "PyEval_EvalCodeEx",
    "_PyEval_EvalCodeWithName",
    "_PyFunction_Vectorcall",
)
# Before Py_Version, which came with 3.11: a function that each was the first to export.
_FIRST_EXPORTED = {"PyIter_Send": 10, "PyFrame_GetCode": 9, "PyCode_NewWithPosOnlyArgs": 8}
_OTHER_SYMBOLS = ("_PyRuntime", "Py_Version", "Py_GetVersion", "_Py_PrintReferences")
_MESSAGE = b"Fatal Python error"
_MAX_DATA_BYTES = 16 << 20
_FINAL_RELEASE = 0xF0
_KNOWN = "ebpfprof knows the releases of CPython 3.8 to 3.14"


class UnknownBuildError(Exception):
    pass


class Build(NamedTuple):
    """Addresses are link addresses."""

    path: str
    layout: Layout
    runtime: int
    evaluator: range
    evaluating: Functions


def build_in(elf: Elf, path: str) -> Build | None:
    """None if it only uses an interpreter that lies elsewhere."""
    symbols = find_symbols(elf, [*_EVALUATING, *_OTHER_SYMBOLS, *_FIRST_EXPORTED])
    section = elf.section(".PyRuntime")
    if "Py_GetVersion" not in symbols and section is None and not _is_static_python(elf):
        return None
    if elf.word_size != 8:
        raise UnknownBuildError("Python's frames are read in 64-bit processes alone")
    runtime = section.address if section else symbols.get("_PyRuntime", (0, 0))[0]
    debug_offsets = elf.read_at(runtime, layouts.DEBUG_OFFSETS_BYTES) if runtime else b""
    if debug_offsets.startswith(layouts.DEBUG_COOKIE):
        minor = _minor(debug_offsets[8:12])
    elif "Py_Version" in symbols:
        minor = _minor(elf.read_at(symbols["Py_Version"][0], 4))
    elif "Py_GetVersion" in symbols:
        minor = max((m for name, m in _FIRST_EXPORTED.items() if name in symbols), default=0)
    else:
        raise UnknownBuildError("before 3.13, CPython's version is told by its exported symbols")

    if minor in layouts.SELF_DESCRIBING:
        layout = layouts.described_layout(minor, debug_offsets)
    elif "_Py_PrintReferences" in symbols:
        raise UnknownBuildError("a CPython built --with-trace-refs lays its objects out otherwise")
    else:
        layout = layouts.FIXED.get(minor)
    if layout is None or not runtime:
        raise UnknownBuildError(
            f"it is {f'Python 3.{minor}' if minor else 'older than 3.8'}; {_KNOWN}"
        )
    start, size = symbols.get(_EVALUATOR, (0, 0))
    return Build(path, layout, runtime, range(start, start + size), _evaluating(path, symbols))


def evaluators_in(elf: Elf, path: str) -> Functions:
    """Those whose frames show that a thread runs Python, in any version."""
    return _evaluating(path, find_symbols(elf, _EVALUATING))


def _evaluating(path: str, symbols: dict[str, tuple[int, int]]) -> Functions:
    return Functions(path, [symbols[n] for n in _EVALUATING if n in symbols] or WHOLE_FILE)


def _is_static_python(elf: Elf) -> bool:
    """Stripping leaves its messages."""
    data = None if elf.section(".dynamic") else elf.section(".rodata")
    return data is not None and _MESSAGE in elf.read(data.offset, min(data.size, _MAX_DATA_BYTES))


def _minor(version: bytes) -> int:
    level, _, minor, major = version.ljust(4, b"\0")
    if major != 3 or level != _FINAL_RELEASE:
        raise UnknownBuildError(f"it is Python {major}.{minor}, and no final release; {_KNOWN}")
    return minor
