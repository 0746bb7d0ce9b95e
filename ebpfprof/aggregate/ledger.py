"""The counts of threads that have ended, packed: a busy host sees millions come and go."""

from collections.abc import Iterator
from struct import Struct
from typing import Final

from ebpfprof.events import Thread
from ebpfprof.native import i64
from ebpfprof.unwind.outcome import Outcome

StackKey = tuple[bytes, bytes, Outcome]  # kernel addresses, user sites, how the walk ended
Identity = tuple[Thread, str, str]  # with its executable and its cgroup
Role = tuple[str, str, str, str]  # the names of process and thread, executable, cgroup

_ROW: Final = Struct("=IIIIqq")


class Count:
    def __init__(self) -> None:
        self.samples: i64 = 0
        self.weight: i64 = 0


class Ledger:
    def __init__(self) -> None:
        # Each is numbered by its position.
        self.stacks: dict[StackKey, int] = {}
        self.roles: dict[Role, int] = {}
        self._rows = bytearray()

    def enter(self, identity: Identity, stacks: dict[StackKey, Count]) -> None:
        thread, executable, cgroup = identity
        role = (thread.process_name, thread.name, executable, cgroup)
        role_number = self.roles.setdefault(role, len(self.roles))
        while stacks:
            key, count = stacks.popitem()
            number = self.stacks.setdefault(key, len(self.stacks))
            row = _ROW.pack(
                thread.pid, thread.tid, role_number, number, count.samples, count.weight
            )
            self._rows.extend(row)

    def rows(self) -> Iterator[tuple[int, int, int, int, int, int]]:
        """pid, tid, the numbers of role and stack, samples and weight; each thread's together."""
        return _ROW.iter_unpack(self._rows)
