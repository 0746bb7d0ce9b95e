"""Symbolizes addresses in a file as a recording would, without a process."""

import random
from contextlib import closing

import pytest
from elftools.elf.elffile import ELFFile

from ebpfprof.binary.debug_files import SYSTEM_DEBUG_DIR, DebugSearch
from ebpfprof.pipeline.locations import locations_of
from ebpfprof.process.images import Images
from ebpfprof.profile.model import Line
from ebpfprof.runtimes.registry import read_runtime_table
from ebpfprof.symbolize.symbolizer import Symbolizer

from support.synthetic import FilesByPath, mapped


def locate(image, addresses, with_lines):
    with closing(Symbolizer(image, with_lines)) as symbolizer:
        return locations_of(image, addresses, symbolizer.symbolize(addresses).frames)


def lines_in(path, addresses, search=None, with_lines=True, files=None):
    """For each address its frames, innermost first."""
    search = search or DebugSearch([SYSTEM_DEBUG_DIR], pytest.fail)
    with closing(Images(files or FilesByPath(), search, read_runtime_table)) as images:
        locations = locate(images.image_for(mapped(0, 1, path), 1), list(addresses), with_lines)
    return [[*at.inlined, Line(at.function, at.line)] for at in locations]


def frames_in(path, addresses, *arguments, **options):
    """The same as plain values: name, file, line and first line."""
    return [
        [(at.function.name, at.function.file, at.number, at.function.start_line) for at in lines]
        for lines in lines_in(path, addresses, *arguments, **options)
    ]


def text_addresses(path, count):
    """A seeded sample of .text, or all of it."""
    with open(path, "rb") as file:
        text = ELFFile(file).get_section_by_name(".text")
    addresses = range(text["sh_addr"], text["sh_addr"] + text["sh_size"])
    return sorted(random.Random(1).sample(addresses, min(count, len(addresses))))
