"""The counts of threads that have ended, packed: a busy host sees millions come and go."""

# Compiled with mypyc.

from collections.abc import Iterator
from struct import Struct
from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.events import Thread
from ebpfprof.native import i64
from ebpfprof.unwind.outcome import Outcome

# Kernel addresses, user sites, how the walk ended, and what the mode tells apart besides.
StackParts = tuple[bytes, bytes, Outcome, str]
# Most stacks have nothing but their sites, which by themselves hash and compare twice as fast.
StackKey = StackParts | bytes
Identity = tuple[Thread, str, str]  # with its executable and its cgroup
Role = tuple[str, str, str, str]  # the names of process and thread, executable, cgroup

_ROW: Final = Struct("=IIIIqqq")
_COMPLETE: Final = Outcome.COMPLETE


def key_of(kernel: bytes, sites: bytes, outcome: Outcome, state: str) -> StackKey:
    is_plain = outcome is _COMPLETE and len(kernel) == 0 and not state
    return sites if is_plain else (kernel, sites, outcome, state)


def parts_of(key: StackKey) -> StackParts:
    return (b"", key, _COMPLETE, "") if isinstance(key, bytes) else key


@mypyc_attr(acyclic=True)
class Count:
    def __init__(self) -> None:
        self.samples: i64 = 0
        self.weight: i64 = 0
        self.items: i64 = 0  # such as calls or objects


class PackedCounts:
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
            counted = (count.samples, count.weight, count.items)
            self._rows.extend(_ROW.pack(thread.pid, thread.tid, role_number, number, *counted))

    def rows(self) -> Iterator[tuple[int, int, int, int, int, int, int]]:
        """pid, tid, the numbers of role and stack, and a count; each thread's together."""
        return _ROW.iter_unpack(self._rows)
