"""Compressed sections, inflated a piece at a time so that a reader can stop early."""

import sys
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module

from ebpfprof.binary.elf import BadFileError, Elf, Section
from ebpfprof.native import fast_zlib, inflate_stream

MAX_WHOLE_BYTES = 256 << 20  # for a section that must be in memory all at once
MAX_INFLATED_BYTES = 4 << 30
MAX_RATIO = 100  # debug sections shrink 2 to 20 times
RATIO_EXEMPT_BYTES = 64 << 20

_ZLIB, _ZSTD = 1, 2
_ZDEBUG_MAGIC = b"ZLIB"
_INPUT_BYTES = 32 << 10
_PIECE_BYTES = 128 << 10
_MAX_ZSTD_FRAMES = 1 << 16
_MAX_XZ_MEMORY = 80 << 20  # xz -9 asks for 65 MiB
ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


def debug_section(elf: Elf, name: str) -> Section | None:
    """Finds .debug_NAME, or its older compressed form."""
    return elf.section(f".debug_{name}") or elf.section(f".zdebug_{name}")


def is_compressed(section: Section) -> bool:
    return section.is_compressed or section.name.startswith(".zdebug")


def section_content(elf: Elf, section: Section) -> bytes:
    size, pieces = inflate(elf, section) if is_compressed(section) else (section.size, None)
    if max(size, section.size) > MAX_WHOLE_BYTES:
        raise BadFileError(f"{section.name} is too large")
    if pieces is None:
        return elf.read(section.offset, size)
    content = b"".join(pieces)
    if len(content) < size:
        raise BadFileError(f"{section.name} is truncated")
    return content


def inflate(elf: Elf, section: Section) -> tuple[int, Iterator[bytes]]:
    """Returns the size that the header claims, and pieces that add up to at most that size."""
    header = elf.read(section.offset, 3 * elf.word_size)
    if section.is_compressed:
        method, header_size = int.from_bytes(header[:4], "little"), len(header)
        size = int.from_bytes(header[elf.word_size : 2 * elf.word_size], "little")
    else:
        method, header_size = _ZLIB if header.startswith(_ZDEBUG_MAGIC) else 0, 12
        size = int.from_bytes(header[4:12], "big")
    if method not in (_ZLIB, _ZSTD):
        raise BadFileError(f"{section.name} is compressed with neither zlib nor zstd")
    stored_size = min(section.size, elf.size - section.offset)
    if size > min(max(RATIO_EXEMPT_BYTES, MAX_RATIO * stored_size), MAX_INFLATED_BYTES):
        raise BadFileError(f"{section.name} is too large")
    inflater = _zlib if method == _ZLIB else _zstd
    return size, _limited(inflater, _compressed_pieces(elf, section, header_size), size)


def inflate_xz(elf: Elf, section: Section) -> Iterator[bytes]:
    return _limited(_xz, _compressed_pieces(elf, section, 0), RATIO_EXEMPT_BYTES)


def _compressed_pieces(elf: Elf, section: Section, skipped: int) -> Iterator[bytes]:
    end = min(section.offset + min(section.size, MAX_INFLATED_BYTES), elf.size)
    for offset in range(section.offset + skipped, end, _INPUT_BYTES):
        yield (data := elf.read(offset, min(_INPUT_BYTES, end - offset)))
        if len(data) < _INPUT_BYTES:  # what follows a failed read would inflate to garbage
            return


def _limited(
    inflater: Callable[[Iterable[bytes]], Iterator[bytes]], stored: Iterable[bytes], size: int
) -> Iterator[bytes]:
    """Also limits output by the input consumed, since a section may be mostly a hole."""
    used = produced = 0

    def counted() -> Iterator[bytes]:
        nonlocal used
        for data in stored:
            used += len(data)
            yield data

    for piece in inflater(counted()):
        produced += len(piece)
        if produced > min(size, max(RATIO_EXEMPT_BYTES, MAX_RATIO * used)):
            raise BadFileError("a section inflates beyond its limit")
        yield piece


def _zlib(stored: Iterable[bytes]) -> Iterator[bytes]:
    try:
        yield from inflate_stream(fast_zlib.decompressobj(), stored, _PIECE_BYTES)
    except fast_zlib.error as error:
        raise BadFileError(f"a section does not inflate: {error}") from None


def _zstd(stored: Iterable[bytes]) -> Iterator[bytes]:
    """Linkers that compress in parallel write many frames."""
    try:
        zstd = import_module(ZSTD_MODULE)
    except ImportError:
        raise BadFileError("zstd needs `pip install backports.zstd`") from None
    inflater, frames = zstd.ZstdDecompressor(), 1
    try:
        for data in stored:
            rest = data
            while rest or not inflater.needs_input:
                yield inflater.decompress(rest, _PIECE_BYTES)
                rest = inflater.unused_data
                if inflater.eof:
                    inflater, frames = zstd.ZstdDecompressor(), frames + 1
                if frames > _MAX_ZSTD_FRAMES:
                    raise BadFileError("a section has too many zstd frames")
    except zstd.ZstdError as error:
        raise BadFileError(f"a section does not inflate: {error}") from None


def _xz(stored: Iterable[bytes]) -> Iterator[bytes]:
    try:
        import lzma  # noqa: PLC0415 - few files need it
    except ImportError:
        raise BadFileError("this Python was built without lzma") from None
    inflater = lzma.LZMADecompressor(lzma.FORMAT_XZ, _MAX_XZ_MEMORY)
    try:
        for data in stored:
            yield inflater.decompress(data, _PIECE_BYTES)
            while not (inflater.needs_input or inflater.eof):
                yield inflater.decompress(b"", _PIECE_BYTES)
            if inflater.eof:
                return
    except lzma.LZMAError as error:
        raise BadFileError(f"a section does not inflate: {error}") from None
