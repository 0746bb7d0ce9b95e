"""Checks of the parts that an install can lack.

Each check does its own imports, so that one damaged module fails only that check.
"""

# ruff: noqa: PLC0415

import gzip
import os
from importlib import import_module

from ebpfprof.doctor.checks import CheckFailedError

_CPUS_WITH_WHEELS = ("x86_64", "aarch64")


def compiled() -> str:
    from ebpfprof.session.statistics import is_compiled

    if is_compiled():
        return "the hot modules are compiled"
    if os.uname().machine in _CPUS_WITH_WHEELS:
        cure = "install gcc and python3-dev, then reinstall ebpfprof without -e or EBPFPROF_PURE"
    else:
        cure = "none on this CPU; record with --raw, and replay on x86_64 or arm64"
    raise CheckFailedError("the hot modules run as plain Python", cure)


def capstone() -> str:
    try:
        from ebpfprof.arch.instructions import libcapstone

        decoded = libcapstone.Engine(libcapstone.X86, libcapstone.MODE_64).first_in(b"\xc3", 0)
    except ImportError as error:
        raise CheckFailedError(str(error), "pip install 'capstone>=5,<6'") from None
    if decoded != (1, "ret", ""):
        raise CheckFailedError("it misreads an instruction", "pip install 'capstone>=5,<6'")
    return "it decoded an instruction"


def demangler() -> str:
    from ebpfprof.symbolize.demangle import demangle

    if demangle("_ZN3one3twoEv") != "one::two":
        raise CheckFailedError("pycxxfilt cannot be imported", "pip install pycxxfilt")
    return "demangled a name"


def zstd() -> str:
    from ebpfprof.binary.compression import ZSTD_MODULE

    try:
        library = import_module(ZSTD_MODULE)
    except ImportError:
        cure = "pip install backports.zstd; from Python 3.14 on, use a build that has zstd"
        raise CheckFailedError(f"{ZSTD_MODULE} cannot be imported", cure) from None
    library.decompress(library.compress(b"trial"))
    return f"{ZSTD_MODULE} decompressed a frame"


def pprof() -> str:
    from ebpfprof.profile import model
    from ebpfprof.profile.pprof import encode
    from ebpfprof.profile.readers.pprof_reader import decode

    kind = model.ValueType("samples", "count")
    empty = model.Profile((kind,), 0, kind, 1, 0, 0, [], [])
    decode(gzip.decompress(b"".join(encode(empty))))
    return f"protobuf {import_module('google.protobuf').__version__} read a profile"
