"""inlined.c, with its debug info in each of the forms that toolchains give it."""

import re
import shutil

from support.profiles import SourceFrame
from support.tools import CFLAGS, PROGRAMS, run

BUILD_ID = "abcdef0123456789"
ID_PATH = ".build-id/ab/cdef0123456789.debug"
OUTER_FRAMES = ("main", "outer", "leaf")


def _frame(name, source):
    lines = (PROGRAMS / source).read_text().splitlines()
    [start] = [n for n, line in enumerate(lines, 1) if re.match(rf"\w.* {name}\(", line)]
    [marked] = [n for n, line in enumerate(lines, 1) if f"/* in {name} */" in line]
    return SourceFrame(name, str(PROGRAMS / source), marked, start)


TRUTH = (
    *(_frame(name, "inlined.c") for name in ("main", "outer", "between", "leaf", "inner")),
    _frame("innermost", "inlined.h"),
)


def compiled(folder, *flags, compiler="gcc", build_id=f"0x{BUILD_ID}"):
    """Builds with relative names, as build systems do. The .dwo names are then relative too."""
    folder.mkdir(parents=True, exist_ok=True)
    flags = [*CFLAGS, "-g", *flags]
    run(compiler, *flags, "-c", PROGRAMS / "neighbour.c", PROGRAMS / "inlined.c", cwd=folder)
    objects = ("neighbour.o", "inlined.o", f"-Wl,--build-id={build_id}")
    run(compiler, *flags, *objects, "-o", "program", cwd=folder)
    return folder / "program"


def separate(program, debug_file, *options):
    """Moves the symbols and the DWARF out of the program."""
    debug_file.parent.mkdir(parents=True, exist_ok=True)
    run("objcopy", "--only-keep-debug", *options, program, debug_file)
    run("strip", program)
    return debug_file


def link(program, debug_file):
    separate(program, debug_file)
    run("objcopy", f"--add-gnu-debuglink={debug_file}", program)


def share(program, supplement, *options):
    """dwz moves what two files have in common into a third."""
    supplement.parent.mkdir(parents=True, exist_ok=True)
    twin = shutil.copy(program, program.with_name("twin"))
    run("dwz", "-m", supplement, *options, program, twin)
    assert b"innermost" not in program.read_bytes()


def pack(program, packer):
    run(packer, "-e", program, "-o", f"{program}.dwp", cwd=program.parent)
    for path in program.parent.glob("*.dwo"):
        path.unlink()


def embed_symbols(program, *exported):
    """MiniDebugInfo has only the symbols that .dynsym lacks."""
    mini = separate(program, program.with_name("mini"))
    run("objcopy", "--strip-debug", *(f"--strip-symbol={name}" for name in exported), mini)
    run("xz", mini)
    run("objcopy", f"--add-section=.gnu_debugdata={mini}.xz", program)


def drop_section_headers(path):
    content = bytearray(path.read_bytes())
    offset, count = (
        (slice(40, 48), slice(60, 64)) if content[4] == 2 else (slice(32, 36), slice(48, 52))
    )
    for field in (offset, count):
        content[field] = bytes(field.stop - field.start)
    path.write_bytes(content)


# Each builds in `folder`, and may put files in `debug`, which is given as --debug-dir.
FORMS = {}


def form(make):
    FORMS[make.__name__] = make


def _by_flags(name, *flags, compiler="gcc", packer=None):
    def make(folder, debug):
        program = compiled(folder, *flags, compiler=compiler)
        if packer:
            pack(program, packer)

    FORMS[name] = make


_by_flags("plain")
_by_flags("zlib", "-gz")
_by_flags("zlib_gnu", "-gz=zlib-gnu")
_by_flags("zstd", "-Wl,--compress-debug-sections=zstd")
_by_flags("dwo", "-gsplit-dwarf")
_by_flags("dwo_4", "-gsplit-dwarf", "-gdwarf-4")
_by_flags("dwp", "-gsplit-dwarf", "-ffunction-sections", compiler="clang", packer="llvm-dwp")
_by_flags("dwp_4", "-gsplit-dwarf", "-gdwarf-4", packer="dwp")


@form
def debuglink(folder, debug):
    link(compiled(folder), folder / ".debug/program.debug")


@form
def debuglink_by_crc(folder, debug):
    link(compiled(folder, build_id="none"), debug / "program.debug")


@form
def build_id_folder(folder, debug):
    separate(compiled(folder), debug / ID_PATH, "--compress-debug-sections=zstd")


@form
def unstripped_copy(folder, debug):
    program = compiled(folder)
    debug.mkdir()
    shutil.copy(program, debug / "under any name")
    run("strip", program)
    shutil.copy(program, debug / "a stripped one")


@form
def dwz(folder, debug):
    """As Debian has it, but unpacked somewhere else."""
    program = compiled(folder)
    share(program, debug / ".dwz/cpu/all.debug", "-M", "/usr/lib/debug/.dwz/cpu/all.debug")
    separate(program, debug / ID_PATH, "--compress-debug-sections")


@form
def dwz_5(folder, debug):
    share(compiled(folder), folder / "shared/all.sup", "--dwarf-5", "--relative")


@form
def dwo_moved(folder, debug):
    compiled(folder, "-gsplit-dwarf", compiler="clang")
    debug.mkdir()
    for path in folder.glob("*.dwo"):
        shutil.move(path, debug)


@form
def no_section_headers(folder, debug):
    program = compiled(folder)
    separate(program, debug / ID_PATH)
    drop_section_headers(program)
