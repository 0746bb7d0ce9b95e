"""Does BPF's work from outside the process: lists a blocked thread's frames, and hashes code."""

from ebpfprof.runtimes.cpython.layouts import Offsets
from ebpfprof.runtimes.listing.lister import mix
from ebpfprof.runtimes.listing.lists import (
    LIST_COMPLETE,
    LIST_TOO_DEEP,
    LIST_UNREADABLE,
    MAX_LISTED_FRAMES,
    ListedFrame,
    pack_list,
)
from ebpfprof.runtimes.listing.reader import Memory

# As in bpf/cpython.h.
_THREAD_DATA_BYTES = 4096
_OWNED_BY_C = 3
_PATH_HASH_BITS = 20

_MAX_STATES = 1 << 16
_STATES_VALID_NS = 100_000_000  # blocked threads are sampled all at once


class BlockedThreads:
    """`runtime` is the link address of _PyRuntime."""

    def __init__(self, offsets: Offsets, runtime: int) -> None:
        self._offsets = offsets
        self._runtime = runtime
        self._states: dict[int, list[tuple[int, int]]] = {}  # with their ids, by the ids' pages
        self._states_pid = 0
        self._states_expire = -1

    def frames_of(self, memory: Memory, thread_pointer: int, now: int) -> bytes:
        at = self._offsets
        state, cframe, frame = self._top_frame(memory, thread_pointer, now)
        details = cframe, self._gil(memory, state) if frame else 0
        frames: list[ListedFrame] = []
        base_frame = self._base_frame(memory, state)
        while frame not in (0, base_frame):
            head = memory.read(frame, at.frame_bytes)
            if not head or len(frames) == MAX_LISTED_FRAMES:
                return pack_list(frames, LIST_TOO_DEEP if head else LIST_UNREADABLE, details)
            is_entry = at.frame_owner and head[at.frame_owner] >= _OWNED_BY_C
            code = 0 if is_entry else memory.word_in(head, at.frame_code) & ~3
            frames.append(ListedFrame(frame, code, memory.word_in(head, at.frame_instruction)))
            frame = memory.word_in(head, at.frame_previous)
        return pack_list(frames, LIST_COMPLETE, details)

    def _base_frame(self, memory: Memory, state: int) -> int:
        offset = self._offsets.thread_base_frame
        return memory.word(state + offset) if offset else 0

    def _gil(self, memory: Memory, state: int) -> int:
        at = self._offsets
        gil = memory.bias + self._runtime + at.gil
        if at.has_own_gil:
            gil = memory.word(memory.word(state + at.thread_interpreter) + at.gil)
        head = memory.read(gil, at.gil_locked + 4)
        is_locked = head[at.gil_locked : at.gil_locked + 1] == b"\1"
        return gil + (is_locked and memory.word_in(head, at.gil_holder) == state)

    def _top_frame(self, memory: Memory, thread_pointer: int, now: int) -> tuple[int, int, int]:
        """The addresses of the thread's state, its cframe and its innermost frame."""
        if now > self._states_expire or memory.pid != self._states_pid:
            self._states, self._states_pid = self._all_states(memory), memory.pid
            self._states_expire = now + _STATES_VALID_NS
        at, page = self._offsets, thread_pointer // _THREAD_DATA_BYTES
        for state, thread_id in self._states.get(page, []) + self._states.get(page - 1, []):
            if 0 <= thread_pointer - thread_id < _THREAD_DATA_BYTES:
                cframe, frame = 0, memory.word(state + at.thread_frame)
                if at.has_cframe:
                    cframe, frame = frame, memory.word(frame + at.cframe_frame)
                if frame not in (0, self._base_frame(memory, state)):
                    return state, cframe, frame
        return 0, 0, 0

    def _all_states(self, memory: Memory) -> dict[int, list[tuple[int, int]]]:
        at, states = self._offsets, dict[int, list[tuple[int, int]]]()
        interpreter, state = memory.word(memory.bias + self._runtime + at.first_interpreter), 0
        for _ in range(_MAX_STATES):
            if state:
                thread_id = memory.word(state + at.thread_id)
                states.setdefault(thread_id // _THREAD_DATA_BYTES, []).append((state, thread_id))
                state = memory.word(state + at.thread_next)
            elif interpreter:
                state = memory.word(interpreter + at.interpreter_threads)
                interpreter = memory.word(interpreter + at.interpreter_next)
            else:
                break
        return states


def is_freed(at: Offsets, memory: Memory, frame: ListedFrame) -> bool:
    """Whether the frame's code has another hash by now. Its lowest bits are not compared."""
    head = memory.read(frame.code, at.code_bytes)
    file = memory.word_in(head, at.code_file)
    file_end = file + at.string_bytes + memory.word(file + at.string_length)
    result = memory.salt
    for part in (
        frame.code,
        file,
        memory.number(file_end - 8, 8),
        memory.word(memory.word_in(head, at.code_name) + at.string_hash),
        memory.word_in(head, at.code_full_name),
        memory.word_in(head, at.code_lines),
        memory.word_in(head, at.code_first_line) & 0xFFFFFFFF,
    ):
        result = mix(result, part)
    return (result >> 4 ^ frame.hash) >> _PATH_HASH_BITS != 0
