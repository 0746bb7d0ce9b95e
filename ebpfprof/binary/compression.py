"""Debug sections, as they are before compression."""

import zlib

from ebpfprof.binary.elf import BadFileError, Elf, Section

MAX_CONTENT_BYTES = 256 << 20

_ZLIB = (1).to_bytes(4, "little")
_OLD_STYLE_MAGIC = b"ZLIB"


def section_content(elf: Elf, section: Section) -> bytes:
    if section.size > MAX_CONTENT_BYTES:
        raise BadFileError(f"{section.name} is too large")
    stored = elf.read(section.offset, section.size)
    if section.name.startswith(".zdebug") and stored.startswith(_OLD_STYLE_MAGIC):
        header_size = 12
    elif not section.is_compressed:
        return stored
    elif stored.startswith(_ZLIB):
        header_size = 3 * elf.word_size
    else:
        raise BadFileError(f"{section.name} is compressed with something other than zlib")
    inflater = zlib.decompressobj()
    try:
        content = inflater.decompress(stored[header_size:], MAX_CONTENT_BYTES)
    except zlib.error as error:
        raise BadFileError(f"{section.name} does not decompress: {error}") from None
    if not inflater.eof:
        raise BadFileError(f"{section.name} is cut short, or too large")
    return content
