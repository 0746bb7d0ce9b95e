"""What BPF and Python share for each CPU: `struct counts` of bpf/records.h."""

import mmap
import time
from struct import Struct, pack


from ebpfprof.capture.records import decode_thread
from ebpfprof.events import Sample, Thread, lost_samples
from ebpfprof.linux import bpf

FIELDS = (
    "taken",
    "lost",
    "hotplug_steps",
    "lost_notes",
    "unowned_samples",
    "unowned_weight",
    "epoch",
    "tick_weight",
    "hotplug_since",
    *(f"unused{n}" for n in range(7)),
)
COUNTS = Struct(f"={len(FIELDS)}Q")
STACK_PAGE = Struct("=QQ")


class Counters:
    def __init__(self, memory: mmap.mmap, cpu_count: int) -> None:
        self._words = memoryview(memory).cast("Q")
        self._end = cpu_count * len(FIELDS)

    def by_cpu(self, field: str) -> list[int]:
        return self._words[FIELDS.index(field) : self._end : len(FIELDS)].tolist()

    def total(self, field: str) -> int:
        return sum(self.by_cpu(field))

    def set_all(self, field: str, value: int) -> None:
        for index in range(FIELDS.index(field), self._end, len(FIELDS)):
            self._words[index] = value

    def close(self) -> None:
        self._words.release()


# MERGED: Reads the weight of lost samples, which bpf/losses.h keeps by thread.


LOSS_KEY_BYTES = 56
LOSS = Struct("=40sq4xIQQQQ")  # thread, cgroup, epoch; samples, weight, first and last time
MAX_LOSSES = 2048

_UNKNOWN_THREAD = Thread(0, 0, "[unknown]", "[unknown]")
_PIECE_NS = 100_000_000
_MAX_PIECES = 64


class LostSamples:
    def __init__(self, losses_map: int, counters: Counters) -> None:
        self._map = losses_map
        self._counters = counters
        self._epoch = 0
        self._lost = self._unowned_samples = self._unowned_weight = 0  # at the last call
        self._has_just_lost = False

    def take(self) -> list[Sample]:
        """Those since the last call."""
        before, self._lost = self._lost, self._counters.total("lost")
        # BPF counts a loss before it enters it, so the last one takes a further look.
        is_due = self._has_just_lost or self._lost != before
        self._has_just_lost = self._lost != before
        return [*self._take_owned(), *self._take_unowned()] if is_due else []

    def _take_owned(self) -> list[Sample]:
        """BPF adds only to entries of the current epoch, so the others can be deleted."""
        self._epoch += 1
        self._counters.set_all("epoch", self._epoch)
        values = bpf.all_values(self._map, LOSS_KEY_BYTES, LOSS.size, MAX_LOSSES)
        samples = []
        for at in range(0, len(values), LOSS.size):
            thread, cgroup_id, epoch, *loss = LOSS.unpack_from(values, at)
            if epoch != self._epoch:
                bpf.delete_element(self._map, values[at : at + LOSS_KEY_BYTES])
                samples += _spread(decode_thread(thread), cgroup_id, *loss)
        return samples

    def _take_unowned(self) -> list[Sample]:
        """Those that the map had no room for."""
        count = self._counters.total("unowned_samples") - self._unowned_samples
        if not count:
            return []
        weight = self._counters.total("unowned_weight") - self._unowned_weight
        self._unowned_samples += count
        self._unowned_weight += weight
        return [lost_samples(time.monotonic_ns(), _UNKNOWN_THREAD, count, weight)]


def _spread(
    thread: Thread, cgroup_id: int, count: int, weight: int, first: int, last: int
) -> list[Sample]:
    """Evenly over their time, so that each of an agent's windows gets its part."""
    pieces = min(count, 1 + (last - first) // _PIECE_NS, _MAX_PIECES)
    samples = []
    for left in range(pieces, 0, -1):
        at = last - (last - first) * (2 * left - 1) // (2 * pieces)
        part = count // left
        samples.append(lost_samples(at, thread, part, weight * part // count, cgroup_id))
        count, weight = count - part, weight - samples[-1].weight
    return samples


# MERGED: Passes on to BPF what the walks have learned.


_PAGE_BYTES = 4096
_GO_THREAD_LOCAL_PAGE = 0
_NO_TOP = 1 << 64
_MAX_REMEMBERED = 1 << 14


class LiveControl:
    """A page's top only rises, so walks that end at different heights cannot make it flap."""

    def __init__(self, maps: dict[str, int]) -> None:
        self._stack_tops = maps["stack_tops"]
        self._interpreters = maps["interpreters"]
        self._told: dict[bytes, int] = {}

    def learn_stack_top(self, pid: int, sp: int, top: int) -> None:
        key = STACK_PAGE.pack(pid, sp % _NO_TOP // _PAGE_BYTES)
        if top >= self._told.get(key, 0):
            self._remember(key, top)
            bpf.update_element(self._stack_tops, key, pack("=Q", top))

    def forget_stack_top(self, pid: int, sp: int) -> None:
        key = STACK_PAGE.pack(pid, sp % _NO_TOP // _PAGE_BYTES)
        self._remember(key, _NO_TOP)
        bpf.delete_element(self._stack_tops, key)

    def watch_interpreter(self, pid: int, layout: bytes) -> None:
        bpf.update_element(self._interpreters, pack("=I", pid), layout)

    def set_goroutine_offset(self, pid: int, offset: int) -> None:
        key = STACK_PAGE.pack(pid, _GO_THREAD_LOCAL_PAGE)
        bpf.update_element(self._stack_tops, key, pack("=Q", offset % _NO_TOP))

    def _remember(self, key: bytes, top: int) -> None:
        if len(self._told) >= _MAX_REMEMBERED:
            self._told.clear()
        self._told[key] = top
