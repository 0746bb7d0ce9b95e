"""Turns a raw capture from a few cores into one from many.

Every sample is kept, once. Samples are spread over copies of their processes and threads, and time
is compressed to reach the wanted rate. Each copy gets all the forks, mappings and exits.
"""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from struct import Struct
from typing import NamedTuple

from captures import inflated, write_uncompressed

from ebpfprof.events import CLOCK_PID
from ebpfprof.rawfile import layout, records
from ebpfprof.rawfile.layout import RecordKind

_ID_STEP = 1 << 22  # from a pid to its copy's; the kernel's stay below
_TIME = Struct("<q")
_SAMPLE_START = Struct("<qqII")  # time, weight, pid, tid

_Record = tuple[int, bytes]


class SpreadOptions(NamedTuple):
    processes: int  # copies of each, for programs that are not in `threads`
    threads: dict[int, int]  # by pid: the process stays one, with so many copies of each thread
    speed_up: float
    hertz: int


class TaskCounts(NamedTuple):
    processes: int
    threads: int


def spread(source: Path, target: Path, options: SpreadOptions) -> TaskCounts:
    distributor = _Distributor(options)
    write_uncompressed(
        target,
        (
            layout.RECORD.pack(kind, len(payload)) + payload
            for record in records.split(inflated(source))
            for kind, payload in distributor.rewrite(*record)
        ),
    )
    return TaskCounts(len({pid for pid, _ in distributor.sampled}), len(distributor.sampled))


class _Distributor:
    def __init__(self, options: SpreadOptions) -> None:
        self.sampled: set[tuple[int, int]] = set()
        self._options = options
        self._start = 0
        self._turns: dict[int, Iterator[int]] = {}

    def rewrite(self, kind: int, payload: bytes) -> list[_Record]:
        match kind:
            case RecordKind.SAMPLE:
                payloads = [self._sample(payload)]
            case RecordKind.FORKED | RecordKind.EXECUTED | RecordKind.EXITED:
                payloads = self._tasks(payload)
            case RecordKind.MAPPED | RecordKind.CGROUP:
                # A mapping starts with the same fields.
                time, pid = layout.CGROUP.unpack_from(payload)
                rest = payload[layout.CGROUP.size :]
                payloads = [
                    layout.CGROUP.pack(self._scaled(time), p) + rest for p in self._pids(pid)
                ]
            case RecordKind.MEMORY:
                payloads = self._memories(payload)
            case RecordKind.METADATA:
                payloads = [self._metadata(payload)]
            case _:
                payloads = [payload]
        return [(kind, each) for each in payloads]

    def _scaled(self, time: int) -> int:
        """Events from before the start have time 0."""
        return time and self._start + int((time - self._start) / self._options.speed_up)

    def _pids(self, pid: int) -> range:
        copies = 1 if pid in self._options.threads else self._options.processes
        return range(pid, pid + copies * _ID_STEP, _ID_STEP)

    def _sample(self, payload: bytes) -> bytes:
        time, _, pid, tid = _SAMPLE_START.unpack_from(payload)
        turn = next(self._turns.setdefault(tid, count()))
        shift = turn % self._options.threads.get(pid, self._options.processes) * _ID_STEP
        ids = (pid if pid in self._options.threads else pid + shift, tid + shift)
        self.sampled.add(ids)
        start = _SAMPLE_START.pack(self._scaled(time), 10**9 // self._options.hertz, *ids)
        return start + payload[_SAMPLE_START.size :]

    def _tasks(self, payload: bytes) -> list[bytes]:
        time, *ids = layout.TASK.unpack(payload)
        shifts = [pid - ids[0] for pid in self._pids(ids[0])]
        return [layout.TASK.pack(self._scaled(time), *(n and n + s for n in ids)) for s in shifts]

    def _memories(self, payload: bytes) -> list[bytes]:
        (pid, address, size), data = (
            layout.MEMORY.unpack_from(payload),
            payload[layout.MEMORY.size :],
        )
        if pid == CLOCK_PID:
            return [payload[: layout.MEMORY.size] + _TIME.pack(self._scaled(*_TIME.unpack(data)))]
        return [layout.MEMORY.pack(each, address, size) + data for each in self._pids(pid)]

    def _metadata(self, payload: bytes) -> bytes:
        metadata = layout.decode_metadata(payload)
        self._start = metadata.clock_start
        options = metadata.options._replace(frequency=self._options.hertz)
        duration_ns = int(metadata.duration_ns / self._options.speed_up)
        return layout.encode_metadata(metadata._replace(options=options, duration_ns=duration_ns))
