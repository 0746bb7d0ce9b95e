"""capstone's C library, called directly.

Importing its Python package would take 80 ms and 5 MB, for the operands of twenty CPUs.
"""

import ctypes
import os
from contextlib import suppress
from ctypes import POINTER, byref, c_char, c_char_p, c_int, c_size_t, c_uint16, c_uint64, c_void_p
from importlib.util import find_spec

ARM, ARM64, X86, RISCV = 0, 1, 3, 15
MODE_ARM, MODE_32, MODE_64, MODE_THUMB = 0, 1 << 2, 1 << 3, 1 << 4
MODE_RISCV64, MODE_RISCVC = 1 << 1, 1 << 2

_MAJOR_VERSION = 5


class _Instruction(ctypes.Structure):
    _fields_ = (
        ("id", c_int),
        ("address", c_uint64),
        ("size", c_uint16),
        ("bytes", c_char * 24),
        ("mnemonic", c_char * 32),
        ("operands", c_char * 160),
    )


def _open_library() -> ctypes.PyDLL:
    """The package's library, or the system's. PyDLL keeps the GIL: handles are not thread-safe."""
    package = find_spec("capstone")
    folders = (package and package.submodule_search_locations) or []
    own = [os.path.join(folder, "lib", "libcapstone.so") for folder in folders]
    for path in (*own, f"libcapstone.so.{_MAJOR_VERSION}"):
        with suppress(OSError):
            library = ctypes.PyDLL(path)
            if library.cs_version(None, None) >> 8 == _MAJOR_VERSION:
                return library
    raise ImportError(f"capstone {_MAJOR_VERSION} is not installed")


_library = _open_library()
_library.cs_free.argtypes = (c_void_p, c_size_t)
_library.cs_disasm.argtypes = (c_size_t, c_char_p, c_size_t, c_uint64, c_size_t, c_void_p)
_library.cs_disasm.restype = c_size_t


class Engine:
    def __init__(self, arch: int, mode: int) -> None:
        self._handle = c_size_t()
        if _library.cs_open(arch, mode, byref(self._handle)):
            raise ImportError("this capstone was built without that CPU")

    def first_in(self, code: bytes, address: int) -> tuple[int, str, str] | None:
        """The size, mnemonic and operands of the first instruction."""
        found = POINTER(_Instruction)()
        if not _library.cs_disasm(self._handle, code, len(code), address, 1, byref(found)):
            return None
        first = found.contents
        text = first.size, first.mnemonic.decode(), first.operands.decode()
        _library.cs_free(found, 1)
        return text
