"""Recognizes a file's code that a process has copied to anonymous memory at the same address.

Programs do that to run on huge pages. The memory is compared with the file, because a JIT can
also get the address of a library that has been unloaded.
"""

from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.events import Mapped
from ebpfprof.process.space import AddressSpace, CodeMapping
from ebpfprof.runtimes.context import RuntimeContext

_PAGE_BYTES = 4096
_COMPARED_PAGES = 16


def restore_moved_text(context: RuntimeContext, space: AddressSpace, mapping: CodeMapping) -> bool:
    """If `mapping` has the code that it has replaced, gives its addresses back to that file."""
    file = mapping.replaced
    if file is None:
        return False
    elf = space.image_of(CodeMapping(file, file.start, file.end)).elf
    if elf is None:
        return False
    # /proc does not show the offset of text that was moved before the recording.
    first_pages = [segment.offset & -_PAGE_BYTES for segment in elf.code_segments()]
    for offset in dict.fromkeys([file.file_offset, *first_pages[:2]]):
        origin = file._replace(file_offset=offset)
        start, end = max(int(mapping.start), file.start), min(int(mapping.end), file.end)
        if _has_code_of(context, space.pid, elf, origin, range(start, end)):
            space.put(CodeMapping(origin, start, end))
            return True
    return False


def _has_code_of(context: RuntimeContext, pid: int, elf: Elf, origin: Mapped, span: range) -> bool:
    to_offset, has_code = origin.file_offset - origin.start, False
    for segment in elf.code_segments():
        start = max(span.start, segment.offset - to_offset)
        end = min(span.stop, segment.offset + segment.size - to_offset)
        stride = max(_PAGE_BYTES, (end - start) // _COMPARED_PAGES)
        for address in range(start, end, stride):
            size = min(_PAGE_BYTES, end - address)
            try:
                expected = elf.read_at(address + to_offset - segment.offset + segment.address, size)
            except BadFileError:
                return False
            if context.read(pid, address, size) != expected:
                return False
            has_code |= len(set(expected)) > 1
    return has_code
