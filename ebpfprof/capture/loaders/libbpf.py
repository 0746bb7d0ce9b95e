"""Loads the object that was built with the package, through the system's libbpf."""

import ctypes
import os
from array import array
from ctypes import c_char_p, c_int, c_size_t, c_void_p

from ebpfprof.arch import host_arch
from ebpfprof.capture.loaders import BPF_DIR, LoaderError, Source
from ebpfprof.capture.settings import Settings

LIBRARY = "libbpf.so.1"

_SIGNATURES = {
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


def load(source: Source, maps: dict[str, int], settings: Settings) -> dict[str, int]:
    libbpf = _open_library()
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
            n: libbpf.bpf_object__find_program_by_name(handle, n.encode()) for n in source.programs
        }
        for program in programs.values() if source.attach_type else ():
            _check(libbpf.bpf_program__set_expected_attach_type(program, source.attach_type))
        _check(libbpf.bpf_object__load(handle))
        return {name: os.dup(libbpf.bpf_program__fd(program)) for name, program in programs.items()}
    finally:
        libbpf.bpf_object__close(handle)


def _open_library() -> ctypes.CDLL:
    try:
        libbpf = ctypes.CDLL(LIBRARY)
    except OSError:
        raise LoaderError(f"{LIBRARY} is missing; install libbpf1 (or libbpf)") from None
    for name, (result, arguments) in _SIGNATURES.items():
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
