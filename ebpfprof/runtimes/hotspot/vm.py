"""Locates the parts of one running JVM."""

# Compiled with mypyc.

from bisect import bisect_right
from struct import Struct
from typing import Final

from ebpfprof.events import Mapped
from ebpfprof.runtimes.hotspot.code_cache import CodeCache, read_heaps
from ebpfprof.runtimes.hotspot.interpreter import TemplateInterpreter
from ebpfprof.runtimes.hotspot.layout import VmLayout
from ebpfprof.runtimes.hotspot.memory import CacheValidator, JvmMemory, Range, unsigned
from ebpfprof.runtimes.hotspot.methods import MethodCache

# A code heap's first free block, the block after which it last put one, its free segments and its
# free blocks. Then its methods, which are read from further on.
_HEAP_STATE: Final = Struct("<QQQii")
_FREE_LIST_BYTES: Final = _HEAP_STATE.size - 4
_MAX_TRIMMED_SLACK: Final = 1024

_MAX_COUNTER_BYTES: Final = 1 << 21

# The next, name, start and end of a StubCodeDesc. The JVM's list has the newest first.
_STUB: Final = Struct("<Q8xQQQ")
_MAX_STUBS: Final = 4096


class StubNames:
    """Names the routines that share a blob, such as the intrinsics for copying and hashing."""

    def __init__(self, memory: JvmMemory, list_at: int) -> None:
        self._memory = memory
        self._list_at = list_at  # 0 if the library is stripped
        self._newest = 0
        self._stubs: list[tuple[int, int, int]] = []  # start, end and name; sorted

    def around(self, pc: int) -> tuple[int, int]:
        """The routine's start and the address of its name, or zeros."""
        found = self._find(pc)
        if not found[0] and self._list_at:
            self._read_new_stubs()  # some are generated long after the VM has started
            found = self._find(pc)
        return found

    def _find(self, pc: int) -> tuple[int, int]:
        index = bisect_right(self._stubs, (pc + 1,)) - 1
        if index >= 0:
            start, end, name = self._stubs[index]
            if pc < end:
                return start, name
        return 0, 0

    def _read_new_stubs(self) -> None:
        address = self._memory.word(self._list_at)
        known, newest = self._newest, 0
        for _ in range(_MAX_STUBS - len(self._stubs)):
            if address in (0, known):
                break
            record = self._memory.read(address, _STUB.size) or bytes(_STUB.size)
            following, name, start, end = _STUB.unpack(record)
            if end:  # 0 while it is being generated
                newest = newest or address
                self._stubs.append((start, end, name))
            address = following
        if newest:
            self._newest = newest
            self._stubs.sort()


class Vm:
    """One running JVM, and the caches of what has been read from it."""

    def __init__(
        self, memory: JvmMemory, layout: VmLayout, libjvm: Mapped, load_bias: int, stub_list_at: int
    ) -> None:
        self.memory = memory
        self._libjvm_start, self._libjvm_end = libjvm.start, libjvm.end
        self._code_low = memory.word(load_bias + layout.code_low_at)
        self._code_high = memory.word(load_bias + layout.code_high_at)
        self.call_stub_return = memory.word(load_bias + layout.call_stub_return_at)
        queue = memory.word(load_bias + layout.interpreter_at)
        self.interpreter = TemplateInterpreter(memory, layout, queue)
        self.stub_names = StubNames(memory, stub_list_at and load_bias + stub_list_at)
        heaps = read_heaps(memory, layout, memory.word(load_bias + layout.code_heaps_at))

        object_heap = memory.word(load_bias + layout.object_heap_at)
        full_collections = object_heap + layout.full_collections
        unloadings = _find_counter(memory, layout, load_bias, b"java.cls.unloadedClasses")
        # A collection also frees the old methods of redefined classes, which no counter shows.
        hints = [(full_collections, 4)]
        if not unloadings:
            unloadings, hints = full_collections, [(load_bias + layout.newest_loader_at, 8)]
        self.class_validator = CacheValidator(memory, unloadings, [], hints)

        # The interpreter's heap changes constantly, with the compilers' scratch buffers. If there
        # are other heaps, it has no methods.
        others = [heap for heap in heaps if not heap.low <= self.interpreter.start < heap.high]
        addresses = [heap.address for heap in others or heaps]
        populations = [address + layout.heap_method_count for address in addresses]
        states: list[Range] = []
        for address, population in zip(addresses, populations, strict=True):
            states += [(address + layout.heap_free_list, _FREE_LIST_BYTES), (population, 4)]
        self.code_validator = CacheValidator(
            memory, unloadings, populations, states, heaps_may_have_freed
        )
        self.methods = MethodCache(memory, layout, self.class_validator)
        self.code_cache = CodeCache(memory, layout, heaps, self.code_validator)

    def begin_sample(self, now: int) -> int:
        """Returns the time up to which what is valid for this sample is valid for later ones."""
        return min(self.code_validator.begin_sample(now), self.class_validator.begin_sample(now))

    def has_code_at(self, pc: int) -> bool:
        """Whether an address is in the code cache."""
        return self._code_low <= pc < self._code_high

    def has_library_at(self, pc: int) -> bool:
        return self._libjvm_start <= pc < self._libjvm_end


def heaps_may_have_freed(before: bytes, after: bytes) -> bool:
    """Compares two states of the code heaps. A busy compiler takes free blocks all the time."""
    if len(before) != len(after):
        return True
    for at in range(0, len(after), _HEAP_STATE.size):
        old, new = _HEAP_STATE.unpack_from(before, at), _HEAP_STATE.unpack_from(after, at)
        first, inserted_after, segments, blocks, methods = old
        has_only_allocated = (
            (new[0] >= first or not new[3])
            and new[1] == inserted_after
            and new[2] < segments
            and new[3] <= blocks
            and new[4] > methods
        )
        if old[:4] != new[:4] and not has_only_allocated:
            return True
    return False


def has_started(memory: JvmMemory, layout: VmLayout, load_bias: int) -> bool:
    """Whether all that a Vm reads once is in place. The interpreter is generated last."""
    queue = memory.word(load_bias + layout.interpreter_at)
    end, limit = memory.int32(queue + layout.queue_end), memory.int32(queue + layout.queue_limit)
    return end > 0 and limit - end < _MAX_TRIMMED_SLACK


def _find_counter(memory: JvmMemory, layout: VmLayout, load_bias: int, name: bytes) -> int:
    """The address of a jstat counter's value, or 0 under -XX:-UsePerfData."""
    start = memory.word(load_bias + layout.counters_at)
    size = memory.word(load_bias + layout.counters_end_at) - start
    data = memory.read(start, min(size, _MAX_COUNTER_BYTES))
    entry = unsigned(data, layout.first_counter, 4)
    while length := unsigned(data, entry + layout.counter_length, 4):
        if data.startswith(name + b"\0", entry + unsigned(data, entry + layout.counter_name, 4)):
            return start + entry + unsigned(data, entry + layout.counter_value, 4)
        entry += length
    return 0
