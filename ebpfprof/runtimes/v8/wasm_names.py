"""The names of functions in a WebAssembly module's bytes."""

# Compiled with mypyc.

from collections.abc import Callable
from contextlib import suppress
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.reader import ByteReader

_CUSTOM: Final = 0
_EXPORTS: Final = 7
_FUNCTION_NAMES: Final = 1
_MAX_SECTIONS: Final = 256
_MAX_SECTION_BYTES: Final = 16 << 20
_HEAD_BYTES: Final = 11


def function_names(read: Callable[[int, int], bytes], start: int, size: int) -> dict[int, str]:
    """By index. The section of names has priority over the exports, which come before it."""
    names: dict[int, str] = {}
    at, end = start + 8, start + size
    with suppress(BadFileError):
        for _ in range(_MAX_SECTIONS):
            if at >= end:
                break
            head = ByteReader(read(at, min(_HEAD_BYTES, end - at)))
            kind, length = head.byte(), int(head.uleb())
            at += int(head.position())
            if 0 < length <= min(_MAX_SECTION_BYTES, end - at):
                if kind == _EXPORTS:
                    _add_exports(ByteReader(read(at, length)), names)
                elif kind == _CUSTOM and length > 5 and head.take(5) == b"\4name":
                    _add_names(ByteReader(read(at, length)), names)
            at += length
    return names


def _text(reader: ByteReader) -> str:
    return reader.block().decode(errors="backslashreplace")


def _add_exports(reader: ByteReader, names: dict[int, str]) -> None:
    for _ in range(reader.uleb()):
        name, kind, index = _text(reader), reader.byte(), reader.uleb()
        if kind == 0 and name:
            names[index] = name


def _add_names(reader: ByteReader, names: dict[int, str]) -> None:
    _text(reader)
    while reader.byte() != _FUNCTION_NAMES:
        reader.block()
    reader.uleb()
    for _ in range(reader.uleb()):
        index = reader.uleb()
        if name := _text(reader):
            names[index] = name
