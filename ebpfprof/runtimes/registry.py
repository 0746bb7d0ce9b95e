"""The list of runtimes, and how each is detected.

The tests here are cheap. A runtime's module is imported only when a file passes one.
"""

import re
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from ebpfprof.binary.dynamic import dynamic_strings
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.tables import RuntimeTable
from ebpfprof.events import UPROBES_PAGE, Sample
from ebpfprof.process.images import Image
from ebpfprof.runtimes.languages import LANGUAGES, path_pattern


class Detector(NamedTuple):
    """The module's `detect(image, warn)` checks further, and returns a `context.Attach` or None."""

    module: str  # relative to this package, if it starts with a dot
    # A file whose path matches is examined as soon as it is mapped. Any other file is examined
    # when it first appears in a stack trace.
    paths: re.Pattern[str] | None = None
    is_in: Callable[[Image], bool] | None = None
    # For a runtime that describes its code in a table of the file. The module's `read_table(elf)`
    # returns a `RuntimeTable` or None.
    has_table: Callable[[Elf], bool] | None = None
    configures_bpf: bool = False  # samples lack its frames until it has been attached
    is_per_file: bool = False  # a process may have several of these runtimes

    def matches_path(self, path: str) -> bool:
        return self.paths is not None and self.paths.search(path) is not None

    def matches(self, image: Image) -> bool:
        return bool(
            self.matches_path(image.path)
            or (self.is_in and self.is_in(image))
            or (self.has_table and image.elf and self.has_table(image.elf))
        )

    def load(self) -> ModuleType:
        return import_module(self.module, __package__)


def is_go_program(elf: Elf) -> bool:
    return any(map(elf.section, (".go.buildinfo", ".gopclntab", ".data.rel.ro.gopclntab")))


def _exports(*names: str) -> Callable[[Image], bool]:
    """Detects a runtime that is linked into an executable of any name."""

    def is_in(image: Image) -> bool:
        elf = image.elf
        if elf is None or elf.section(".interp") is None:
            return False
        strings = dynamic_strings(elf)
        return any(name.encode() + b"\0" in strings for name in names)

    return is_in


def _embeds_cpython(image: Image) -> bool:
    """The section exists from 3.10. Before, a program that loads extensions exports this name."""
    return bool(image.elf and image.elf.section(".PyRuntime")) or _exports("Py_GetVersion")(image)


def _is_generated_code(image: Image) -> bool:
    return image.elf is None and not image.is_unreadable and image.path != UPROBES_PAGE


GENERATED_CODE = re.compile(r"^\[anonymous\]$|^/memfd:|^/dev/zero$|/jit-\d+\.dump$")

# The unwinder asks a process's runtimes about a frame in this order.
DETECTORS = (
    Detector(".go.runtime", has_table=is_go_program),
    Detector(".dotnet.runtime", re.compile(r"/libcoreclr\.so$"), _exports("DotNetRuntimeInfo")),
    Detector(
        ".v8.runtime",
        re.compile(r"/(node(js)?(-?\d+)?|libnode\.so[\d.]*)$"),
        _exports("node_module_register"),
        configures_bpf=True,
    ),
    Detector(
        ".cpython.runtime",
        re.compile(r"/(lib)?python[\d.]*[dmt]*(\.so[\d.]*)?$"),
        _embeds_cpython,
        configures_bpf=True,
    ),
    Detector(".hotspot.runtime", re.compile(r"/libjvm\.so( \(deleted\))?$")),
    Detector(
        ".ruby.runtime",
        re.compile(path_pattern(r"(lib)?ruby[-\d.]*")),
        _exports("ruby_run_node", "rb_eval_string"),
        configures_bpf=True,
    ),
    Detector(
        ".php.runtime",
        re.compile(path_pattern(r"(lib)?php[-\d.]*(-?(fpm|cgi|zts)[\d.]*)?")),
        _exports("zend_execute", "zend_call_function"),
        configures_bpf=True,
    ),
    Detector(
        ".perl.runtime",
        re.compile(path_pattern(r"(lib)?perl[\d.]*")),
        _exports("perl_run"),
        configures_bpf=True,
    ),
    Detector(
        ".luajit.runtime",
        re.compile(path_pattern(r"(lib)?luajit[-\d.]*")),
        _exports("luaJIT_setmode"),
        configures_bpf=True,
    ),
    Detector(
        ".beam.runtime",
        re.compile(path_pattern(r"beam(\.[a-z]+)*\.(smp|emu|jit)")),
        configures_bpf=True,
    ),
    Detector(
        ".unsupported",
        re.compile(path_pattern("|".join(language.files for language in LANGUAGES))),
        _exports(*(name for language in LANGUAGES for name in language.entry_points)),
        is_per_file=True,
    ),
    Detector(".jit.runtime", GENERATED_CODE, _is_generated_code),
)


def configures_bpf(path: str) -> bool:
    """Whether a file of this name may hold a runtime that BPF must be told about."""
    return any(each.configures_bpf and each.matches_path(path) for each in DETECTORS)


def read_runtime_table(elf: Elf) -> RuntimeTable | None:
    """The table in which a runtime describes the file's code, if there is a usable one."""
    for detector in DETECTORS:
        if detector.has_table and detector.has_table(elf):
            table: RuntimeTable | None = detector.load().read_table(elf)
            return table
    return None


def blocked_thread_stacks(
    read: Callable[[int, int], bytes],
    sample: Sample,
    sp: int,
    thread_pointer: int,
    native_top: Callable[[int], int],
) -> list[tuple[int, int]]:
    """The ranges of stack to copy from a blocked thread. May add a runtime's section to `sample`.

    `native_top` gives the top of the thread's ordinary stack, from an address in it.
    """
    from ebpfprof.runtimes.go.blocked_threads import find_stacks  # noqa: PLC0415 - only for waits

    return find_stacks(read, sample, sp, thread_pointer, native_top) or [(sp, native_top(sp))]
