"""One JVM's memory."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import SPAN
from ebpfprof.native import i64, read_i32_le, read_i64_le
from ebpfprof.runtimes.context import RuntimeContext

PAGE_BYTES: Final = 4096
_MAX_TEXT_BYTES: Final = 128
_ADDRESS_MASK: Final = (1 << 60) - 1


def unsigned(data: bytes, offset: int, size: int) -> int:
    """Bytes past the end count as zeros, so a failed read gives null pointers."""
    if 0 <= offset <= len(data) - 8:
        word = read_i64_le(data, offset)
        if size < 8:
            return int(word & (i64(1) << 8 * size) - 1)
        if word >= 0:
            return int(word)
    return int.from_bytes(data[offset : offset + size], "little")


def signed(data: bytes, offset: int, size: int) -> int:
    if size == 4 and 0 <= offset <= len(data) - 4:
        return int(read_i32_le(data, offset))
    return int.from_bytes(data[offset : offset + size], "little", signed=True)


def span(address: int, size: int) -> bytes:
    return SPAN.pack(address & _ADDRESS_MASK, size)


class Memory:
    def __init__(self, host: RuntimeContext, pid: int) -> None:
        self.host = host
        self._pid = pid

    def read(self, address: int, size: int) -> bytes:
        return self.host.read(self._pid, address, size)

    def reread(self, spans: bytes) -> bytes:
        return self.host.reread(self._pid, spans)

    def read_some(self, address: int, size: int) -> bytes:
        """For what has no known size: less, if the next page is not there."""
        return self.read(address, size) or self.read(address, min(size, -address % PAGE_BYTES))

    def word(self, address: int) -> int:
        return self.host.word(self._pid, address)

    def text(self, address: int) -> str:
        return self.read_some(address, _MAX_TEXT_BYTES).partition(b"\0")[0].decode("latin-1")
