"""What betrays each runtime. These tests are cheap, and a runtime is imported only if one holds."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ebpfprof.binary.dynamic import dynamic_strings
from ebpfprof.events import UPROBES_PAGE
from ebpfprof.process.images import Image
from ebpfprof.runtimes.languages import LANGUAGES, pattern_for


class Detector(NamedTuple):
    """The module's `recognise(image, note)` looks closer, and returns a `host.Attach` or None."""

    module: str
    # Matches the paths of files that are met as soon as they are mapped. Any other file is met
    # when it first shows in a stack.
    paths: re.Pattern[str] | None = None
    is_in: Callable[[Image], bool] | None = None
    steers_bpf: bool = False  # so that samples lack its frames until it has been met
    is_per_file: bool = False  # so that a process may have several such runtimes

    def fits_path(self, path: str) -> bool:
        return self.paths is not None and self.paths.search(path) is not None

    def fits(self, image: Image) -> bool:
        return self.fits_path(image.path) or (self.is_in is not None and self.is_in(image))


def _embeds_cpython(image: Image) -> bool:
    """The section came with 3.10. Before, a program that loads extensions exports this name."""
    elf = image.elf
    return elf is not None and (
        elf.section(".PyRuntime") is not None
        or (elf.section(".interp") is not None and b"Py_GetVersion\0" in dynamic_strings(elf))
    )


def _exports(*names: str) -> Callable[[Image], bool]:
    """For a program that has its runtime built in, under a name of its own."""

    def is_in(image: Image) -> bool:
        elf = image.elf
        if elf is None or elf.section(".interp") is None:
            return False
        strings = dynamic_strings(elf)
        return any(name.encode() + b"\0" in strings for name in names)

    return is_in


def _is_no_elf(image: Image) -> bool:
    return image.elf is None and not image.is_unreadable and image.path != UPROBES_PAGE


# A process's runtimes are asked about a frame in this order.
DETECTORS: tuple[Detector, ...] = (
    Detector("go.runtime", is_in=lambda image: image.tables is not None and image.tables.has_go),
    Detector("dotnet", re.compile(r"/libcoreclr\.so$"), _exports("DotNetRuntimeInfo")),
    Detector(
        "v8",
        re.compile(r"/(node(js)?(-?\d+)?|libnode\.so[\d.]*)$"),
        _exports("node_module_register"),
    ),
    Detector(
        "cpython",
        re.compile(r"/(lib)?python[\d.]*[dmt]*(\.so[\d.]*)?$"),
        _embeds_cpython,
        steers_bpf=True,
    ),
    Detector("hotspot", re.compile(r"/libjvm\.so( \(deleted\))?$")),
    Detector(
        "interpreters",
        re.compile(pattern_for("|".join(language.files for language in LANGUAGES))),
        _exports(*(name for language in LANGUAGES for name in language.entries)),
        is_per_file=True,
    ),
    Detector(
        "jit", re.compile(r"^\[anonymous\]$|^/memfd:|^/dev/zero$|/jit-\d+\.dump$"), _is_no_elf
    ),
)
