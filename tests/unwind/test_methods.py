"""Each unwinding method, and the fallbacks between them, on running programs."""

import signal

import pytest

from support.profiles import MAIN
from support.tools import CROSS_GCC, run, symbols_of

pytestmark = pytest.mark.live

CHAIN = (*MAIN, "outer", "middle", "leaf")
NO_TABLES = ("-fno-asynchronous-unwind-tables",)
FRAME_POINTERS = ("-O0", "-fno-omit-frame-pointer")


@pytest.mark.parametrize(
    ("flags", "unwind", "method"),
    [
        ((*NO_TABLES, *FRAME_POINTERS), "dwarf,fp", "fp"),
        ((*NO_TABLES, "-fno-omit-frame-pointer"), "all", "code"),
        (NO_TABLES, "no-fp", "code"),
        ((*NO_TABLES, "-g"), "dwarf", "dwarf"),
        ((*NO_TABLES, "-g", "-gz"), "dwarf", "dwarf"),
        ((*NO_TABLES, "-g", "-gz=zlib-gnu"), "dwarf", "dwarf"),
    ],
    ids=str,
)
def test_program_without_eh_frame(profiler, build, flags, unwind, method):
    recorded = profiler.record("--unwind", unwind, "--", build("chain.c", *flags))
    recorded.assert_chain(*CHAIN)
    frames = recorded.stats["frames"]
    # A sample at the program's start or end may take another method, if that is allowed.
    usual = {name for name, count in frames.items() if count > recorded.samples("leaf") / 2}
    assert usual == {"dwarf", method}
    forbidden = {"dwarf,fp": {"code"}, "no-fp": {"fp"}, "dwarf": {"code", "fp"}, "all": set()}
    assert not forbidden[unwind] & set(frames)
    assert frames[method] >= 4 * recorded.samples("leaf")
    assert f"{method} " in recorded.stderr.partition("Frames unwound by")[2]


def test_debug_frame_in_a_separate_file(profiler, build, tmp_path):
    program = build("chain.c", *NO_TABLES, "-g", "-Wl,--build-id=0xabcdef01")
    debug_file = tmp_path / ".build-id/ab/cdef01.debug"
    debug_file.parent.mkdir(parents=True)
    run("objcopy", "--only-keep-debug", "--compress-debug-sections", program, debug_file)
    run("strip", program, "-o", tmp_path / "stripped")
    options = ("--unwind", "dwarf", "--debug-dir", tmp_path)
    profiler.record(*options, "--", tmp_path / "stripped").assert_chain(*CHAIN)


def test_each_methods_reason_is_kept(profiler, build):
    program = build("chain.c", *NO_TABLES)
    recorded = profiler.record("--unwind", "dwarf,fp", "--", program)
    recorded.assert_chain("[incomplete: no-entry]", "leaf", outcome="no-entry")
    ending = recorded.stats["ended_in"][0]
    assert (ending["function"], ending["file"]) == ("leaf", str(program))
    assert ending["methods"] == {"dwarf": "no-entry", "fp": "bad-fp"}
    assert ending["samples"] == recorded.samples("leaf")


@pytest.mark.parametrize("flags", [(), ("-static",), NO_TABLES], ids=str)
def test_musl(profiler, build, flags):
    recorded = profiler.record("--", build("chain.c", *flags, compiler="musl-gcc"))
    [(chain, outcome)] = {(s.user, s.labels["unwind"]) for s in recorded.ending_in("leaf")}
    assert (chain[-4:], outcome) == (CHAIN[-4:], "complete")
    assert chain[0] == "_start"


def test_32_bit_process(profiler, build):
    program = build("chain.c", "-static", compiler=CROSS_GCC["i386"])
    profiler.record("--", program).assert_chain(*CHAIN)


def test_go(profiler, go_program):
    chain = ("runtime.goexit", "runtime.main", "main.main", "main.middle", "main.leaf")
    profiler.record("--", go_program).assert_chain(*chain)


def test_stripped_go_without_its_table(profiler, go_program, tmp_path):
    run("strip", go_program, "-o", tmp_path / "chain")
    recorded = profiler.record("--unwind", "no-go", "--", tmp_path / "chain")
    stats, symbols = recorded.stats, symbols_of(go_program)
    hottest = max(recorded.stacks, key=lambda stack: stack.samples)
    innermost = hottest.locations[len(hottest.kernel) :]
    for location, name in zip(innermost, ("main.leaf", "main.middle", "main.main"), strict=False):
        assert 0 <= location.address - symbols[name][0] < symbols[name][1], name
    assert stats["complete_share"] > 0.9
    assert stats["stack_bytes"] / stats["samples"] < 16384, "the goroutine's bounds were known"


def test_vdso_of_a_32_bit_process_that_has_exited(profiler, build):
    program = build("chain.c", "-static", compiler=CROSS_GCC["i386"])
    target = profiler.spawn("sh", "-c", f"read go; exec {program} 20")
    process = profiler.start_recording("--event", "page-faults", "--pid", target.pid)
    process.send_signal(signal.SIGSTOP)
    target.communicate(b"\n")
    process.send_signal(signal.SIGCONT)
    recorded = profiler.finish(process)
    assert recorded.through("__kernel_vsyscall")
    assert "file-unreadable" not in recorded.stats["reasons"]
