"""The sections by which one file names another, and says how to recognise it."""

import os
import zlib
from contextlib import suppress
from typing import NamedTuple

from ebpfprof.binary.cursor import Cursor
from ebpfprof.binary.elf import BadFileError, Elf

MAX_CHECKSUMMED_BYTES = 2 << 30

_MAX_LINK_BYTES = 8192
_CHECKSUM_STEP = 256 << 10


class DebugLink(NamedTuple):
    name: str
    crc: int


class SupplementLink(NamedTuple):
    """To the file into which dwz has moved what several debug files share."""

    path: str
    identity: str


def debug_link(elf: Elf) -> DebugLink | None:
    with suppress(BadFileError):
        link = _cursor(elf, ".gnu_debuglink")
        name = os.fsdecode(link.string())
        link.take(-link.position % 4)
        return DebugLink(name, link.unsigned(4))
    return None


def has_crc(elf: Elf, wanted: int) -> bool:
    if elf.size > MAX_CHECKSUMMED_BYTES:
        return False
    crc = 0
    for offset in range(0, elf.size, _CHECKSUM_STEP):
        crc = zlib.crc32(elf.read(offset, _CHECKSUM_STEP), crc)
    return crc == wanted


def supplement_link(elf: Elf) -> SupplementLink | None:
    with suppress(BadFileError):
        link = _cursor(elf, ".gnu_debugaltlink")
        return SupplementLink(os.fsdecode(link.string()), link.data[link.position :].hex())
    return _standard_link(elf)


def supplement_identity(elf: Elf) -> str:
    """GNU's supplements go by their build id, and DWARF 5's by a checksum."""
    own = _standard_link(elf)
    if own is None:
        return elf.build_id
    return "" if own.path else own.identity  # a file that names a supplement is not one


def _standard_link(elf: Elf) -> SupplementLink | None:
    with suppress(BadFileError):
        link = _cursor(elf, ".debug_sup")
        link.take(3)  # the version, and which end of the link this is
        return SupplementLink(os.fsdecode(link.string()), link.block().hex())
    return None


def _cursor(elf: Elf, name: str) -> Cursor:
    section = elf.section(name)
    return Cursor(elf.read(section.offset, min(section.size, _MAX_LINK_BYTES)) if section else b"")
