"""Valid ELF files to mutate. Their bytes do not depend on where they are built."""

import io
from functools import cache

from elftools.elf.elffile import ELFFile

from ebpfprof.arch import ARCHES, BY_ELF_MACHINE
from fuzz.mutations import word

from support.probing import COMPILERS
from support.tools import PROGRAMS, REPOSITORY, assemble, run

CPUS = {arch.name: arch for arch in ARCHES}
FLAGS = ("-O2", "-g", "-fPIC", "-fasynchronous-unwind-tables", f"-ffile-prefix-map={REPOSITORY}=")
LINKING = ("-shared", "-Wl,--build-id=0xabcd,-z,max-page-size=4096")
_SHF_COMPRESSED = 0x800


class ElfProgram:
    """An ELF file and its layout. Addresses here are file offsets."""

    def __init__(self, path):
        self.path, self.data = path, path.read_bytes()
        elf = ELFFile(io.BytesIO(self.data))
        self.arch = BY_ELF_MACHINE[int.from_bytes(self.data[18:20], "little")]
        self.sections = {s.name: (s["sh_offset"], s["sh_size"]) for s in elf.iter_sections()}
        self.section_headers = {
            section.name: (elf["e_shoff"] + index * elf["e_shentsize"], elf["e_shentsize"])
            for index, section in enumerate(elf.iter_sections())
        }
        self.segment_headers = [
            (elf["e_phoff"] + index * elf["e_phentsize"], elf["e_phentsize"])
            for index in range(elf["e_phnum"])
        ]
        self.code = [range(start, start + size) for start, size in self.spans(".text", ".plt")]

    def spans(self, *prefixes):
        return [span for name, span in self.sections.items() if name.startswith(prefixes)]

    def content(self, name):
        start, size = self.sections[name]
        return self.data[start : start + size]

    def with_section(self, name, content, is_compressed=False):
        """Returns the file with the content appended, and the section's header pointing at it."""
        data, size = bytearray(self.data + content), self.arch.word_size
        fields = (_SHF_COMPRESSED * is_compressed, 0, len(self.data), len(content))
        flags = self.section_headers[name][0] + 8
        data[flags : flags + 4 * size] = b"".join(word(field, size) for field in fields)
        return bytes(data)

    def read(self, offset, size):
        return self.data[offset : offset + size] if offset >= 0 else b""

    def code_address(self, rng):
        """A random address in the code."""
        [code] = rng.choices(self.code, [len(code) ** 0.5 for code in self.code])
        code_address = rng.choice(code)
        return (
            code_address
            if self.arch.return_register == self.arch.pc
            else code_address & ~rng.choice((1, 3))
        )

    def return_address(self, rng):
        """A random address that follows a call, if one is near. It includes the Thumb bit."""
        code_address = self.code_address(rng) | self.arch.instruction_set_mask
        near = range(
            code_address, code_address + 60, 1 if self.arch.return_register == self.arch.pc else 2
        )
        return next((at for at in near if self.arch.follows_call(self.read, at)), code_address)


def compile_in(folder, compiler, *arguments):
    folder.mkdir(exist_ok=True)
    run(compiler, *FLAGS, f"-ffile-prefix-map={folder}=.", *LINKING, *arguments, cwd=folder)


@cache
def shapes(scratch, cpu):
    """Functions with every kind of frame."""
    source = REPOSITORY / "tests/oracle/programs/shapes.c"
    compile_in(scratch, COMPILERS[cpu], "-g1", "-funwind-tables", source, "-o", f"shapes-{cpu}")
    return ElfProgram(scratch / f"shapes-{cpu}")


@cache
def assembled(scratch, name, source, cpu="x86_64"):
    (scratch / name).parent.mkdir(exist_ok=True)
    return ElfProgram(assemble(source, scratch / name, *LINKING, compiler=COMPILERS[cpu]))


@cache
def go_program(scratch):
    environment = {"GOCACHE": str(scratch / "go"), "GOPATH": str(scratch), "CGO_ENABLED": "0"}
    flags = ("-trimpath", "-ldflags=-s -w", "-o", scratch / "chain")
    run("go", "build", *flags, PROGRAMS / "chain.go", env=environment)
    return ElfProgram(scratch / "chain")
