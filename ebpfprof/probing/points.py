"""What each of a trace's probes stands for. A hit names its point by number."""

from ebpfprof.binary.elf import Elf
from ebpfprof.probing.functions import Function
from ebpfprof.probing.sites import Exit, Sites

# Every hit's first values. Those of its exit and its arguments follow.
PC, GOROUTINE, GOROUTINE_STACK_TOP = range(3)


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
