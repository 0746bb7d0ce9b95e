"""Asks the kernel for the names of some addresses: listing them all takes about 80 ms."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack

from ebpfprof.capture.loaders import Source, libbpf
from ebpfprof.capture.settings import Settings
from ebpfprof.linux import bpf

_SOURCE = Source("names", {"name_address": bpf.RAW_TRACEPOINT_PROGRAM})
_SETTINGS = Settings(0, own=(int.from_bytes(b"%pS\0", "little"),))
_ANSWER_BYTES = 1024
_ANSWER = re.compile(rb"(\S+)\+0x(\w+)/0x(\w+)(?: (\[\S+\]))?\0")
_MADE_BY_BPF = re.compile(rb"bpf_(prog_[0-9a-f]{16}|trampoline_\d|dispatcher_xdp$|_\w+_ops_)")
# It is loaded last, perhaps where sampled code has been.
_OURSELVES = re.compile(rb"bpf_prog_\w{16}_name_address")


def symbols_at(addresses: list[int]) -> Iterator[tuple[int, bytes]]:
    """The start of each one's symbol, with the name and module as /proc/kallsyms has them.

    The addresses are in order. One without a symbol comes itself, with no name.
    Raises LoaderError or OSError.
    """
    with ExitStack() as cleanup:
        fd = bpf.create_map("answer", bpf.ARRAY, 4, _ANSWER_BYTES, 1, bpf.MMAPABLE)
        cleanup.callback(os.close, fd)
        [program] = libbpf.load(_SOURCE, {"answer": fd}, _SETTINGS).values()
        cleanup.callback(os.close, program)
        answer = cleanup.enter_context(bpf.map_memory(fd, _ANSWER_BYTES))
        end = 0
        for address in addresses:
            if address < end:
                continue
            length = bpf.run_program(program, (address,))
            if not 0 < length <= _ANSWER_BYTES:
                raise OSError("the kernel gives no answer")
            found = _ANSWER.fullmatch(answer[:length])
            if found and not _OURSELVES.fullmatch(found[1]):
                name, offset, size, module = found.groups()
                module = module or (b"[bpf]" if _MADE_BY_BPF.match(name) else b"")
                start = address - int(offset, 16)
                end = start + int(size, 16)
                yield start, name + b"\t" + module if module else name
            else:
                yield address, b""
