"""A whole-stack profiler for Linux: BPF copies the stacks, Python unwinds them.

The names in `__all__` are the API, which docs/api.md describes. All submodules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "Backtrace",
    "Frame",
    "Hotspot",
    "Profile",
    "ProfilerError",
    "Recording",
    "Stack",
    "Unwinder",
    "load",
    "merge",
    "record",
]

if TYPE_CHECKING:
    from ebpfprof.api.profiles import Profile, load, merge
    from ebpfprof.api.recordings import Recording, record
    from ebpfprof.api.unwinder import Unwinder
    from ebpfprof.api.values import Backtrace, Frame, Hotspot, Stack
    from ebpfprof.errors import ProfilerError
else:
    _MODULE_OF = {
        **dict.fromkeys(("Profile", "load", "merge"), "api.profiles"),
        **dict.fromkeys(("Recording", "record"), "api.recordings"),
        **dict.fromkeys(("Backtrace", "Frame", "Hotspot", "Stack"), "api.values"),
        "Unwinder": "api.unwinder",
        "ProfilerError": "errors",
    }

    def __getattr__(name: str) -> object:
        """Imports a name on first use, since every command imports this module."""
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
