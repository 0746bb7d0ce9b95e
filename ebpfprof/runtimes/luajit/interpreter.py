"""What ebpfprof must know about LuaJIT's interpreter. A module for each CPU finds it in the code.

The interpreter is written in assembly. So its instructions are the same in every build, and only
their offsets differ.
"""

import re
from typing import NamedTuple

from ebpfprof.arch.descriptor import FrameLayout


class UnsupportedBuildError(Exception):
    """The message completes "shows native frames only: "."""


class CFrame(NamedTuple):
    """The interpreter's native frame. The fields after the layouts are offsets from its start."""

    layout: FrameLayout
    layout_in_trace: FrameLayout
    previous: int
    pc: int
    results: int
    error_handler: int


class Interpreter(NamedTuple):
    """The first three are offsets from global_State, and the others from the code's start."""

    vm_state: int
    trace_base: int
    traces: int
    calls_with_unsaved_base: list[int]  # their return addresses
    partial_frames: dict[int, FrameLayout]  # the unwind table describes only the whole C frame
    exit_handler: tuple[int, int] = (0, 0)  # if the unwind table is wrong for it


def search(pattern: re.Pattern[bytes], code: bytes) -> re.Match[bytes]:
    found = pattern.search(code)
    if found is None:
        raise UnsupportedBuildError("the layout of its LuaJIT is not known")
    return found
