"""When targets were moved between cgroups. A sample tells its v2 cgroup, but not those of v1."""

import threading
from struct import Struct
from typing import NamedTuple

from ebpfprof.capture.ring import Ring
from ebpfprof.linux import procfs

MOVE = Struct("=Qq")  # pid, time

_MAX_PIDS = 1024
_MAX_MOVES = 32  # of one process; a runtime moves it once in each hierarchy


class Move(NamedTuple):
    time: int
    paths: dict[str, str]  # in each hierarchy; none if the process was gone too soon


class Moves:
    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._lock = threading.Lock()  # the sentry reads too
        self._by_pid: dict[int, list[Move]] = {}
        self._news: dict[int, int] = {}

    def read(self) -> None:
        with self._lock:
            self._ring.begin_batch()
            times: dict[int, list[int]] = {}
            while (record := self._ring.next_record()) is not None:
                pid, time = MOVE.unpack(record)
                times.setdefault(pid, []).append(time)
            for pid, (*earlier, last) in times.items():
                moves = [*self._by_pid.pop(pid, []), *(Move(time, {}) for time in earlier)]
                if len(self._by_pid) == _MAX_PIDS:
                    del self._by_pid[next(iter(self._by_pid))]
                self._by_pid[pid] = [*moves[1 - _MAX_MOVES :], Move(last, procfs.cgroups(pid))]
                self._news.setdefault(pid, min([*earlier, last]))

    def take_news(self) -> dict[int, int]:
        """By pid, the time of its first move since the last call."""
        self.read()
        with self._lock:
            news, self._news = self._news, {}
        return news

    def around(self, pid: int, born_at: int, time: int) -> tuple[Move | None, Move | None]:
        """The last up to that time, and the first after it."""
        with self._lock:
            moves = [move for move in self._by_pid.get(pid, ()) if move.time >= born_at]
        before = [move for move in moves if move.time <= time]
        return before[-1] if before else None, next((m for m in moves if m.time > time), None)
