"""What is kept between windows answers as a pass through the whole table would."""

from contextlib import closing

import pytest

from ebpfprof.binary.debug_file import SYSTEM_DEBUG_DIR, DebugSearch
from ebpfprof.capture.kernel import index as kernel_index
from ebpfprof.capture.kernel.code import END_MARK, KernelCode
from ebpfprof.capture.kernel.index import KernelIndex
from ebpfprof.process.images import Images
from ebpfprof.symbols import kernel
from ebpfprof.symbols.frames import FrameFinder
from ebpfprof.symbols.shelf import Shelf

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
def test_a_file_on_the_shelf_gives_the_same_frames(tmp_path, name, with_lines):
    path = assemble(NESTED, tmp_path / name) if name == "nested" else system_library(name)
    addresses = text_addresses(path, 30 if with_lines else 600)
    shelf, in_rounds = Shelf(with_lines), {}
    with closing(Images(FilesByPath(), DebugSearch([SYSTEM_DEBUG_DIR], pytest.fail))) as images:
        image = images.behind(mapped(0, 1, path), 1)
        with closing(FrameFinder(image, with_lines)) as finder:
            at_once = finder.frames_at(addresses)
        for first in range(10):
            in_rounds |= shelf.frames_at(image, addresses[first::10])
        shelf.clear()
    assert plain(in_rounds) == plain(at_once)


class MadeUpKernel(KernelCode):
    def __init__(self):
        super().__init__()
        self.modules = [b"0100 t probe\t[below]\n", b"9000 t probe\t[above]\n"]
        self.readings = 0

    def symbols(self):
        self.readings += 1
        own = [b"%04x T f%d\n" % (0x1010 + 16 * n, n) for n in range(200)]
        yield [b"1000 T _stext\n", *own[:70]]
        yield [*own[70:], b"2000 T _etext\n", *self.modules, b"a000 t ours\t[bpf]\n"]
        yield [b"a010" + END_MARK, *self.passing_lines(4)]


@pytest.fixture
def code(monkeypatch):
    code = MadeUpKernel()
    monkeypatch.setattr(kernel_index, "_loaded_modules", lambda: [code.modules.copy()])
    return code


def window(index, *addresses):
    names = kernel.name_addresses(index.lines_for(list(addresses)), list(addresses))
    index.end_window()
    return [names.get(address) for address in addresses]


def test_kernel_symbols_are_read_again_only_for_a_new_module(code):
    index, addresses = KernelIndex(code), list(range(0, 0xB000, 7))
    assert index.lines_for(addresses) == kernel.lines_for(MadeUpKernel().symbols(), addresses)
    assert index.starts_of({b"f1", b"probe", b"f"}) == {b"f1": [0x1020], b"probe": [0x100, 0x9000]}
    assert (window(index, 0x9801), code.readings) == (["probe"], 1)
    code.modules.append(b"9800 t fresh\t[new]\n")
    assert (window(index, 0x9801), code.readings) == (["fresh"], 2)


def test_bpf_programs_come_and_go(code):
    index = KernelIndex(code)
    assert window(index, 0xA001, 0xA011) == ["ours", None]
    code.add(0xA010, 0x20, b"first", 1)
    assert window(index, 0xA001, 0xA011, 0xA031) == ["ours", "first", None]
    assert window(index, 0xA011) == ["first"]
    code.add(0xA010, 0x20, b"first", 2, is_gone=True)
    code.add(0xA020, 0x20, b"second", 3)
    assert window(index, 0xA021) == ["bpf_prog"]
    assert window(index, 0xA001, 0xA011, 0xA021, 0xA041) == ["ours", None, "second", None]

    size = len(index._programs)
    for start in range(0xB000, 0xF000, 0x40):
        code.add(start, 0x20, b"brief", 5, is_gone=True)
        code.add(start, 0x20, b"brief", 4)
        assert window(index, start) == ["brief"]
        assert window(index, start) == [None]
    assert (len(index._programs), code.readings) == (size, 1)
