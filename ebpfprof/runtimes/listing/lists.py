"""`struct frame_list` and `struct listed_frame` of bpf/listing_records.h."""

# Compiled with mypyc.

from collections.abc import Iterable
from struct import Struct
from typing import Final, NamedTuple

from ebpfprof.native import i64, read_i64_le

MAX_LISTED_FRAMES: Final = 1280
LOW_60_BITS: Final = (1 << 60) - 1

# Offsets in the head.
SALT: Final = 0
ENDING: Final = 8
DETAILS: Final = 16
HEAD_BYTES: Final = 32
# Offsets in a frame.
ADDRESS: Final = 0
CODE: Final = 8
POSITION: Final = 16
HASH: Final = 24
FRAME_BYTES: Final = 32

# The values of ENDING.
LIST_COMPLETE: Final = 0
LIST_TOO_DEEP: Final = 1
LIST_UNREADABLE: Final = 2

_FOUR_WORDS: Final = Struct("<QQQQ")
_WORD_MASK: Final = (1 << 64) - 1


class ListedFrame(NamedTuple):
    """A code of 0 marks an entry frame. Its address is within the evaluator's frame, or 0."""

    address: int
    code: int = 0
    position: int = 0
    hash: int = 0


def field(listed: bytes, offset: i64) -> i64:
    """The low 60 bits of a word, so that sums cannot overflow."""
    return read_i64_le(listed, offset) & LOW_60_BITS


def frame_at(listed: bytes, offset: i64) -> ListedFrame:
    return ListedFrame(*_FOUR_WORDS.unpack_from(listed, offset))


def pack_list(
    frames: Iterable[ListedFrame],
    ending: int = LIST_COMPLETE,
    details: tuple[int, int] = (0, 0),
    salt: int = 0,
) -> bytes:
    rows = [(salt, ending, details[0], details[1]), *frames]
    return b"".join([_FOUR_WORDS.pack(*[word & _WORD_MASK for word in row]) for row in rows])
