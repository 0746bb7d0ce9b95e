"""The counters that the VM keeps for jstat, read from its own memory."""

from typing import Final

from ebpfprof.runtimes.hotspot.layout import Layout
from ebpfprof.runtimes.hotspot.memory import Memory, unsigned

_MAX_BYTES: Final = 1 << 21


def find_counter(memory: Memory, layout: Layout, load_bias: int, name: bytes) -> int:
    """The address of its value. 0 under -XX:-UsePerfData."""
    start = memory.word(load_bias + layout.counters_at)
    size = memory.word(load_bias + layout.counters_end_at) - start
    data = memory.read(start, min(size, _MAX_BYTES))
    entry = unsigned(data, layout.first_counter, 4)
    while length := unsigned(data, entry + layout.counter_length, 4):
        if data.startswith(name + b"\0", entry + unsigned(data, entry + layout.counter_name, 4)):
            return start + entry + unsigned(data, entry + layout.counter_value, 4)
        entry += length
    return 0
