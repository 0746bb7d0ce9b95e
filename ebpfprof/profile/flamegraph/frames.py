"""Stacks as flame graphs show them: root first, with each inlined call as a frame of its own."""

from collections.abc import Callable, Hashable
from enum import StrEnum
from typing import Generic, NamedTuple, TypeVar

from ebpfprof.profile.memo import Memo
from ebpfprof.profile.model import KERNEL_PATH, MANAGED_PATHS, Function, Location, Sample
from ebpfprof.profile.reasons import reason_in

NUMBER_BYTES = 4

_Key = TypeVar("_Key", bound=Hashable)


class FrameKind(StrEnum):
    NATIVE = "native"
    MANAGED = "managed"
    KERNEL = "kernel"
    INCOMPLETE = "incomplete"
    GROUP = "group"  # the whole profile, a process or a thread


class FrameKey(NamedTuple):
    """Frames with the same key are drawn as one, even if they come from two builds."""

    name: str
    kind: FrameKind
    script: str  # the names of managed functions are unique only within their files


class GraphFrame(NamedTuple):
    function: Function
    line: int
    kind: FrameKind
    is_inlined: bool
    binary: str

    def key(self) -> FrameKey:
        script = self.function.file.rpartition("/")[2] if self.kind is FrameKind.MANAGED else ""
        return FrameKey(self.function.name, self.kind, script)


class Numbering(dict[_Key, int], Generic[_Key]):
    """Gives each new key the next number."""

    def __missing__(self, key: _Key) -> int:
        number = self[key] = len(self)
        return number


def stack_encoder(encode_frame: Callable[[GraphFrame], bytes]) -> Callable[[Sample], bytes]:
    """Encodes stacks as bytes, which hash and sort fast. Only a new location runs Python code."""
    encoded = Memo[Location, bytes](lambda at: b"".join(map(encode_frame, _frames_at(at))))
    return lambda sample: b"".join(map(encoded.__getitem__, reversed(sample.stack)))


def packed(number: int) -> bytes:
    return number.to_bytes(NUMBER_BYTES, "little")


def _frames_at(location: Location) -> list[GraphFrame]:
    binary = location.mapping.path if location.mapping else ""
    kind = _kind(location.function.name, binary)
    return [
        GraphFrame(location.function, location.line, kind, False, binary),
        *(
            GraphFrame(at.function, at.number, kind, True, binary)
            for at in reversed(location.inlined)
        ),
    ]


def _kind(name: str, binary: str) -> FrameKind:
    if binary == KERNEL_PATH or name == "[kernel]":
        return FrameKind.KERNEL
    if binary in MANAGED_PATHS:
        return FrameKind.MANAGED
    return FrameKind.INCOMPLETE if reason_in(name) else FrameKind.NATIVE
