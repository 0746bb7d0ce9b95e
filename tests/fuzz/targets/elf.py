"""The parts of an ELF file, as a recording, `check`, the API and probing read them."""

import os
import random
from contextlib import suppress
from unittest.mock import patch

from ebpfprof import ProfilerError, Unwinder
from ebpfprof.binary.elf import BadFileError
from ebpfprof.events import SECTION_GOROUTINE, Section
from ebpfprof.uprobes.planning.sites import probe_sites_of
from fuzz.entries import command, recording, started
from fuzz.mutations import number, overwrite_fields, word
from fuzz.programs import CPUS, go_program, shapes
from fuzz.samples import addresses_in, sample, samples_in

from support.probing import functions_of
from support.synthetic import BASE, SP

_FRAME_TABLES = (".eh_frame", ".debug_frame", ".ARM.ex")
_SYMBOLS = (".sym", ".str", ".dyn", ".rel", ".gnu.hash", ".hash", ".plt", ".got", ".note")
# Some runtimes are detected by the file's name.
_NAMES = ("damaged",) * 4 + ("python3", "node", "libjvm.so", "libcoreclr.so")
_HOLE_BYTES = 1 << 33
_GO_START = 0x400000  # the link address of the file's first byte
_STACK_SWITCHES = "systemstack mcall morestack asmcgocall cgocallback asyncPreempt clone schedule"


def frame_tables(scratch):
    return _recorded(scratch, CPUS, lambda program: program.spans(*_FRAME_TABLES))


def ehabi(scratch):
    return _recorded(scratch, ["arm"], lambda program: program.spans(".ARM.ex"), ("ehabi", "code"))


def headers(scratch):
    return _recorded(scratch, CPUS, _headers, ("dwarf", "ehabi", "fp"))


def symbols(scratch):
    programs = [shapes(scratch, cpu) for cpu in CPUS]

    def attempt(rng):
        program, path = rng.choice(programs), scratch / rng.choice(_NAMES)
        data = bytearray(overwrite_fields(rng, program.data, program.spans(*_SYMBOLS), 40))
        if rng.random() < 0.4:  # without section headers, the loader's own tables are read
            start, size = program.section_headers[""]
            del data[start + size :]
        path.write_bytes(data)
        return recording([*started(path), *samples_in(rng, program)], ["fp"])

    return attempt


def holes(scratch):
    """A file of gigabytes that takes no room on disk, and a table that claims much of it."""
    programs = [shapes(scratch, cpu) for cpu in CPUS]

    def attempt(rng):
        program, path = rng.choice(programs), scratch / rng.choice(_NAMES)
        data, size = bytearray(program.data), program.arch.word_size
        sizes = [start + 4 * size for start, _ in program.segment_headers]
        sizes += [start + 8 + 3 * size for start, _ in program.section_headers.values()]
        start, length = program.sections[".dynamic"]
        sizes += range(start + size, start + length, 2 * size)
        for at in rng.sample(sizes, len(sizes) // 4):
            data[at : at + size] = word(rng.choice((1 << 27, (1 << 30) - 64, 3 << 30)), size)
        path.write_bytes(data)
        os.truncate(path, _HOLE_BYTES)
        return recording([*started(path), *samples_in(rng, program)])

    return attempt


def pclntab(scratch):
    """The table is large, so only the parts that an intact run reads are damaged."""
    program, rng = go_program(scratch), random.Random(0)
    with functions_of(program.path) as functions:
        switches = functions.matching([f"runtime.{name}" for name in _STACK_SWITCHES.split()])
    addresses = addresses_in(rng, program, 20)
    addresses += [BASE + rng.randrange(f.start, f.end) - _GO_START for f in switches * 2]

    def events(rng, path, count):
        def goroutine():
            fields = (number(rng), SP + 8 * rng.randrange(96), rng.choice(addresses))
            return Section(
                SECTION_GOROUTINE, b"".join(map(word, rng.choices(fields, (1, 3, 1), k=7)))
            )

        samples = [sample(rng, program.arch, addresses, [goroutine()]) for _ in range(count)]
        return [*started(path), *samples]

    with patch("os.pread", wraps=os.pread) as pread:
        recording(events(rng, program.path, 100), ["go"])
    spans = sorted({(call.args[2], min(call.args[1], 64)) for call in pread.call_args_list})

    def attempt(rng):
        path, where = scratch / "damaged", rng.choice([spans] * 4 + [program.spans(".gopclntab")])
        path.write_bytes(overwrite_fields(rng, program.data, where, rng.choice((1, 10, 60))))
        return recording(events(rng, path, 12), ["go", "fp"])

    return attempt


def check(scratch):
    damage = _anywhere(scratch)
    return lambda rng: command("check", damage(rng)[1], "--limit", 4)


def api(scratch):
    """The API symbolizes with an index of the symbols, as the agent does."""
    damage = _anywhere(scratch)

    def attempt(rng):
        program, path = damage(rng)
        [taken], arch = samples_in(rng, program, 1), program.arch
        registers = dict(enumerate(memoryview(taken.registers).cast("q")[: arch.register_count]))
        with suppress(ProfilerError), Unwinder({path: BASE}) as unwinder:
            return unwinder.unwind(registers, taken.stack[-1].data)

    return attempt


def probe_sites(scratch):
    damage = _anywhere(scratch)

    def attempt(rng):
        with suppress(BadFileError), functions_of(damage(rng)[1]) as functions:
            found = functions.matching(["*"])
            found += functions.named(["main"]).get("main", [])
            return [
                probe_sites_of(each, functions) for each in rng.sample(found, min(len(found), 12))
            ]

    return attempt


def _headers(program):
    return [(16, 48)] * 8 + program.segment_headers * 2 + [*program.section_headers.values()]


def _recorded(scratch, cpus, spans_of, methods=("dwarf", "fp")):
    programs = [shapes(scratch, cpu) for cpu in cpus]

    def attempt(rng):
        program, path = rng.choice(programs), scratch / rng.choice(_NAMES)
        path.write_bytes(overwrite_fields(rng, program.data, spans_of(program)))
        return recording([*started(path), *samples_in(rng, program)], methods)

    return attempt


def _anywhere(scratch):
    programs = [shapes(scratch, cpu) for cpu in CPUS]

    def damage(rng):
        program, path = rng.choice(programs), scratch / "damaged"
        parts = [program.spans(*names) for names in (_FRAME_TABLES, _SYMBOLS, [".text"])]
        spans = rng.choice([_headers(program), *parts])
        path.write_bytes(overwrite_fields(rng, program.data, spans, rng.choice((2, 10, 100))))
        return program, path

    return damage
