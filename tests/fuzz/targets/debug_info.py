"""DWARF in its several files, compressed sections, and mangled names."""

import lzma
import shutil
import zlib
from importlib import import_module

from ebpfprof.binary.compression import ZSTD_MODULE
from ebpfprof.symbolize.demangle import demangle_all
from ebpfprof.uprobes.planning import patterns
from ebpfprof.uprobes.planning.calls import CallPlanner, TraceSelection
from ebpfprof.uprobes.planning.patterns import Signature
from fuzz.entries import recording, started
from fuzz.mutations import mutate_bytes, mutate_text, overwrite_fields, word
from fuzz.programs import ElfProgram, compile_in, shapes
from fuzz.samples import samples_in

from support.debug_forms import link, pack, share
from support.probing import functions_of
from support.tools import PROGRAMS, run

_C = (PROGRAMS / "neighbour.c", PROGRAMS / "inlined.c")
# By name: the compiler, its arguments, and the files that are damaged.
_FORMS = {
    "5": ("gcc", _C, ["program"]),
    "3": ("i686-linux-gnu-gcc", ("-gdwarf-3", *_C), ["program"]),
    "64-bit": ("gcc", ("-gdwarf-4", "-gdwarf64", *_C), ["program"]),
    "c++": ("clang", (PROGRAMS / "inlined.cc",), ["program"]),
    "dwo": ("gcc", ("-gsplit-dwarf", "-gdwarf-4", *_C), ["program", "program-inlined.dwo"]),
    "dwp": ("clang", ("-gsplit-dwarf", "-ffunction-sections", *_C), ["program", "program.dwp"]),
    "link": ("gcc", _C, ["program", "program.debug"]),
    "dwz": ("gcc", _C, ["program", "all.sup"]),
}
_SECTIONS = (".debug", ".gnu_debug")
_MANGLED = (
    b"_ZN4shop4CartIiE5totalERKSt6vectorIS1_SaIS1_EE.cold",
    b"_ZZ4mainENKUlT_E_clIJidEEEDaDpS_",
    b"_ZThn8_N1AlsEi",
    b"_ZN4core3ptr28drop_in_place$LT$$u5b$T..U$GT$17h0123456789abcdefE",
    b"_RINvCs1234_5crate3fooNtB2_3BarEB2_",
)


def dwarf(scratch):
    def record(rng, program):
        events = [*started(program.path), *samples_in(rng, program)]
        return recording(events, ["dwarf"], debug_dirs=[str(program.path.parent)])

    return _damaged_dwarf(scratch / "dwarf", record)


def traced_copies(scratch):
    def plan(rng, program):
        pattern = patterns.parse_pattern(rng.choice(("*", "*er", "leaf", "mid*")))
        planner = CallPlanner(TraceSelection([pattern], [Signature("*", ("int", "str"))]), print)
        with functions_of(program.path, program.path.parent) as functions:
            planner.plan(functions, "")
        return planner.matches.faults

    return _damaged_dwarf(scratch / "copies", plan)


def _damaged_dwarf(stem, use):
    pairs = []
    for name, (compiler, arguments, files) in _FORMS.items():
        folder = stem.with_name(f"{stem.name}-{name}")
        compile_in(folder, compiler, *arguments, "-o", "program")
        if name == "dwp":
            pack(folder / "program", "llvm-dwp")
        if name == "link":
            link(folder / "program", folder / "program.debug")
        if name == "dwz":
            share(folder / "program", folder / "all.sup", "--dwarf-5", "--relative")
        pairs += [(ElfProgram(folder / "program"), ElfProgram(folder / file)) for file in files]

    def attempt(rng):
        program, damaged = rng.choice(pairs)
        names = [name for name in damaged.sections if name.startswith(_SECTIONS)]
        name = rng.choice(names + [n for n in names if n[7:11] in ("info", "line", "abbr")])
        if rng.random() < 0.7:
            data = damaged.with_section(name, mutate_bytes(rng, damaged.content(name)))
        else:
            data = overwrite_fields(rng, damaged.data, damaged.spans(*_SECTIONS))
        try:
            damaged.path.write_bytes(data)
            return use(rng, program)
        finally:
            damaged.path.write_bytes(damaged.data)

    return attempt


def compression(scratch):
    """The content is damaged too, since a crafted file can have a valid checksum."""
    zstd, plain = import_module(ZSTD_MODULE), [shapes(scratch, cpu) for cpu in ("x86_64", "arm")]
    path = shutil.copy(plain[0].path, scratch / "mini")
    run("objcopy", "--strip-all", "--add-section=.gnu_debugdata=/dev/null", path)
    stripped = ElfProgram(path)

    def compressed(rng, program, name):
        content, size = program.content(name), program.arch.word_size
        content = rng.choice((content, mutate_bytes(rng, content)))
        method, compress = rng.choice(((1, zlib.compress), (2, zstd.compress)))
        return word(method, size) + word(len(content), size) + word(1, size) + compress(content)

    def attempt(rng):
        program, path = rng.choice([*plain, stripped]), scratch / "damaged"
        if program is stripped:
            name = ".gnu_debugdata"
            content = lzma.compress(overwrite_fields(rng, plain[0].data), preset=0)
        else:
            name = rng.choice([name for name in program.sections if name.startswith(".debug")])
            content = compressed(rng, program, name)
        content = mutate_bytes(rng, content) if rng.random() < 0.7 else content
        path.write_bytes(program.with_section(name, content, program is not stripped))
        return recording([*started(path), *samples_in(rng, program, 3)], ["dwarf"])

    return attempt


def demangling(scratch):
    def attempt(rng):
        symbol = rng.choice(_MANGLED)
        symbol = symbol[:2] + rng.choice((mutate_bytes, mutate_text))(rng, symbol[2:])
        return demangle_all([symbol.partition(b"\0")[0].decode(errors="backslashreplace")])

    return attempt
