"""What each of a trace's probes stands for. A hit names its point by number."""

# Compiled with mypyc.

from mmap import mmap
from typing import Final

from ebpfprof.binary.elf import Elf
from ebpfprof.profile.model import Function
from ebpfprof.uprobes.planning.sites import Exit, ProbeSites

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
        self.doubt = ""  # why a copy has its entry probe only
        self.refusal = ""  # why no copy has a probe
        self.clones = 0
        self.inlined = 0
        self.may_lack_repeats = False  # of an inlined copy, as unrolling makes them
        self.unprobed = 0  # copies whose calls are missed, though others' are not
        self.argument_types: tuple[str, ...] = ()
        self.result_type = ""
        self.word_size = 8
        self.constants: Elf | None = None  # for strings in pages that were never touched


class ValueSlot:
    """Where an argument or a result is among a hit's values. With neither, it is unknown."""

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
    """A function's own code, a clone of it, or with no sites, one place where it is inlined."""

    def __init__(self, function: TracedFunction, start: int, sites: ProbeSites | None) -> None:
        self.function = function
        self.start = start
        self.is_inlined = sites is None
        self.parts: tuple[tuple[int, int], ...] = sites.parts if sites else ()
        self.doubt = sites.doubt if sites else ""
        self.aliases: tuple[str, ...] = ()
        self.is_part = False  # the rest of a function, which its beginning calls
        self.is_counted = True  # not a part whose beginnings all have probes
        self.has_result = True
        self.has_tail_calls = False  # that may end where it takes a return site to see it
        self.arguments: list[ValueSlot] = []


class ProbePoint:
    def __init__(self, address: int, is_go: bool, call_bytes: int) -> None:
        self.address = address
        self.is_go = is_go
        self.call_bytes = call_bytes  # that a call pushes
        self.copy: FunctionCopy | None = None  # whose entry or exit it is
        self.is_entry = False
        self.exit: Exit | None = None  # with no copy, a return of a tail callee
        self.callee_returns: list[int] = []  # of the tail call here, if they get probes
        self.inlined: list[FunctionCopy] = []  # that begin here
        self.is_unwinder = False
        # Where among a hit's values these are, or 0.
        self.goroutine_value = 0  # the top of its stack follows
        self.result_value = 0
        self.exit_value = 0


class ProbedInterval:
    """A time for which a return site had its probe in a process."""

    def __init__(self, since: int) -> None:
        self.since = since
        self.until = 1 << 62


class TraceTables:
    """What the capture and the pairing share. The lists only grow, so they need no lock."""

    def __init__(self) -> None:
        self.traced: list[TracedFunction] = []
        self.points: list[ProbePoint] = []
        self.pauses: list[int] = []  # their times
        self.resumptions: list[int] = []
        self.watches: dict[int, dict[int, list[ProbedInterval]]] = {}  # by pid and file offset
        self.loss_counters: bytes | mmap = bytes(LOSS_COUNTERS * LOSS_COUNTER_BYTES)

    def losses_of(self, pid: int) -> int:
        """By now, as its next hit would tell them."""
        start = pid % LOSS_COUNTERS * LOSS_COUNTER_BYTES
        return int.from_bytes(self.loss_counters[start : start + LOSS_COUNTER_BYTES], "little")


Traced = TracedFunction  # FORWARD  # noqa  # fmt: skip
