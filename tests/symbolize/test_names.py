"""Function names in real recordings."""

import shutil

import pytest

from ebpfprof.capture.kernel_symbols import KernelCode
from ebpfprof.symbolize import kernel

from support.profiles import MAIN
from support.tools import PROGRAMS, run, symbols_of

pytestmark = pytest.mark.live


def test_the_kernels_lookup_agrees_with_kallsyms():
    code = KernelCode()
    own = [line for lines in code.symbols() for line in lines if line.split()[1] in b"tT"]
    starts = [int(line.split()[0], 16) for line in own if not line.endswith(b"]\n")]
    addresses = [1, *(start + offset for start in starts[1:-1:97] for offset in (-1, 0, 5))]
    asked = code.symbols_for(addresses)
    assert sum(map(len, asked)) <= len(addresses)
    by_lookup, by_list = (
        kernel.symbols_of(kernel.lines_for(blocks, addresses), addresses)
        for blocks in (asked, code.symbols())
    )
    assert by_lookup == by_list
    assert len(by_list) > len(addresses) * 0.9


def test_cxx(profiler, build):
    recorded = profiler.record("--", build("names.cc"))
    recorded.assert_chain(*MAIN, "shapes::measure<long>", "shapes::Box<long>::operator()")
    assert "_ZNK6shapes3BoxIlEclEl" in recorded.strings


@pytest.mark.parametrize("flags", [(), ("-Csymbol-mangling-version=v0",)], ids=["default", "v0"])
def test_rust(profiler, tmp_path, flags):
    run("rustc", "-O", *flags, PROGRAMS / "names.rs", "-o", tmp_path / "names")
    stacks = profiler.record("--", tmp_path / "names").through("names::shapes::spin")
    assert {(stack.user[:4], stack.user[-2:]) for stack in stacks} == {
        (MAIN, ("names::main", "names::shapes::spin"))
    }


def test_a_stripped_function_is_named_by_file_and_start(profiler, build, tmp_path):
    plugin = build("plugin.c", "-shared", "-fPIC", "-DNAME=hidden")
    run("strip", plugin, "-o", tmp_path / "plugin.so")
    recorded = profiler.record("--", build("family.c"), "plugins", tmp_path / "plugin.so")
    start, _ = symbols_of(plugin)["hidden"]
    recorded.assert_chain(*MAIN, "runs_plugin", "run", f"plugin.so+{start:#x}")


def test_debug_file_is_found_by_build_id(profiler, build, tmp_path):
    program = build("chain.c", "-Wl,--build-id=0xabcdef0123456789")
    debug_file = tmp_path / "debug/.build-id/ab/cdef0123456789.debug"
    debug_file.parent.mkdir(parents=True)
    run("strip", program, "-o", tmp_path / "stripped")
    command = ("--debug-dir", tmp_path / "debug", "--", tmp_path / "stripped")

    run("objcopy", "--only-keep-debug", program, debug_file)
    recorded = profiler.record(*command)
    recorded.assert_chain(*MAIN, "outer", "middle", "leaf")
    assert recorded.strings[recorded.message.mapping[0].build_id] == "abcdef0123456789"

    shutil.copy(build("frames.c"), debug_file)  # another program's
    leaf = profiler.record(*command).chains().most_common(1)[0][0][-1]
    assert leaf == f"stripped+{symbols_of(program)['leaf'][0]:#x}"
