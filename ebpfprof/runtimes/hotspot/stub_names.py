"""The names of the routines that share a blob, such as the intrinsics for copying and hashing."""

from bisect import bisect_right
from typing import Final

from ebpfprof.runtimes.hotspot.memory import Memory, unsigned

# A StubCodeDesc, of which the VM keeps a list with the newest first.
_NEXT: Final = 0
_NAME: Final = 16
_START: Final = 24
_END: Final = 32
_RECORD_BYTES: Final = 40
_MAX_STUBS: Final = 4096


class StubNames:
    def __init__(self, memory: Memory, list_at: int) -> None:
        self._memory = memory
        self._list_at = list_at  # 0 if the library is stripped
        self._newest = 0
        self._stubs: list[tuple[int, int, int]] = []  # start, end and name; sorted

    def around(self, pc: int) -> tuple[int, int]:
        """The routine's start and the address of its name, or zeros."""
        found = self._find(pc)
        if not found[0] and self._list_at:
            self._read_the_new()  # some are generated long after the VM has started
            found = self._find(pc)
        return found

    def _find(self, pc: int) -> tuple[int, int]:
        index = bisect_right(self._stubs, (pc + 1,)) - 1
        if index >= 0:
            start, end, name = self._stubs[index]
            if pc < end:
                return start, name
        return 0, 0

    def _read_the_new(self) -> None:
        address = self._memory.word(self._list_at)
        known, newest = self._newest, 0
        for _ in range(_MAX_STUBS - len(self._stubs)):
            if address in (0, known):
                break
            record = self._memory.read(address, _RECORD_BYTES)
            if end := unsigned(record, _END, 8):  # or else it is being generated
                newest = newest or address
                self._stubs.append((unsigned(record, _START, 8), end, unsigned(record, _NAME, 8)))
            address = unsigned(record, _NEXT, 8)
        if newest:
            self._newest = newest
            self._stubs.sort()
