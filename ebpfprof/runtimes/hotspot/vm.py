"""Locates the parts of one running JVM."""

# Compiled with mypyc.

from bisect import bisect_right
from struct import Struct
from typing import Final

from ebpfprof.events import Mapped
from ebpfprof.runtimes.hotspot.code_cache import CodeCache, CodeHeap, read_heaps
from ebpfprof.runtimes.hotspot.cpu import JvmCpu
from ebpfprof.runtimes.hotspot.interpreter import TemplateInterpreter
from ebpfprof.runtimes.hotspot.layout import ABSENT, VmLayout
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
_NUMBERED_STUB: Final = Struct("<Q8xQ8xQQ")
_MAX_STUBS: Final = 4096

# Variables that are not exported, and that a stripped library therefore lacks. None is essential.
_STUB_LIST: Final = "_ZN12StubCodeDesc5_listE"
_STUB_COUNT: Final = "_ZN12StubCodeDesc6_countE"  # in JDK 8, whose stubs have a number
_NMETHOD_COUNT: Final = "_ZN9CodeCache19_number_of_nmethodsE"  # in JDK 8
OPTIONAL_SYMBOLS: Final = (_STUB_LIST, _STUB_COUNT, _NMETHOD_COUNT)


class StubNames:
    """Names the routines that share a blob, such as the intrinsics for copying and hashing."""

    def __init__(self, memory: JvmMemory, symbols: dict[str, int]) -> None:
        self._memory = memory
        self._list_at = symbols.get(_STUB_LIST, 0)
        self._record = _NUMBERED_STUB if _STUB_COUNT in symbols else _STUB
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
            size = self._record.size
            record = self._memory.read(address, size) or bytes(size)
            following, name, start, end = self._record.unpack(record)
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
        self,
        memory: JvmMemory,
        layout: VmLayout,
        cpu: JvmCpu,
        libjvm: Mapped,
        load_bias: int,
        optional_symbols: dict[str, int],
    ) -> None:
        symbols = {name: load_bias + address for name, address in optional_symbols.items()}
        self.memory = memory
        self.cpu = cpu
        self.may_save_indexes = layout.has_one_heap  # in place of the addresses of bytecodes
        self._libjvm_start, self._libjvm_end = libjvm.start, libjvm.end
        self.call_stub_return = memory.word(load_bias + layout.call_stub_return_at)
        queue = memory.word(load_bias + layout.interpreter_at)
        self.interpreter = TemplateInterpreter(memory, layout, cpu, queue)
        self.stub_names = StubNames(memory, symbols)
        heaps = read_heaps(memory, layout, memory.word(load_bias + layout.code_heaps_at))
        self._code_low = min([heap.low for heap in heaps] or [0])
        self._code_high = max([heap.high for heap in heaps] or [0])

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
        self.code_validator = _code_validator(memory, layout, others or heaps, unloadings, symbols)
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


def _code_validator(
    memory: JvmMemory,
    layout: VmLayout,
    heaps: list[CodeHeap],
    unloadings: int,
    symbols: dict[str, int],
) -> CacheValidator:
    states: list[Range] = []
    if layout.heap_method_count == ABSENT:  # then any change in a heap's record may be a free
        size = layout.heap_bytes - layout.heap_free_list
        states = [(heap.address + layout.heap_free_list, size) for heap in heaps]
        total = [symbols[_NMETHOD_COUNT]] if _NMETHOD_COUNT in symbols else []
        return CacheValidator(memory, unloadings, total, states)
    populations = [heap.address + layout.heap_method_count for heap in heaps]
    for heap, population in zip(heaps, populations, strict=True):
        states += [(heap.address + layout.heap_free_list, _FREE_LIST_BYTES), (population, 4)]
    return CacheValidator(memory, unloadings, populations, states, heaps_may_have_freed)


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
    # Before JDK 10 its buffer is not trimmed. A second Java thread also shows that it is complete.
    is_trimmed = limit - end < _MAX_TRIMMED_SLACK
    return end > 0 and (is_trimmed or memory.int32(load_bias + layout.thread_count_at) > 1)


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
