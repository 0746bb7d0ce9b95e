import shutil

import pytest

from support.profiles import MAIN
from support.tools import PROGRAMS, run, symbols_of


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


def test_stripped_function_goes_by_its_file_and_start(profiler, build, tmp_path):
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
