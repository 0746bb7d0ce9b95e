"""A program or a library that the user has named."""

from ebpfprof.arch import ARCHES, BY_ELF_MACHINE
from ebpfprof.arch.descriptor import Arch
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.errors import ProfilerError


def open_program(path: str, fd: int) -> tuple[Elf, Arch]:
    try:
        elf = Elf(fd)
    except BadFileError as error:
        raise ProfilerError(f"{path} is {error}: give a program or a shared library") from None
    arch = BY_ELF_MACHINE.get(elf.machine)
    if arch is None or arch.word_size != elf.word_size:
        known = ", ".join(arch.name for arch in ARCHES)
        raise ProfilerError(f"{path} is for another CPU: ebpfprof knows {known}")
    segments = elf.code_segments()
    if not any(segment.size for segment in segments):
        raise ProfilerError(f"{path} holds no code to load: give the linked program or library")
    if any(segment.offset + segment.size > elf.size for segment in segments):
        raise ProfilerError(f"{path} is cut short: copy it again")
    return elf, arch
