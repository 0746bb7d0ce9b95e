"""One parcel on disk: a header that vouches for it, then its bytes."""

import struct
import zlib

from ebpfprof.store import drafts

VERSION = 1  # of this header, and of what the dialects put in parcels
DRAFT_ENDING = ".draft"

_MAGIC = b"ebpfpush"
_HEADER = struct.Struct("<8sIIQ")  # magic, version, the parcel's CRC-32, its length
HEADER_BYTES = _HEADER.size


class DamagedError(Exception):
    pass


def write(path: str, parcel: bytes) -> None:
    """Whole or not at all. It is not synced: what a power cut tears, the checksum finds."""
    header = _HEADER.pack(_MAGIC, VERSION, zlib.crc32(parcel), len(parcel))
    drafts.write(path, path + DRAFT_ENDING, (header, parcel), 0o600, is_synced=False)


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        header, parcel = file.read(HEADER_BYTES), file.read()
    if len(header) < HEADER_BYTES:
        raise DamagedError("it is cut short")
    magic, version, checksum, length = _HEADER.unpack(header)
    if magic != _MAGIC:
        raise DamagedError("it is not a spool file")
    if version != VERSION:
        raise DamagedError(f"its format is version {version}, and ours is {VERSION}")
    if len(parcel) < length:
        raise DamagedError("it is cut short")
    if len(parcel) != length or zlib.crc32(parcel) != checksum:
        raise DamagedError("its checksum is wrong")
    return parcel
