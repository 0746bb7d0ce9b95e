"""Sites for Python frames, shared by all the processes that run one build."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import Section
from ebpfprof.int_map import IntMap
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.cpython.layouts import Layout
from ebpfprof.runtimes.cpython.objects import Code, read_function, read_line_table
from ebpfprof.runtimes.cpython.remote import Remote
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.sites import Site

UNNAMED: Final = Function("[unknown]", "")

# Past either, we start afresh, and read again what is still running.
_MAX_PLACES: Final = 1 << 17
_MAX_CODE_BYTES: Final = 16 << 20
_BYTES_PER_CODE: Final = 400  # besides its line table

_RULE: Final = Rule("cpython")


class Names:
    def __init__(self, layout: Layout) -> None:
        self.by_place: IntMap[Site] = IntMap()  # by the sum of stamp and instruction
        self.listed_samples = self.missed_samples = 0  # with and without BPF's list of frames
        self._layout = layout
        self._codes: dict[int, Code] = {}  # by stamp
        self._code_bytes = 0
        self._by_line: dict[tuple[Function, int], Site] = {}

    def knows(self, stamps: set[int]) -> bool:
        return stamps <= self._codes.keys()

    def learn(self, stamp: int, address: int, copies: list[Section], remote: Remote) -> None:
        """From the copies that BPF has made, or else from the process, if it still has it."""
        if stamp in self._codes:
            return

        def read_copy(start: int, size: int) -> bytes:
            for copy in copies:
                offset = start - int(copy.address)
                if 0 <= offset <= len(copy.data) - size:
                    return copy.data[offset : offset + size]
            missed.append(start)
            return remote.host.read(remote.pid, start, size)

        missed: list[int] = []
        function = read_function(self._layout, read_copy, address)
        was_copied = not missed
        table = read_line_table(self._layout, read_copy, address)
        if missed and remote.stamp_of(address) != stamp:  # it is gone for good
            function, table = function if was_copied else None, b""
        if function or missed:
            self._keep(stamp, Code(function, table) if function else Code(UNNAMED, b""))

    def site_at(self, stamp: int, address: int, instruction: int, remote: Remote) -> Site:
        if self.by_place.count >= _MAX_PLACES:
            self.by_place = IntMap()
            self._by_line.clear()
        code = self._codes.get(stamp) or Code(UNNAMED, b"")
        key = (code.function, code.line_at(self._layout, address, instruction))
        if key not in self._by_line:
            self._by_line[key] = remote.host.site("[python]", [Line(*key)], _RULE)
        self.by_place.put(stamp + instruction, self._by_line[key])
        return self._by_line[key]

    def _keep(self, stamp: int, code: Code) -> None:
        if self._code_bytes > _MAX_CODE_BYTES:
            self._codes, self._code_bytes = {}, 0
        self._codes[stamp] = code
        self._code_bytes += _BYTES_PER_CODE + len(code.line_table)
