"""One JVM's memory."""

from typing import Final

from ebpfprof.runtimes.host import Host

PAGE_BYTES: Final = 4096
_MAX_TEXT_BYTES: Final = 128


def unsigned(data: bytes, offset: int, size: int) -> int:
    """Bytes past the end count as zeros, so a failed read gives null pointers."""
    return int.from_bytes(data[offset : offset + size], "little")


def signed(data: bytes, offset: int, size: int) -> int:
    return int.from_bytes(data[offset : offset + size], "little", signed=True)


class Memory:
    def __init__(self, host: Host, pid: int) -> None:
        self.host = host
        self._pid = pid

    def read(self, address: int, size: int) -> bytes:
        return self.host.read(self._pid, address, size)

    def reread(self, address: int, size: int) -> bytes:
        """To check what is known, which is no reason for the recording to hurry."""
        host = self.host
        was_learning = host.is_learning
        data = host.read(self._pid, address, size)
        host.is_learning = was_learning
        return data

    def read_some(self, address: int, size: int) -> bytes:
        """For what has no known size: less, if the next page is not there."""
        return self.read(address, size) or self.read(address, min(size, -address % PAGE_BYTES))

    def word(self, address: int) -> int:
        return self.host.word(self._pid, address)

    def text(self, address: int) -> str:
        return self.read_some(address, _MAX_TEXT_BYTES).partition(b"\0")[0].decode("latin-1")
