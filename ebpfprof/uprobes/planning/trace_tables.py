"""What each probe of a trace means. A hit carries the index of its `ProbePoint`."""

# Compiled with mypyc.

from mmap import mmap
from typing import Final

from ebpfprof.binary.elf import Elf
from ebpfprof.profile.model import Function
from ebpfprof.uprobes.planning.sites import FunctionExit, ProbeSites

PC: Final = 0  # every hit's first value
RETURN_ADDRESS: Final = 1  # the second, at the entry of a function that has tail calls

LOSS_COUNTERS: Final = 4096
LOSS_COUNTER_BYTES: Final = 8


class TracedFunction:
    """A function that a pattern matched. The calls of all its copies count as its own."""

    def __init__(self, number: int, name: str, path: str, start: int, is_go: bool) -> None:
        self.number = number
        self.key = str(number)
        self.inlined_key = f"-{number}"
        self.name = name
        self.unique_name = name  # set once all traced functions are known
        self.source = Function(name, "")
        self.path = path
        self.start = start
        self.is_go = is_go
        self.entry_only = ""  # why a copy has its entry probe only
        self.refusal = ""  # why no copy has a probe
        self.clones = 0
        self.inlined = 0
        self.may_lack_repeats = False  # DWARF does not mark where an inlined copy was unrolled
        self.unprobed = 0  # copies without a probe, if other copies have one
        self.argument_types: tuple[str, ...] = ()
        self.result_type = ""
        self.word_size = 8
        self.constants: Elf | None = None  # for strings in pages that were never touched


class ValueSlot:
    """An argument or result: a position among a hit's values, a constant, or unknown."""

    def __init__(
        self,
        position: int = -1,
        constant: int | None = None,
        size: int = 0,
        is_signed: bool = False,
    ) -> None:
        self.position = position
        self.constant = constant
        self.size = size  # as declared, if less than a word
        self.is_signed = is_signed


class FunctionCopy:
    """A function's own code, a clone of it, or (without `sites`) one inlined copy."""

    def __init__(self, function: TracedFunction, start: int, sites: ProbeSites | None) -> None:
        self.function = function
        self.start = start
        self.is_inlined = sites is None
        self.parts: tuple[tuple[int, int], ...] = sites.parts if sites else ()
        self.entry_only = sites.entry_only if sites else ""
        self.aliases: tuple[str, ...] = ()
        self.is_part = False  # a `.part` clone, which the function's first part calls
        self.is_counted = True  # False for a part whose callers all have probes
        self.has_result = True
        self.has_tail_calls = False  # whose end only a return site's probe can see
        self.arguments: list[ValueSlot] = []


class ProbePoint:
    def __init__(self, address: int, is_go: bool, call_bytes: int) -> None:
        self.address = address
        self.is_go = is_go
        self.call_bytes = call_bytes  # the size of what a call pushes
        self.copy: FunctionCopy | None = None  # whose entry or exit it is
        self.is_entry = False
        self.exit: FunctionExit | None = None  # with no copy, a return of a tail callee
        self.callee_returns: list[int] = []  # of the tail call here, if they get probes
        self.inlined: list[FunctionCopy] = []  # that begin here
        self.is_unwinder = False
        # The positions of these among a hit's values, or 0.
        self.goroutine_value = 0  # the top of its stack follows
        self.result_value = 0
        self.exit_value = 0


class ProbedInterval:
    """A time during which a return site had its probe in a process."""

    def __init__(self, since: int) -> None:
        self.since = since
        self.until = 1 << 62


ProbedIntervals = dict[int, dict[int, list[ProbedInterval]]]  # by pid and file offset


class TraceTables:
    """Shared by the trigger and the mode. The lists only grow, so they need no lock."""

    def __init__(self) -> None:
        self.traced: list[TracedFunction] = []
        self.points: list[ProbePoint] = []
        self.pauses: list[int] = []  # their times
        self.resumptions: list[int] = []
        self.probed_intervals: ProbedIntervals = {}
        self.loss_counters: bytes | mmap = bytes(LOSS_COUNTERS * LOSS_COUNTER_BYTES)

    def losses_of(self, pid: int) -> int:
        """The number of probe events that the process has lost so far."""
        start = pid % LOSS_COUNTERS * LOSS_COUNTER_BYTES
        return int.from_bytes(self.loss_counters[start : start + LOSS_COUNTER_BYTES], "little")
