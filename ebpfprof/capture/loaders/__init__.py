"""Two ways from a source in bpf/ to programs in the kernel."""

import os
from importlib import import_module
from typing import NamedTuple

from ebpfprof.capture.options import LOADERS
from ebpfprof.capture.settings import Settings
from ebpfprof.errors import ProfilerError

# The build puts the C source and an object for each CPU here.
BPF_DIR = os.path.join(os.path.dirname(os.path.dirname(__file__)), "bpf_files")


class Source(NamedTuple):
    name: str  # of a file in bpf/
    programs: dict[str, int]  # their types, by name
    attach_type: int = 0  # where the kernel wants to know it in advance


class LoaderError(Exception):
    """This loader cannot do it, though the other may."""


def load(
    choice: str, source: Source, maps: dict[str, int], settings: Settings
) -> tuple[str, dict[str, int]]:
    """Returns the loader used and the programs' descriptors, for the caller to close."""
    failures = []
    for name in LOADERS if choice == "auto" else (choice,):
        try:
            return name, import_module(f"{__name__}.{name}").load(source, maps, settings)
        except LoaderError as error:
            failures.append(f"{name}: {error}")
    raise ProfilerError(f"cannot load the BPF programs. {'. '.join(failures)}")
