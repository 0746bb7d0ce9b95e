"""Passes on to BPF what the walks have learned."""

from struct import pack

from ebpfprof.capture.programs import STACK_PAGE
from ebpfprof.linux import bpf

_PAGE_BYTES = 4096
_GO_THREAD_LOCAL_PAGE = 0
_NO_TOP = 1 << 64
_MAX_REMEMBERED = 1 << 14


class LiveControl:
    """A page's top only rises, so walks that end at different heights cannot make it flap."""

    def __init__(self, maps: dict[str, int]) -> None:
        self._stack_tops = maps["stack_tops"]
        self._interpreters = maps["interpreters"]
        self._told: dict[bytes, int] = {}

    def learn_stack_top(self, pid: int, sp: int, top: int) -> None:
        key = STACK_PAGE.pack(pid, sp % _NO_TOP // _PAGE_BYTES)
        if top >= self._told.get(key, 0):
            self._remember(key, top)
            bpf.update_element(self._stack_tops, key, pack("=Q", top))

    def forget_stack_top(self, pid: int, sp: int) -> None:
        key = STACK_PAGE.pack(pid, sp % _NO_TOP // _PAGE_BYTES)
        self._remember(key, _NO_TOP)
        bpf.delete_element(self._stack_tops, key)

    def watch_interpreter(self, pid: int, layout: bytes) -> None:
        bpf.update_element(self._interpreters, pack("=I", pid), layout)

    def set_goroutine_offset(self, pid: int, offset: int) -> None:
        key = STACK_PAGE.pack(pid, _GO_THREAD_LOCAL_PAGE)
        bpf.update_element(self._stack_tops, key, pack("=Q", offset % _NO_TOP))

    def _remember(self, key: bytes, top: int) -> None:
        if len(self._told) >= _MAX_REMEMBERED:
            self._told.clear()
        self._told[key] = top
