"""Does BPF's work from outside the process: lists a blocked thread's frames, and hashes code."""

from struct import Struct

from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.cpython.builds import PythonLayout

# As in bpf/cpython_records.h and cpython.h.
LIST_HEAD = Struct("<QQ")  # cframe, the first frame that is not listed
FRAME = Struct("<QQQQ")  # address, code, instruction, stamp
MAX_FRAMES = 1280
_THREAD_DATA_BYTES = 4096
_OWNED_BY_C = 3
_HASH_FACTOR = 0x9E3779B97F4A7C15
_PATH_HASH_BITS = 20

_MAX_STATES = 1 << 16
_STATES_VALID_NS = 100_000_000  # blocked threads are sampled all at once


class RemoteInterpreter:
    def __init__(
        self, context: RuntimeContext, pid: int, layout: PythonLayout, runtime: int, salt: int
    ) -> None:
        self.context = context
        self.pid = pid
        self._offsets = layout.offsets
        self._first_interpreter = runtime + layout.first_interpreter
        self._salt = salt
        self._states: dict[int, list[tuple[int, int]]] = {}  # with their ids, by the ids' pages
        self._states_expire = -1

    def frames_of(self, thread_pointer: int, now: int) -> bytes:
        at = self._offsets
        cframe, frame = self._top_frame(thread_pointer, now)
        listed: list[bytes] = []
        while len(listed) < MAX_FRAMES and (
            head := self.context.read(self.pid, frame, at.frame_bytes)
        ):
            is_entry = at.frame_owner and head[at.frame_owner] >= _OWNED_BY_C
            code = 0 if is_entry else word_in(head, at.frame_code) & ~7
            code_hash = self._code_hash(code) if code else 0
            listed.append(FRAME.pack(frame, code, word_in(head, at.frame_instruction), code_hash))
            frame = word_in(head, at.frame_previous)
        return b"".join([LIST_HEAD.pack(cframe, frame), *listed])

    def is_freed(self, code: int, code_hash: int) -> bool:
        return (self._code_hash(code) ^ code_hash) >> _PATH_HASH_BITS != 0

    def _code_hash(self, code: int) -> int:
        """As BPF's, except for the lowest bits."""
        at, head = self._offsets, self.context.read(self.pid, code, self._offsets.code_bytes)
        file = word_in(head, at.code_file)
        file_end = file + at.string_bytes + self._word(file + at.string_length)
        result = self._salt
        for part in (
            code,
            file,
            self._word(file_end - 8),
            self._word(word_in(head, at.code_name) + at.string_hash),
            word_in(head, at.code_full_name),
            word_in(head, at.code_lines),
            word_in(head, at.code_first_line) & 0xFFFFFFFF,
        ):
            result = (result + part) * _HASH_FACTOR % (1 << 64)
        return result >> 4

    def _top_frame(self, thread_pointer: int, now: int) -> tuple[int, int]:
        """The addresses of the thread's cframe and of its innermost frame."""
        if now > self._states_expire:
            self._states, self._states_expire = self._all_states(), now + _STATES_VALID_NS
        at, page = self._offsets, thread_pointer // _THREAD_DATA_BYTES
        for state, thread_id in self._states.get(page, []) + self._states.get(page - 1, []):
            if 0 <= thread_pointer - thread_id < _THREAD_DATA_BYTES:
                cframe, frame = 0, self._word(state + at.thread_frame)
                if at.has_cframe:
                    cframe, frame = frame, self._word(frame + at.cframe_frame)
                if frame:
                    return cframe, frame
        return 0, 0

    def _all_states(self) -> dict[int, list[tuple[int, int]]]:
        at, states = self._offsets, dict[int, list[tuple[int, int]]]()
        interpreter, state = self._word(self._first_interpreter), 0
        for _ in range(_MAX_STATES):
            if state:
                thread_id = self._word(state + at.thread_id)
                states.setdefault(thread_id // _THREAD_DATA_BYTES, []).append((state, thread_id))
                state = self._word(state + at.thread_next)
            elif interpreter:
                state = self._word(interpreter + at.interpreter_threads)
                interpreter = self._word(interpreter + at.interpreter_next)
            else:
                break
        return states

    def _word(self, address: int) -> int:
        return self.context.read_word(self.pid, address)


def word_in(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 8], "little")
