"""Loads a profile. Its format is detected from its content, never from its name."""

import codecs
import io
import os
from collections.abc import Callable, Iterator
from functools import partial

from ebpfprof.errors import ProfilerError, reason_of
from ebpfprof.fs import read_at_most
from ebpfprof.native import fast_zlib, inflate_stream
from ebpfprof.profile.model import Profile
from ebpfprof.profile.readers import folded_reader, gperftools, pprof_reader
from ebpfprof.profile.readers.common import IsDropped, MalformedError, pruned

STANDARD_INPUT = "-"
MAX_BYTES = 512 << 20  # unpacked; in memory pprof takes ten times as much, or more
MAX_EXPANSION = 200  # so that a decompression bomb is refused early

_ALWAYS_ALLOWED_BYTES = 4 << 20
_PIECE_BYTES = 1 << 20
_PACKED_PIECE_BYTES = 8 << 10
_HEAD_BYTES = 64
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_FRAMING = 31
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as PowerShell's `>` writes text
_UNSUPPORTED = {
    (b"ebpfprof raw\n",): ("is a raw capture", "make a profile of it with `ebpfprof replay`"),
    (b"PERFILE2",): ("is perf's own file", "convert it to folded stacks or pprof"),
    (b"FLR\0",): ("is a Java flight recording", "convert it to folded stacks or pprof"),
    (b"\x7fELF",): ("is a program", "give profiles only, and its folder to --debug-dir"),
    (b"<!DOCTYPE", b"<!doctype", b"<html", b"<?xml", b"<svg"): ("is a page or a picture",),
    (b'{"', b"{\n", b"{\r\n", b'[{"'): ("is JSON",),
    (b"PK\3\4", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ\0", b"BZh91AY"): ("is packed", "unpack it first"),
}  # fmt: skip


def load(path: str, symbolize: Callable[[Profile], Profile] = lambda profile: profile) -> Profile:
    """Reads pprof, folded stacks or gperftools' formats, gzipped or not. `-` is standard input.

    `symbolize` runs first, since the frames that the producer asks to drop are matched by name.
    """
    if "\0" in path:
        raise ProfilerError("the path contains a null character: check the path")
    try:
        data, written_at_ns = _content_of(path)
        profile, is_dropped = _decode(_unpacked(data), written_at_ns)
    except OSError as error:
        reason = reason_of(error)
        raise ProfilerError(f"cannot read {title_of(path)}: {reason}; check the path") from None
    except MalformedError as error:
        raise ProfilerError(f"{title_of(path)} {error}: {error.remedy}") from None
    return pruned(symbolize(profile), is_dropped)


def title_of(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def _content_of(path: str) -> tuple[bytes, int]:
    is_file = path != STANDARD_INPUT
    with open(path if is_file else 0, "rb", closefd=is_file) as file:
        if file.isatty():
            raise MalformedError("is a terminal", "pipe a profile into it, or name a file")
        _refuse_unsupported(file.peek(_HEAD_BYTES))
        return read_at_most(file, MAX_BYTES + 1), max(os.fstat(file.fileno()).st_mtime_ns, 0)


def _unpacked(data: bytes) -> bytes:
    if len(data) <= MAX_BYTES and data.startswith(_GZIP_MAGIC):
        try:
            data = _gunzipped(io.BytesIO(data))
        except (EOFError, fast_zlib.error):
            raise MalformedError("is cut short or damaged") from None
    if len(data) > MAX_BYTES:
        raise MalformedError(f"comes to over {MAX_BYTES >> 20} MiB, past the limit", "split it")
    _refuse_unsupported(data)
    return data


def _gunzipped(packed: io.BytesIO) -> bytes:
    """Checks the expansion while it reads, so that a larger bomb takes no longer to refuse."""
    plain = io.BytesIO()
    for piece in _pieces_of_members(packed):
        plain.write(piece)
        if plain.tell() > max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * packed.tell()):
            problem = f"unpacks to over {MAX_EXPANSION} times its size, which is past the limit"
            raise MalformedError(problem, "if it is no decompression bomb, gunzip it first")
        if plain.tell() > MAX_BYTES:
            break
    return plain.getvalue()


def _pieces_of_members(packed: io.BytesIO) -> Iterator[bytes]:
    """A gzip file has one member or more, and each may be padded with zeros."""
    read = partial(packed.read, _PACKED_PIECE_BYTES)
    while head := read():
        if head := head.lstrip(b"\0"):
            packed.seek(-len(head), io.SEEK_CUR)
            inflater = fast_zlib.decompressobj(_GZIP_FRAMING)
            yield from inflate_stream(inflater, iter(read, b""), _PIECE_BYTES)
            if not inflater.eof:
                raise EOFError
            packed.seek(-len(inflater.unused_data), io.SEEK_CUR)


def _refuse_unsupported(head: bytes) -> None:
    for beginnings, words in _UNSUPPORTED.items():
        if head.startswith(beginnings):
            raise MalformedError(*words)


def _decode(data: bytes, written_at_ns: int) -> tuple[Profile, IsDropped | None]:
    if data.startswith(tuple(gperftools.CPU_MAGICS)):
        return gperftools.decode_cpu(data, written_at_ns), gperftools.CPU_FRAMES.fullmatch
    if data.startswith(_UTF16_MARKS):
        text = data.decode("utf-16", "replace")
    elif b"\0" in data:  # in pprof, the length of the first string
        return pprof_reader.decode_with_rule(data)
    else:
        text = data.decode("utf-8-sig", "surrogateescape")
    if text.startswith(gperftools.HEAP_MAGIC):
        return gperftools.decode_heap(text, written_at_ns), gperftools.HEAP_FRAMES.fullmatch
    return folded_reader.decode(text), None
