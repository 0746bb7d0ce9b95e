"""One file's instructions, decoded on first need."""

from functools import lru_cache, partial

from ebpfprof.arch.descriptor import ReadCode
from ebpfprof.arch.instructions.effects import CALLS, Decoder, Flow, Instruction

_PAGE_BYTES = 4096
_CACHED_PAGES = 64
_CACHED_INSTRUCTIONS = 16384


class Code:
    def __init__(self, decoder: Decoder, read: ReadCode) -> None:
        self.convention = decoder.convention
        self._read_file = read
        self._page = lru_cache(_CACHED_PAGES)(lambda start: read(start, _PAGE_BYTES))
        self.at = lru_cache(_CACHED_INSTRUCTIONS)(partial(decoder.decode, self._read))
        self.prologues = partial(decoder.prologues, self._read)

    def call_before(self, return_address: int) -> Instruction:
        """A call that looking back does not find is taken to be an ordinary, indirect one."""
        for size in self.convention.call_sizes:
            call = self.at(return_address - size)
            if call is not None and call.flow in CALLS and call.end == return_address:
                return call
        return Instruction(return_address, flow=Flow.CALL)

    def _read(self, address: int, size: int) -> bytes:
        if address < 0:
            return b""
        offset = address % _PAGE_BYTES
        code = self._page(address - offset)[offset : offset + size]
        return code if len(code) == size else self._read_file(address, size)
