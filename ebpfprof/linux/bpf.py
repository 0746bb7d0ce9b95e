"""The bpf system call. Each packed layout is a prefix of its member of union bpf_attr.

It does not go through libbpf, so that a host needs only one of libbpf and bcc.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from ctypes import addressof, c_char
from struct import pack, unpack_from

from ebpfprof.arch import host_arch
from ebpfprof.syscalls import Buffer, buffer, syscall

# Map types, and a flag.
HASH = 1
ARRAY = 2
PROGRAM_ARRAY = 3
PERF_EVENT_ARRAY = 4
PERCPU_ARRAY = 6
CGROUP_ARRAY = 8
LRU_HASH = 9
STACK = 23
RINGBUF = 27
MMAPABLE = 1 << 10

# Program types.
PROBE_PROGRAM = 2
PERF_EVENT_PROGRAM = 7
RAW_TRACEPOINT_PROGRAM = 17

MULTI_UPROBE = 48  # an attach type

# Commands.
_MAP_CREATE = 0
_MAP_LOOKUP_ELEM = 1
_MAP_UPDATE_ELEM = 2
_MAP_DELETE_ELEM = 3
_MAP_GET_NEXT_KEY = 4
_PROG_LOAD = 5
_PROG_TEST_RUN = 10
_PROG_GET_NEXT_ID = 11
_PROG_GET_FD_BY_ID = 13
_OBJ_GET_INFO_BY_FD = 15
_RAW_TRACEPOINT_OPEN = 17
_BTF_LOAD = 18
_MAP_LOOKUP_AND_DELETE_ELEM = 21
_MAP_LOOKUP_BATCH = 24
_LINK_CREATE = 28

_INSTRUCTION_BYTES = 8
_RUN_ATTRIBUTES_BYTES = 80  # as calibrate() in bpf/profiler.c expects
_RUN_ON_CPU = 1
_MAX_FUNCTIONS = 256  # in one program
_LICENSE = b"Dual MIT/GPL"


def _bpf(command: int, attributes: bytes | Buffer, marker: int = 0) -> int:
    """Pass a `buffer` if the kernel writes its answer into the attributes."""
    memory = buffer(attributes) if isinstance(attributes, bytes) else attributes
    return syscall(host_arch().kernel.bpf_syscall, command, memory, len(memory) - 1, marker)


def create_map(
    name: str, kind: int, key_size: int, value_size: int, entries: int, flags: int = 0
) -> int:
    layout = "=IIIII8x16s"
    return _bpf(
        _MAP_CREATE, pack(layout, kind, key_size, value_size, entries, flags, name.encode())
    )


def map_memory(fd: int, size: int) -> mmap.mmap:
    return mmap.mmap(fd, -(-size // mmap.PAGESIZE) * mmap.PAGESIZE)


def update_element(fd: int, key: bytes, value: bytes) -> None:
    key_memory, value_memory = buffer(key), buffer(value)
    key_address = addressof(key_memory) if key else 0  # a stack has no keys
    _bpf(_MAP_UPDATE_ELEM, pack("=I4xQQ", fd, key_address, addressof(value_memory)))


def lookup_element(fd: int, key: bytes, value_size: int) -> bytes:
    """Nothing if the key is missing."""
    key_memory, value = buffer(key), buffer(bytes(value_size))
    with suppress(FileNotFoundError):
        _bpf(_MAP_LOOKUP_ELEM, pack("=I4xQQ", fd, addressof(key_memory), addressof(value)))
        return value.raw[:value_size]
    return b""


def delete_element(fd: int, key: bytes) -> None:
    key_memory = buffer(key)
    with suppress(FileNotFoundError):
        _bpf(_MAP_DELETE_ELEM, pack("=I4xQ", fd, addressof(key_memory)))


def pop_all(fd: int, value_size: int) -> Iterator[bytes]:
    """Empties a stack map, and yields the latest value first."""
    value = buffer(bytes(value_size))
    with suppress(FileNotFoundError):
        while True:
            _bpf(_MAP_LOOKUP_AND_DELETE_ELEM, pack("=I4xQQ", fd, 0, addressof(value)))
            yield value.raw[:value_size]


def keys_of(fd: int, key_size: int) -> Iterator[bytes]:
    """A key may come twice: the kernel starts over if the current one is deleted."""
    key, previous = buffer(bytes(key_size)), 0
    with suppress(FileNotFoundError):
        while True:
            _bpf(_MAP_GET_NEXT_KEY, pack("=I4xQQ", fd, previous, addressof(key)))
            yield key.raw[:key_size]
            previous = addressof(key)


def load_program(
    name: str,
    kind: int,
    instructions: bytes,
    attach_type: int = 0,
    types: int = 0,
    functions: bytes = b"",
) -> int:
    """`functions` has each one's first instruction and its type in the BTF `types`, in 8 bytes."""
    code, license_text, table = buffer(instructions), buffer(_LICENSE), buffer(functions)
    count = len(instructions) // _INSTRUCTION_BYTES
    fields = (kind, count, addressof(code), addressof(license_text), name.encode(), attach_type)
    attributes = pack("=IIQQ24x16s4xI", *fields)
    if functions:
        attributes += pack("=IIQI", types, 8, addressof(table), len(functions) // 8)
    return _bpf(_PROG_LOAD, attributes)


def load_types(btf: bytes) -> int:
    memory = buffer(btf)
    return _bpf(_BTF_LOAD, pack("=Q8xI", addressof(memory), len(btf)))


def loaded_programs() -> Iterator[int]:
    """Yields a temporary descriptor of each program on the host. It needs CAP_SYS_ADMIN."""
    number = 0
    with suppress(OSError):
        while True:
            attributes = buffer(pack("=I8x", number))
            _bpf(_PROG_GET_NEXT_ID, attributes)
            number = unpack_from("=4xI", attributes)[0]
            with suppress(FileNotFoundError):  # unloaded meanwhile
                program = _bpf(_PROG_GET_FD_BY_ID, pack("=I8x", number))
                yield program
                os.close(program)


def code_ranges(program: int) -> list[tuple[int, int]]:
    """Returns the start and end of each function. Empty if the kernel hides addresses."""
    starts, sizes = buffer(bytes(8 * _MAX_FUNCTIONS)), buffer(bytes(4 * _MAX_FUNCTIONS))
    fields = (_MAX_FUNCTIONS, _MAX_FUNCTIONS, addressof(starts), addressof(sizes))
    info = buffer(pack("=104xIIQQ", *fields))  # the start of struct bpf_prog_info
    with suppress(OSError):
        _bpf(_OBJ_GET_INFO_BY_FD, pack("=IIQ", program, len(info) - 1, addressof(info)))
    pairs = zip(
        unpack_from(f"={_MAX_FUNCTIONS}Q", starts),
        unpack_from(f"={_MAX_FUNCTIONS}I", sizes),
        strict=True,
    )
    return [(start, start + size) for start, size in pairs if start]


def attach_raw_tracepoint(name: str, program: int) -> int:
    """The program stays attached as long as the returned descriptor is open."""
    name_memory = buffer(name.encode())
    return _bpf(_RAW_TRACEPOINT_OPEN, pack("=QI4x", addressof(name_memory), program))


def attach_uprobes(program: int, path: str, pid: int, cookies: dict[int, int]) -> int:
    """Attaches at all the offsets in `cookies` or at none, with one link. It needs Linux 6.6."""
    layout = f"={len(cookies)}Q"
    name = buffer(os.fsencode(path))
    offsets, values = buffer(pack(layout, *cookies)), buffer(pack(layout, *cookies.values()))
    arrays = (addressof(name), addressof(offsets), addressof(values), len(cookies))
    return _bpf(_LINK_CREATE, pack("=I4xI4xQQ8xQI4xi4x", program, MULTI_UPROBE, *arrays, pid))


def run_program(program: int, arguments: tuple[int, ...], marker: int = 0) -> int:
    """Runs a raw tracepoint program now, inside a call whose fourth argument is `marker`."""
    context = buffer(pack(f"={len(arguments)}Q", *arguments))
    request = pack("=I36xI4xQ", program, 8 * len(arguments), addressof(context))
    attributes = buffer(request.ljust(_RUN_ATTRIBUTES_BYTES, b"\0"))
    _bpf(_PROG_TEST_RUN, attributes, marker)
    result: int = unpack_from("=4xI", attributes)[0]
    return result


def run_program_on(cpu: int, program: int) -> None:
    """Runs a raw tracepoint program now, in whichever task that CPU is running."""
    _bpf(_PROG_TEST_RUN, pack("=I60xII8x", program, _RUN_ON_CPU, cpu))


def all_values(fd: int, key_size: int, value_size: int, entries: int) -> bytes:
    """Returns the values of a hash map, concatenated."""
    # Unlike a buffer, these cost only the pages that the kernel fills.
    with mmap.mmap(-1, entries * key_size) as keys, mmap.mmap(-1, entries * value_size) as values:
        cursor = buffer(bytes(8))
        arrays = [addressof(c_char.from_buffer(memory)) for memory in (keys, values)]
        attributes = buffer(pack("=8xQQQII16x", addressof(cursor), *arrays, entries, fd))
        with suppress(FileNotFoundError):  # there are no more entries
            _bpf(_MAP_LOOKUP_BATCH, attributes)
        return values[: unpack_from("=32xI", attributes)[0] * value_size]
