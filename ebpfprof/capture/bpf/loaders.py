"""Loads a source file of bpf/ into the kernel, with libbpf or with bcc."""

import ctypes
import os
import sys
from array import array
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

from ebpfprof.arch import host_arch
from ebpfprof.capture.bpf.kernel_layout import KernelLayout
from ebpfprof.capture.options import LOADERS
from ebpfprof.errors import ProfilerError

# The build puts the C source and an object for each CPU here.
BPF_DIR = os.path.join(os.path.dirname(os.path.dirname(__file__)), "bpf_files")
LIBBPF = "libbpf.so.1"
BCC_INTERPRETERS = ("/usr/bin/python3", sys.executable)
OWN_SETTINGS = 8

_BCC_IS_MISSING = 3  # an exit status of bpf/bcc/compile.py
_LIBBPF_SIGNATURES = {
    "libbpf_set_print": (c_void_p, [c_void_p]),
    "bpf_object__open_file": (c_void_p, [c_char_p, c_void_p]),
    "bpf_object__find_map_by_name": (c_void_p, [c_void_p, c_char_p]),
    "bpf_object__find_program_by_name": (c_void_p, [c_void_p, c_char_p]),
    "bpf_object__load": (c_int, [c_void_p]),
    "bpf_object__close": (None, [c_void_p]),
    "bpf_map__reuse_fd": (c_int, [c_void_p, c_int]),
    "bpf_map__set_initial_value": (c_int, [c_void_p, c_char_p, c_size_t]),
    "bpf_program__set_expected_attach_type": (c_int, [c_void_p, c_int]),
    "bpf_program__fd": (c_int, [c_void_p]),
}


class BpfSource(NamedTuple):
    """A C file in bpf/, and the programs to take from it."""

    name: str
    programs: dict[str, int]  # program types, by function name
    attach_type: int = 0  # for programs whose attach type must be given at load time


class BpfSettings(NamedTuple):
    """Load-time constants: `struct settings` of bpf/records.h."""

    stack_limit: int
    ring_bytes: int = 0
    pace_ns: int = 0
    scope: int = 0
    has_cgroups: bool = False
    is_clock: bool = False
    own: tuple[int, ...] = ()  # each source file defines their meaning
    layout: KernelLayout = KernelLayout()

    def values(self) -> list[int]:
        unused = [0] * (OWN_SETTINGS - len(self.own))
        return [*map(int, (*self[:-2], *self.own)), *unused, *self.layout]


class LoaderError(Exception):
    """One loader has failed. The other may still work."""


def load(
    choice: str, source: BpfSource, maps: dict[str, int], settings: BpfSettings
) -> tuple[str, dict[str, int]]:
    """Returns the loader that was used, and program descriptors that the caller must close."""
    _refuse_stale_objects()
    loaders = {"libbpf": load_with_libbpf, "bcc": load_with_bcc}
    failures = []
    for name in LOADERS if choice == "auto" else (choice,):
        try:
            return name, loaders[name](source, maps, settings)
        except LoaderError as error:
            failures.append(f"{name}: {error}")
    raise ProfilerError(f"cannot load the BPF programs. {'. '.join(failures)}")


def _refuse_stale_objects() -> None:
    """In a checkout, compares the BPF source with the copy that the objects were built from."""
    checkout = os.path.normpath(os.path.join(BPF_DIR, "../../.."))
    if not os.path.exists(os.path.join(checkout, "scripts/build-bpf")):
        return
    from filecmp import cmp  # noqa: PLC0415 - an installed package has no need of these
    from glob import glob  # noqa: PLC0415

    sources = glob("bpf/**/*.[ch]", root_dir=checkout, recursive=True)
    for name in [*sources, f"arch/{host_arch().name}/registers.h"]:
        copy = os.path.join(BPF_DIR, name.partition("/")[2])
        if not (os.path.exists(copy) and cmp(os.path.join(checkout, name), copy, shallow=False)):
            raise ProfilerError(
                f"the BPF objects do not match {name}: run {checkout}/scripts/build-bpf"
            )


def load_with_libbpf(
    source: BpfSource, maps: dict[str, int], settings: BpfSettings
) -> dict[str, int]:
    """Loads the object that was built with the package."""
    libbpf = _open_libbpf()
    path = os.path.join(BPF_DIR, host_arch().name, f"{source.name}.o")
    handle = libbpf.bpf_object__open_file(os.fsencode(path), None)
    if not handle:
        raise LoaderError(f"{path} is missing or damaged; reinstall ebpfprof")
    try:
        for name, fd in maps.items():
            if placeholder := libbpf.bpf_object__find_map_by_name(handle, name.encode()):
                _check(libbpf.bpf_map__reuse_fd(placeholder, fd))
        constants = libbpf.bpf_object__find_map_by_name(handle, b".rodata")
        values = array("I", settings.values()).tobytes()
        _check(libbpf.bpf_map__set_initial_value(constants, values, len(values)))
        programs = {
            name: libbpf.bpf_object__find_program_by_name(handle, name.encode())
            for name in source.programs
        }
        if source.attach_type:
            for program in programs.values():
                _check(libbpf.bpf_program__set_expected_attach_type(program, source.attach_type))
        _check(libbpf.bpf_object__load(handle))
        return {name: os.dup(libbpf.bpf_program__fd(program)) for name, program in programs.items()}
    finally:
        libbpf.bpf_object__close(handle)


def _open_libbpf() -> ctypes.CDLL:
    try:
        libbpf = ctypes.CDLL(LIBBPF)
    except OSError:
        raise LoaderError(f"{LIBBPF} is missing; install libbpf1 (or libbpf)") from None
    for name, (result, arguments) in _LIBBPF_SIGNATURES.items():
        function = getattr(libbpf, name)
        function.restype, function.argtypes = result, arguments
    if not os.environ.get("EBPFPROF_DEBUG"):
        libbpf.libbpf_set_print(None)
    return libbpf


def _check(result: int) -> None:
    if result < 0:
        raise LoaderError(
            f"the kernel refused the object ({os.strerror(-result)}); EBPFPROF_DEBUG=1 shows why"
        )


def load_with_bcc(source: BpfSource, maps: dict[str, int], settings: BpfSettings) -> dict[str, int]:
    """Compiles the C source on this host, and loads the result."""
    from ebpfprof.capture.bpf.linking import load_linked  # noqa: PLC0415 - most hosts have libbpf

    compiled = _compile_with_bcc(source, maps, settings)
    functions = {int(key): bytes.fromhex(code) for key, code in compiled.items() if key.isdigit()}
    programs: dict[str, int] = {}
    try:
        for name, kind in source.programs.items():
            code = bytes.fromhex(compiled[name])
            programs[name] = load_linked(name, kind, code, functions, source.attach_type)
    except OSError as error:
        for fd in programs.values():
            os.close(fd)
        raise LoaderError(f"the kernel refused the compiled code ({error.strerror})") from None
    return programs


def _compile_with_bcc(
    source: BpfSource, maps: dict[str, int], settings: BpfSettings
) -> dict[str, str]:
    """Returns the instructions of each program and function, in hex.

    bcc runs in a child under the system's Python, because a virtual environment does not see the
    distribution's package. That also frees LLVM's memory when the child exits.
    """
    import json  # noqa: PLC0415 - slow to import, and most hosts have libbpf
    import subprocess  # noqa: PLC0415

    arguments = [
        os.path.join(BPF_DIR, "bcc", "compile.py"),
        os.path.join(BPF_DIR, f"{source.name}.c"),
        ",".join(source.programs),
        f"-I{BPF_DIR}",
        f"-I{os.path.join(BPF_DIR, host_arch().name)}",
        "-DLOADER_BCC",
        f"-DSETTING_VALUES={','.join(map(str, settings.values()))}",
        *(f"-DMAP_FD_{name}={fd}" for name, fd in maps.items()),
    ]
    for interpreter in filter(os.path.exists, BCC_INTERPRETERS):
        child = subprocess.run(
            [interpreter, "-I", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if child.returncode == 0:
            compiled: dict[str, str] = json.loads(child.stdout)
            return compiled
        if child.returncode != _BCC_IS_MISSING:
            lines = child.stderr.decode(errors="backslashreplace").splitlines() or ["no message"]
            cause = next((line for line in lines if "error:" in line), lines[-1])
            raise LoaderError(f"compiling failed ({cause}); try --loader libbpf")
    raise LoaderError("it is missing; install the distribution's python3-bpfcc (or python3-bcc)")
