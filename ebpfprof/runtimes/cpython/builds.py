"""Identifies a CPython build, even a stripped one."""

import re
from typing import NamedTuple

from ebpfprof.binary.elf import SHT_SYMTAB, Elf
from ebpfprof.binary.symbols import find_symbols, first_table
from ebpfprof.runtimes.cpython.layouts import (
    DEBUG_COOKIE,
    DEBUG_OFFSETS_BYTES,
    PythonLayout,
    described_layout,
    fixed_layout,
)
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
_HANDLER = re.compile(rb"_TAIL_CALL_[\w.]+")
_FATAL_MESSAGE = b"Fatal Python error"
_MAX_DATA_BYTES = 16 << 20
_FINAL_RELEASE = 0xF0


class UnknownBuildError(Exception):
    pass


class PythonBuild(NamedTuple):
    """Addresses are link addresses."""

    path: str
    layout: PythonLayout
    runtime: int
    evaluator: range
    evaluating: FunctionSet
    handlers: list[tuple[int, int]]  # of a tail-call interpreter: starts and sizes, sorted


def identify_build(elf: Elf, path: str) -> PythonBuild | None:
    """None if the file only uses an interpreter in another file. Raises UnknownBuildError."""
    symbols = find_symbols(elf, [*_EVALUATING, *_OTHER_SYMBOLS, *_FIRST_EXPORTED])
    section = elf.section(".PyRuntime")
    if "Py_GetVersion" not in symbols and section is None and not _is_static_python(elf):
        return None
    runtime = section.address if section else symbols.get("_PyRuntime", (0, 0))[0]
    debug_offsets = elf.read_at(runtime, DEBUG_OFFSETS_BYTES) if runtime else b""
    if debug_offsets.startswith(DEBUG_COOKIE):
        version = debug_offsets[8:12]
    elif "Py_Version" in symbols:
        version = elf.read_at(symbols["Py_Version"][0], 4)
    elif "Py_GetVersion" in symbols:
        minor = max((m for name, m in _FIRST_EXPORTED.items() if name in symbols), default=0)
        version = bytes([_FINAL_RELEASE, 0, minor, 3])
    else:
        raise UnknownBuildError(
            "before 3.13, CPython's version is known only from its exported symbols"
        )

    level, _, minor, major = version.ljust(4, b"\0")
    name = f"Python {major}.{minor}" if minor else "a Python before 3.8"
    if debug_offsets.startswith(DEBUG_COOKIE):
        layout = described_layout(minor, debug_offsets, elf.word_size)
    elif "_Py_PrintReferences" in symbols:
        raise UnknownBuildError("a CPython built --with-trace-refs has a different object layout")
    elif level != _FINAL_RELEASE:
        raise UnknownBuildError(f"it is {name}, and not a final release")
    else:
        layout = fixed_layout(minor, elf.machine, elf.word_size)
    if layout is None or not runtime:
        raise UnknownBuildError(
            f"it is {name} for {8 * elf.word_size} bits, whose layout is not known"
        )
    start, size = symbols.get(_EVALUATOR, (0, 0))
    evaluator, evaluating = range(start, start + size), _evaluating(path, symbols)
    handlers = _handlers(elf) if minor >= 14 else []
    return PythonBuild(path, layout, runtime, evaluator, evaluating, handlers)


def _handlers(elf: Elf) -> list[tuple[int, int]]:
    table = first_table(elf, SHT_SYMTAB)
    return sorted(table.find_matching(_HANDLER).values()) if table else []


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
