"""Unwinding on every CPU: through valid code, random tables and random instructions."""

import re

from ebpfprof.unwind.outcome import METHODS
from fuzz.entries import recording, started
from fuzz.mutations import leb128, number, overwrite_fields, word
from fuzz.programs import CPUS, ElfProgram, assembled, shapes
from fuzz.samples import samples_in

from support.probing import COMPILERS
from support.synthetic import Process
from support.tools import system_library

_ROOM = 96  # for each function's call frame instructions
_FILLER = 0xEE
_SITE_BYTES = 4
_BLANK_FUNCTIONS = f"""
    .text; .rept 4
    .cfi_startproc; .cfi_escape {",".join([str(_FILLER)] * _ROOM)}; .fill 16, 1, 0; .cfi_endproc
    .endr
"""
# The operands of each opcode: a register, a number, a block, or so many bytes.
_CFI = {
    0x00: "",
    0x01: "4",
    0x02: "1",
    0x03: "2",
    0x04: "4",
    0x05: "rn",
    0x06: "r",
    0x07: "r",
    0x08: "r",
    0x09: "rr",
    0x0A: "",
    0x0B: "",
    0x0C: "rn",
    0x0D: "r",
    0x0E: "n",
    0x0F: "b",
    0x10: "rb",
    0x11: "rn",
    0x12: "rn",
    0x13: "n",
    0x14: "rn",
    0x15: "rn",
    0x16: "rb",
    0x2D: "",
    0x2E: "n",
    0x2F: "rn",
    0x41: "",
    0x44: "",
    0x86: "n",
    0xC6: "",
}
_PUSHES = {0x03: "w", 0x08: "1", 0x0B: "2", 0x0D: "4", 0x0E: "8", 0x0F: "8", 0x10: "n", 0x11: "n"}
_PUSHES |= {0x30: "", 0x38: "", 0x55: "", 0x77: "n", 0x90: "r", 0x92: "rn"}
_OPERATIONS = dict.fromkeys([0x06, *range(0x12, 0x2F), 0x96], "")
_OPERATIONS |= {0x15: "1", 0x23: "n", 0x28: "j", 0x2F: "j", 0x94: "1"}


def walk(scratch):
    """A C library has signal frames, clone and assembly. Any method may be off."""
    libraries = [ElfProgram(system_library("libc.so.6", COMPILERS[cpu])) for cpu in CPUS]
    programs = libraries + [shapes(scratch, cpu) for cpu in CPUS]

    def attempt(rng):
        program = rng.choice(programs)
        process = Process(
            program.path, program.arch, [each for each in METHODS if rng.random() < 0.8]
        )
        samples = samples_in(rng, program, 20)
        walks = [process.unwinder.walk(sample, process.space) for sample in samples]
        process.images.close()
        return "a chain" * any(len(each.sites) >= 3 * _SITE_BYTES for each in walks)

    return attempt


def cfi(scratch):
    def instructions(rng, arch):
        return b"".join(_instruction(rng, arch, _CFI) for _ in range(rng.randrange(8)))

    return _with_tables(scratch, instructions)


def expressions(scratch):
    def instructions(rng, arch):
        forms = {opcode: operands for opcode, operands in _CFI.items() if "b" in operands}
        return b"".join(_instruction(rng, arch, forms) for _ in range(rng.randrange(1, 3)))

    return _with_tables(scratch, instructions)


def instructions(scratch):
    """Without tables, the code is analyzed."""
    programs = [shapes(scratch, cpu) for cpu in CPUS]

    def attempt(rng):
        program, path = rng.choice(programs), scratch / "damaged"
        times = rng.choice((30, 300, 1000))
        path.write_bytes(overwrite_fields(rng, program.data, program.spans(".text", ".plt"), times))
        methods = ("code", "fp", rng.choice(("code", "code", "dwarf", "ehabi")))
        return recording([*started(path), *samples_in(rng, program)], methods)

    return attempt


def _with_tables(scratch, instructions):
    programs = [assembled(scratch, f"blank-{cpu}", _BLANK_FUNCTIONS, cpu) for cpu in CPUS]

    def attempt(rng):
        program, path = rng.choice(programs), scratch / "damaged"
        arch, size = program.arch, program.arch.word_size

        def entry(_):
            frame = b"\x0c" + leb128(arch.sp) + leb128(2 * size)
            frame += b"\x05" + leb128(arch.return_register) + b"\x01"
            return (frame + instructions(rng, arch)).ljust(_ROOM, b"\0")[:_ROOM]

        path.write_bytes(re.sub(bytes([_FILLER]) * _ROOM, entry, program.data))
        return recording([*started(path), *samples_in(rng, program, 4)], ["dwarf"])

    return attempt


def _instruction(rng, arch, forms):
    opcode = rng.choice(list(forms))
    return bytes([opcode]) + b"".join(_operand(rng, arch, form) for form in forms[opcode])


def _operand(rng, arch, form):
    is_wild = rng.random() < 0.25
    match form:
        case "r":
            usual = (arch.sp, arch.pc, arch.return_register, rng.randrange(arch.register_count))
            return leb128(number(rng) if is_wild else rng.choice(usual))
        case "n":
            return leb128(number(rng) if is_wild else rng.choice((0, 1, 2, 8, 16)))
        case "j":
            return word(rng.randrange(-8, 4), 2)
        case "b":
            kinds = [_PUSHES] * 2 + rng.choices((_PUSHES, _OPERATIONS), (1, 2), k=rng.randrange(4))
            block = b"".join(_instruction(rng, arch, forms) for forms in kinds)
            return leb128(len(block)) + block
    return word(number(rng), arch.word_size if form == "w" else int(form))
