"""One running VM: where its parts are, and what we have learned of them."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.runtimes.hotspot.code_cache import CodeCache, read_heaps
from ebpfprof.runtimes.hotspot.counters import find_counter
from ebpfprof.runtimes.hotspot.freshness import Signals, Watch
from ebpfprof.runtimes.hotspot.interpreter import Interpreter
from ebpfprof.runtimes.hotspot.layout import Layout
from ebpfprof.runtimes.hotspot.memory import Memory, signed
from ebpfprof.runtimes.hotspot.methods import Methods
from ebpfprof.runtimes.hotspot.stub_names import StubNames

_FREE_LIST_BYTES: Final = 28
_MAX_TRIMMED_SLACK: Final = 1024


class Vm:
    def __init__(self, memory: Memory, layout: Layout, load_bias: int, stub_list_at: int) -> None:
        self.memory = memory
        self.code_low = memory.word(load_bias + layout.code_low_at)
        self.code_high = memory.word(load_bias + layout.code_high_at)
        self.call_stub_return = memory.word(load_bias + layout.call_stub_return_at)
        self.interpreter = Interpreter(
            memory, layout, memory.word(load_bias + layout.interpreter_at)
        )
        self.stub_names = StubNames(memory, stub_list_at and load_bias + stub_list_at)
        heaps = read_heaps(memory, layout, memory.word(load_bias + layout.code_heaps_at))

        object_heap = memory.word(load_bias + layout.object_heap_at)
        full_collections = object_heap + layout.full_collections
        unloadings = find_counter(memory, layout, load_bias, b"java.cls.unloadedClasses")
        # The old methods of a redefined class go in a collection, and are not counted.
        hints = [(full_collections, 4)]
        if not unloadings:
            unloadings, hints = full_collections, [(load_bias + layout.newest_loader_at, 8)]
        self.class_watch = Watch(memory, Signals(unloadings, [], hints))

        # The heap that has the interpreter churns with the compilers' scratch buffers. Where
        # there are others, it holds no methods.
        busy = [heap for heap in heaps if not heap.low <= self.interpreter.start < heap.high]
        free_lists = [(h.address + layout.heap_free_list, _FREE_LIST_BYTES) for h in busy or heaps]
        populations = [heap.address + layout.heap_method_count for heap in busy or heaps]
        self.code_watch = Watch(memory, Signals(unloadings, populations, free_lists))
        self.methods = Methods(memory, layout, self.class_watch)
        self.code_cache = CodeCache(memory, layout, heaps, self.code_watch)


def has_started(memory: Memory, layout: Layout, load_bias: int) -> bool:
    """Whether all that a Vm reads once is in place. The interpreter is generated last."""
    queue = memory.word(load_bias + layout.interpreter_at)
    end = signed(memory.read(queue + layout.queue_end, 4), 0, 4)
    limit = signed(memory.read(queue + layout.queue_limit, 4), 0, 4)
    return end > 0 and limit - end < _MAX_TRIMMED_SLACK
