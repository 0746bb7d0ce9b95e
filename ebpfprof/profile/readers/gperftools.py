"""Reads gperftools' CPU and heap profiles: stacks of addresses, then the process's memory map."""

import math
import os
import re
import sys
from array import array
from bisect import bisect_right

from ebpfprof.profile.model import Location, Mapping, Profile, Sample, ValueType
from ebpfprof.profile.readers.common import MalformedError, nameless

HEAP_MAGIC = "heap profile:"
# The header starts with the words 0, 3 and 0. Each form maps to its word type and byte order.
CPU_MAGICS = {
    bytes(size) + (3).to_bytes(size, order) + bytes(size): (code, order)
    for code, size in (("I", 4), ("Q", 8))
    for order in ("little", "big")
}
# The profilers' own frames.
CPU_FRAMES = re.compile(r"(ProfileData|CpuProfiler)::(Add|prof_handler)|__restore(_rt)?")
HEAP_FRAMES = re.compile(
    r"(tc_|__libc_|do_|__)?(malloc|calloc|realloc|p?valloc|(posix_)?memalign)|tcmalloc::.*"
    r"|tc_new(array)?(_nothrow)?|operator new(\[\])?|DoSampledAllocation|cpp_alloc"
)

_CPU_TYPES = (ValueType("samples", "count"), ValueType("cpu", "nanoseconds"))
_HEAP_TYPES = tuple(
    ValueType(f"{when}_{what}", unit)
    for when in ("alloc", "inuse")
    for what, unit in (("objects", "count"), ("space", "bytes"))
)
_HEADER_WORDS = 5
_AMOUNTS = r" *(\d{1,18}): *(\d{1,18}) *\[ *(\d{1,18}): *(\d{1,18}) *\] *@"
_HEAP_HEADER = re.compile(rf"heap profile:{_AMOUNTS} *(\w+)/?(\d{{0,18}})\s*")
_HEAP_ROW = re.compile(rf"{_AMOUNTS}((?: +(?:0x[0-9a-f]{{1,16}}|\(nil\)))*+)\s*")
_MAPS_TITLE = re.compile(r"^(?:MAPPED_LIBRARIES:|--- Memory map: ---)", re.MULTILINE)
_HEX = "([0-9a-f]{1,16})"
_CODE_MAPPING = re.compile(rf"^{_HEX}-{_HEX} ..x. {_HEX} \S+ \d+ *(.*)", re.MULTILINE)
_LIBRARY = re.compile(r"^$|^\[|\.so($|\.)")


def decode_cpu(data: bytes, time_ns: int) -> Profile:
    code, order = next(kind for magic, kind in CPU_MAGICS.items() if data.startswith(magic))
    words = array(code)
    words.frombytes(data[: len(data) - len(data) % words.itemsize])
    if order != sys.byteorder:
        words.byteswap()
    counts, end = _cpu_stacks(words)
    period = words[3] * 1000
    if max(sum(counts.values()), 1) * max(period, 1) >> 63:
        raise MalformedError("has counts that add up to more than 63 bits", "give a sound profile")
    code_at = _LocationsByAddress(os.fsdecode(data[end * words.itemsize :]))
    samples = []
    for (leaf, *callers), count in counts.items():
        if callers[:1] == [leaf]:  # listed by the signal's context, and again by the unwinder
            del callers[0]
        stack = [code_at[leaf], *[code_at[address - 1] for address in callers]]
        samples.append(Sample(stack, (count, count * period), ()))
    return Profile(_CPU_TYPES, 1, _CPU_TYPES[1], period, time_ns, 0, code_at.mappings(), samples)


def _cpu_stacks(words: "array[int]") -> tuple[dict[tuple[int, ...], int], int]:
    """Each record is a count, a depth and addresses. Also returns the index after the last one."""
    counts: dict[tuple[int, ...], int] = {}
    position = _HEADER_WORDS
    while position + 2 < len(words) and words[position + 1]:
        count, depth = words[position : position + 2]
        stack = tuple(words[position + 2 : position + 2 + depth])
        position += 2 + depth
        if not count and stack == (0,):
            return counts, position
        counts[stack] = counts.get(stack, 0) + count
    raise MalformedError("is cut short", "let the program exit or call ProfilerStop()")


def decode_heap(text: str, time_ns: int) -> Profile:
    first_line, _, body = re.sub("\r\n?", "\n", text).partition("\n")
    header, title = _HEAP_HEADER.fullmatch(first_line), _MAPS_TITLE.search(body)
    if header and header[5] == "heap" and not title:
        raise MalformedError("is the text of a Go heap profile", "fetch it without debug=1")
    if not header or not title:
        raise MalformedError("is cut short or damaged", "give a whole heap profile")
    period = int(header[6] or 1) // (2 if header[5] == "heap" else 1) or 1
    # Only the heap profiler proper counts what has been freed; the sampler repeats what is held.
    counts_freed = header[5] == "heapprofile" or header[3] not in ("0", header[1])
    types = _HEAP_TYPES if counts_freed else _HEAP_TYPES[2:]
    code_at = _LocationsByAddress(body[title.end() :])
    samples = []
    for number, line in enumerate(body[: title.start()].split("\n"), 2):
        if row := _HEAP_ROW.fullmatch(line):
            held, held_bytes, made, made_bytes = map(int, row.groups()[:4])
            values = (*_unsampled(made, made_bytes, period), *_unsampled(held, held_bytes, period))
            stack = [code_at[int(word, 16) - 1] for word in row[5].split() if word != "(nil)"]
            size = held_bytes // held if held else made_bytes // max(made, 1)
            samples.append(Sample(stack, values[-len(types) :], (("bytes", size),)))
        elif line.strip() and not line.startswith("#"):
            raise MalformedError(f"is damaged in line {number}", "give a whole heap profile")
    space = ValueType("space", "bytes")
    return Profile(types, len(types) - 1, space, period, time_ns, 0, code_at.mappings(), samples)


def _unsampled(count: int, size: int, period: int) -> tuple[int, int]:
    """A block's chance of being sampled grows with its size."""
    if period == 1 or not count or not size:
        return count, size
    chance = -math.expm1(-size / count / period)
    return int(count / chance), int(size / chance)


class _LocationsByAddress(dict[int, Location]):
    def __init__(self, maps: str) -> None:
        self._mappings = sorted(
            (
                Mapping(path.rstrip(), int(start, 16), int(end, 16), int(offset, 16), "")
                for start, end, offset, path in _CODE_MAPPING.findall(maps)
            ),
            key=lambda mapping: mapping.start,
        )
        if not self._mappings or not maps.endswith(("\n", "]")):  # as in [stack], which comes last
            raise MalformedError("is cut short in its memory map", "give the whole file")
        self._starts = [mapping.start for mapping in self._mappings]

    def mappings(self) -> list[Mapping]:
        return sorted(self._mappings, key=lambda mapping: bool(_LIBRARY.search(mapping.path)))

    def __missing__(self, address: int) -> Location:
        below = self._mappings[bisect_right(self._starts, address) - 1]
        mapping = below if below.start <= address < below.end else None
        location = self[address] = Location(nameless(mapping), mapping, max(address, 0))
        return location
