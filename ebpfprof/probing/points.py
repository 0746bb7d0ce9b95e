"""What each of a trace's probes stands for. A hit names its point by number."""

from mmap import mmap
from typing import Final

from ebpfprof.binary.elf import Elf
from ebpfprof.probing.functions import Function
from ebpfprof.probing.sites import Exit, Sites

# Every hit's first values. Those of its exit and its arguments follow.
PC: Final = 0
GOROUTINE: Final = 1
GOROUTINE_STACK_TOP: Final = 2

LOSS_COUNTERS: Final = 4096
LOSS_COUNTER_BYTES: Final = 8


class Traced:
    """A function that a pattern matched, or one that is probed only on another's behalf."""

    def __init__(self, number: int, function: Function, sites: Sites, path: str) -> None:
        self.number = number
        self.key = str(number)
        self.name = function.name
        self.path = path
        self.aliases = function.aliases
        self.start = function.start
        self.is_go = function.is_go
        self.parts = sites.parts
        self.doubt = sites.doubt
        self.refusal = sites.refusal
        self.argument_types: tuple[str, ...] = ()
        self.result_type = ""
        self.word_size = 8
        self.constants: Elf | None = None  # for strings in pages that were never touched


class Point:
    def __init__(self, function: Traced, address: int) -> None:
        self.function = function
        self.address = address
        self.is_entry = False
        self.exit: Exit | None = None
        self.is_followed = False  # a tail call, to a function whose exits have probes
        self.is_unwinder = False
        self.has_goroutine = False
        # Where among a hit's values these start.
        self.exit_values = 0
        self.argument_values = 0


class TraceTables:
    """What the capture and the pairing share. The lists only grow, so they need no lock."""

    def __init__(self) -> None:
        self.traced: list[Traced] = []
        self.points: list[Point] = []
        self.pauses: list[int] = []  # their times
        self.resumptions: list[int] = []
        self.loss_counters: bytes | mmap = bytes(LOSS_COUNTERS * LOSS_COUNTER_BYTES)

    def losses_of(self, pid: int) -> int:
        """By now, as its next hit would tell them."""
        start = pid % LOSS_COUNTERS * LOSS_COUNTER_BYTES
        return int.from_bytes(self.loss_counters[start : start + LOSS_COUNTER_BYTES], "little")
