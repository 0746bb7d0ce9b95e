"""Stacks as flame graphs show them: root first, with each inlined call as a frame of its own."""

# Compiled with mypyc.

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

from ebpfprof.profile.model import KERNEL_PATH, MANAGED_PATHS, Function, Location
from ebpfprof.profile.reasons import reason_in
from ebpfprof.profile.stacks import StackEncoder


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


def key_of(frame: GraphFrame) -> FrameKey:
    script = frame.function.file.rpartition("/")[2] if frame.kind is FrameKind.MANAGED else ""
    return FrameKey(frame.function.name, frame.kind, script)


def stack_encoder(encode_frames: Callable[[list[GraphFrame]], bytes]) -> StackEncoder:
    """`encode_frames` gets the frames at one location."""
    return StackEncoder(lambda at: encode_frames(_frames_at(at)), is_root_first=True)


def _frames_at(location: Location) -> list[GraphFrame]:
    binary = location.mapping.path if location.mapping else ""
    kind = _kind(location.function.name, binary)
    frames = [GraphFrame(at.function, at.number, kind, True, binary) for at in location.inlined]
    return [GraphFrame(location.function, location.line, kind, False, binary), *frames[::-1]]


def _kind(name: str, binary: str) -> FrameKind:
    if binary == KERNEL_PATH or name == "[kernel]":
        return FrameKind.KERNEL
    if binary in MANAGED_PATHS:
        return FrameKind.MANAGED
    return FrameKind.INCOMPLETE if reason_in(name) else FrameKind.NATIVE
