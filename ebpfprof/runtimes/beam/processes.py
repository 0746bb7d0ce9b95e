"""Finds the Erlang process that a scheduler runs. bpf/beam.h does the same for running threads."""

from struct import Struct, unpack

from ebpfprof.events import SECTION_BEAM_FRAMES, Sample
from ebpfprof.runtimes.beam.machine import Machine
from ebpfprof.runtimes.listing.lists import ListedFrame, pack_list
from ebpfprof.runtimes.listing.reader import FrameReader, Memory

PATH = "[erlang]"
SAVED_SP = 88  # in a process; the top of its heap is the word before

_LAYOUT = Struct("=qQ8I")
_KEY_BYTES = 16
_SCHEDULER_THREAD, _SCHEDULER_PROCESS = 32, 168
_BOUNDS = range(SAVED_SP + 8, 240, 8)  # their place differs between releases
_PID_TAG = 3
_PAGE_BYTES = 4096


class ProcessReader(FrameReader):
    def __init__(self, machine: Machine, description: str) -> None:
        super().__init__("beam", SECTION_BEAM_FRAMES, PATH, description)
        self._machine = machine

    def layout(self) -> bytes:
        machine = self._machine
        return _LAYOUT.pack(
            *(machine.first_key, machine.keys),
            *(machine.process_register, machine.stack_register, machine.arch.sp),
            *(_SCHEDULER_THREAD, _SCHEDULER_PROCESS, SAVED_SP, _BOUNDS[0], _BOUNDS[-1]),
        )

    def list_blocked(self, memory: Memory, sample: Sample, thread_pointer: int) -> bytes:
        """Lists no pieces, since the stack can be read from the process."""
        keys = memory.read(
            thread_pointer + self._machine.first_key, self._machine.keys * _KEY_BYTES
        )
        for offset in range(0, len(keys), _KEY_BYTES):
            data = memory.word_in(keys, offset)
            if data and 0 <= thread_pointer - memory.word(data + _SCHEDULER_THREAD) < _PAGE_BYTES:
                process = memory.word(data + _SCHEDULER_PROCESS)
                if listed := _list_process(process, memory.read(process, _BOUNDS.stop + 8)):
                    return listed
        return pack_list([])


def _list_process(address: int, fields: bytes) -> bytes:
    if not fields or fields[0] % 16 != _PID_TAG:
        return b""
    top, saved_sp = unpack("<QQ", fields[SAVED_SP - 8 : SAVED_SP + 8])
    for offset in _BOUNDS:
        start, end = unpack("<QQ", fields[offset : offset + 16])
        if 0 < start <= top <= saved_sp <= end < start + (1 << 40) and (start | end) % 8 == 0:
            return pack_list([ListedFrame(start, 0, end)], details=(address, saved_sp))
    return b""
