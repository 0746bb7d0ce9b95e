"""The layouts of the shared maps in bpf/records.h, and the classes that read and write them."""

import mmap
import time
from struct import Struct, pack

from ebpfprof.capture.records import decode_thread
from ebpfprof.events import Sample, Thread, lost_samples
from ebpfprof.linux import bpf

COUNTER_NAMES = (
    "taken",
    "lost",
    "hotplug_steps",
    "lost_events",
    "unattributed_samples",
    "unattributed_weight",
    "epoch",
    "tick_weight",
    "hotplug_since",
)
COUNTS_BYTES = 128
NEW_PROCESS = Struct("=IHH32s")  # pid, whether it has moved in, whether it is frequent, program
PROGRAM = Struct("=24xq")  # cgroup id
RECENT_PROGRAM = Struct("=Q8x")  # until when its execs are not reported
CGROUP_MOVE = Struct("=Qq")  # pid, time
STACK_PAGE = Struct("=QQ")  # pid, page number
LOSS = Struct("=40sq4xIQQQQ")  # thread, cgroup, epoch; samples, weight, first and last time
LOSS_KEY_BYTES = 56
MAX_LOSSES = 2048
SENT_HASHES = 32768

_COUNTS_WORDS = COUNTS_BYTES // 8
_UNKNOWN_THREAD = Thread(0, 0, "[unknown]", "[unknown]")
_LOSS_PART_NS = 100_000_000
_MAX_LOSS_PARTS = 64
_PAGE_BYTES = 4096
_ADDRESS_LIMIT = 1 << 64
_MAX_REMEMBERED_TOPS = 1 << 14


class Counters:
    """Each CPU's `struct counts`, with its fields by name."""

    def __init__(self, memory: mmap.mmap, cpu_count: int) -> None:
        self._words = memoryview(memory).cast("Q")
        self._end = cpu_count * _COUNTS_WORDS

    def by_cpu(self, name: str) -> list[int]:
        return self._words[COUNTER_NAMES.index(name) : self._end : _COUNTS_WORDS].tolist()

    def total(self, name: str) -> int:
        return sum(self.by_cpu(name))

    def set_all(self, name: str, value: int) -> None:
        for index in range(COUNTER_NAMES.index(name), self._end, _COUNTS_WORDS):
            self._words[index] = value

    def close(self) -> None:
        self._words.release()


class LostSamples:
    """Reads the number and weight of lost samples, which bpf/losses.h keeps for each thread."""

    def __init__(self, losses_map: int, counters: Counters) -> None:
        self._map = losses_map
        self._counters = counters
        self._epoch = 0
        # The counters at the last call.
        self._lost = self._unattributed_samples = self._unattributed_weight = 0
        self._has_just_lost = False

    def take(self) -> list[Sample]:
        """Returns placeholders for the samples lost since the last call."""
        before, self._lost = self._lost, self._counters.total("lost")
        # BPF counts a loss before it updates the map, so the map is read once more afterwards.
        is_due = self._has_just_lost or self._lost != before
        self._has_just_lost = self._lost != before
        return [*self._take_by_thread(), *self._take_unattributed()] if is_due else []

    def _take_by_thread(self) -> list[Sample]:
        # BPF adds only to entries of the current epoch, so the others can be deleted safely.
        self._epoch += 1
        self._counters.set_all("epoch", self._epoch)
        values = bpf.all_values(self._map, LOSS_KEY_BYTES, LOSS.size, MAX_LOSSES)
        samples = []
        for at in range(0, len(values), LOSS.size):
            thread, cgroup_id, epoch, *loss = LOSS.unpack_from(values, at)
            if epoch != self._epoch:
                bpf.delete_element(self._map, values[at : at + LOSS_KEY_BYTES])
                samples += _spread_over_time(decode_thread(thread), cgroup_id, *loss)
        return samples

    def _take_unattributed(self) -> list[Sample]:
        """The losses for which the map had no room."""
        count = self._counters.total("unattributed_samples") - self._unattributed_samples
        if not count:
            return []
        weight = self._counters.total("unattributed_weight") - self._unattributed_weight
        self._unattributed_samples += count
        self._unattributed_weight += weight
        return [lost_samples(time.monotonic_ns(), _UNKNOWN_THREAD, count, weight)]


def _spread_over_time(
    thread: Thread, cgroup_id: int, count: int, weight: int, first: int, last: int
) -> list[Sample]:
    """Splits a loss evenly, so that each of the agent's windows gets its part."""
    parts = min(count, 1 + (last - first) // _LOSS_PART_NS, _MAX_LOSS_PARTS)
    samples = []
    for left in range(parts, 0, -1):
        at = last - (last - first) * (2 * left - 1) // (2 * parts)
        part = count // left
        samples.append(lost_samples(at, thread, part, weight * part // count, cgroup_id))
        count, weight = count - part, weight - samples[-1].weight
    return samples


class LiveControl:
    """The `CaptureControl` of a live capture: it writes what the unwinder learns to BPF's maps."""

    def __init__(self, maps: dict[str, int]) -> None:
        self._maps = maps
        # A page's top only rises. Otherwise walks that end at different heights would flip it.
        self._lowest_tops: dict[bytes, int] = {}

    def learn_stack_top(self, pid: int, sp: int, top: int) -> None:
        key = _stack_page(pid, sp)
        if top >= self._lowest_tops.get(key, 0):
            self._remember(key, top)
            self.update_map("stack_tops", key, pack("=Q", top))

    def forget_stack_top(self, pid: int, sp: int) -> None:
        key = _stack_page(pid, sp)
        self._remember(key, _ADDRESS_LIMIT)
        bpf.delete_element(self._maps["stack_tops"], key)

    def update_map(self, name: str, key: bytes, value: bytes) -> None:
        bpf.update_element(self._maps[name], key, value)

    def read_map(self, name: str, key: bytes, size: int) -> bytes:
        return bpf.lookup_element(self._maps[name], key, size)

    def _remember(self, key: bytes, top: int) -> None:
        if len(self._lowest_tops) >= _MAX_REMEMBERED_TOPS:
            self._lowest_tops.clear()
        self._lowest_tops[key] = top


def _stack_page(pid: int, sp: int) -> bytes:
    return STACK_PAGE.pack(pid, sp % _ADDRESS_LIMIT // _PAGE_BYTES)
