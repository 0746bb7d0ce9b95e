"""The index that is kept between windows gives the same frames as one pass over the symbols."""

from contextlib import closing

import pytest

from ebpfprof.binary.debug_files import SYSTEM_DEBUG_DIR, DebugSearch
from ebpfprof.process.images import Images
from ebpfprof.symbolize.symbolizer import Symbolizer, SymbolizerCache

from support.naming import text_addresses
from support.synthetic import FilesByPath, mapped
from support.tools import assemble, system_library

NESTED = """
first_label: nop
.type outer, @function; outer: nop
.type inner, @function; .type alias, @function; inner: alias: nop; nop
.size inner, 1; .size alias, 2
label_within: nop; nop
.size outer, . - outer
nop
last_label: nop; nop
"""


def plain(frames):
    return {a: [(line.function, line.number) for line in lines] for a, lines in frames.items()}


@pytest.mark.parametrize("with_lines", [False, True], ids=["names", "lines"])
@pytest.mark.parametrize("name", ["nested", "libc.so.6", "libstdc++.so.6"])
def test_a_cached_symbolizer_gives_the_same_frames(tmp_path, name, with_lines):
    path = assemble(NESTED, tmp_path / name) if name == "nested" else system_library(name)
    addresses = text_addresses(path, 30 if with_lines else 600)
    symbolizer_cache, in_rounds = SymbolizerCache(with_lines), {}
    with closing(Images(FilesByPath(), DebugSearch([SYSTEM_DEBUG_DIR], pytest.fail))) as images:
        image = images.image_for(mapped(0, 1, path), 1)
        with closing(Symbolizer(image, with_lines)) as symbolizer:
            at_once = symbolizer.symbolize(addresses).frames
        for first in range(10):
            in_rounds |= symbolizer_cache.symbolize(image, addresses[first::10]).frames
        symbolizer_cache.clear()
    assert plain(in_rounds) == plain(at_once)
