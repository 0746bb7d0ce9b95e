"""Control flow that breaks tracers. In each case the target must compute what it does untraced."""

import ctypes
import os
from pathlib import Path
from struct import pack

import pytest
from elftools.elf.elffile import ELFFile

from support.probing import full
from support.profiles import MAIN
from support.tools import PROGRAMS, run, symbols_of
from support.tracer import both_loaders, nesting

pytestmark = pytest.mark.live

TAIL_CALLS = "-foptimize-sibling-calls"
YIELDS = "t_coroutine(t_yields t_leaf t_yields)"


def trace(tracer, *command, patterns=("t_*",), options=()):
    traced = tracer.record("--func", *patterns, *options, "--", *command)
    assert traced.stdout.decode() == run(*command)
    assert traced.stats["lost_events"] == 0
    return traced


def endings(traced):
    return {name: function["endings"] for name, function in traced.functions.items()}


@pytest.mark.parametrize(
    "flags", [(), *map(full, [("-O0",), ("-fcf-protection",), ("-no-pie", "-fno-pie")])]
)
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("switch", " ".join(["t_switch"] * 7)),
        ("cold", "t_with_cold_part t_with_cold_part(t_leaf) t_with_cold_part"),
    ],
)
def test_switches_and_cold_parts_are_not_exits(tracer, build, flags, case, expected):
    program = build("calls.c", *flags)
    assert "t_with_cold_part.cold" in symbols_of(program) or "-O0" in flags
    traced = trace(tracer, program, case)
    assert traced.tracks[0].nesting == expected
    assert {ending for each in endings(traced).values() for ending in each} == {"returned"}


def test_recursion(tracer, build):
    traced = trace(tracer, build("calls.c"), "recursion", 15)
    fib = traced.functions["t_fib"]
    assert fib["calls"] == 1973
    assert fib["total_ns"] == fib["self_ns"] == fib["max_ns"]
    assert max(stack.user.count("t_fib") for stack in traced.stacks) == 15


@both_loaders
def test_tail_calls(tracer, build):
    program = build("calls.c", TAIL_CALLS, "-O2", "-fno-inline", "-D__NO_INLINE__")
    traced = trace(tracer, program, "tail", options=("--result", "long"))
    assert traced.tracks[0].nesting == (
        "t_first(t_second(t_last)) t_to_untraced(t_leaf) t_by_pointer(t_last) "
        "t_by_pointer(t_leaf) t_to_library t_leaf"
    )
    assert "} = 5 /* t_first, tail call */" in traced.log
    assert "} = 77 /* t_to_untraced, tail call */" in traced.log
    assert endings(traced)["t_by_pointer"] == {"returned": 2}
    assert endings(traced)["t_to_library"] == {"returned": 1}

    traced = trace(tracer, program, "tail", patterns=("t_to_library", "libc:atol"))
    assert traced.tracks[0].nesting == "t_to_library(atol)"


def test_loop_to_the_entry_and_conditional_tail_call(tracer, build):
    traced = trace(tracer, build("calls.c"), "loop")
    assert traced.tracks[0].nesting == "t_loops t_loops t_maybe_jumps t_maybe_jumps(t_last)"
    assert endings(traced)["t_loops"] == {"returned": 2}


def test_data_among_the_instructions(tracer, build):
    traced = trace(tracer, build("calls.c"), "data")
    assert endings(traced) == {"t_has_data": {"untimed": 2}}
    assert "t_has_data has its entry probe only" in traced.stderr


def test_ifunc(tracer, build):
    traced = trace(tracer, build("calls.c"), "ifunc")
    assert traced.tracks[0].nesting == "t_ifunc(t_leaf) t_ifunc(t_leaf)"
    assert (*MAIN, "t_ifunc") in traced.chains()


def test_longjmp(tracer, build):
    traced = trace(tracer, build("calls.c"), "longjmp")
    assert traced.tracks[0].nesting == "t_catches(t_left_behind(t_jumps) t_leaf)"
    assert endings(traced)["t_left_behind"] == endings(traced)["t_jumps"] == {"unwound": 1}
    assert traced.functions["t_jumps"]["total_ns"] >= 5e6

    traced = trace(tracer, build("calls.c"), "longjmp-out")
    assert traced.tracks[0].nesting == "t_left_behind(t_jumps) t_leaf"


def test_coroutines(tracer, build):
    traced = trace(tracer, build("calls.c"), "coroutines")
    assert [track.nesting for track in traced.tracks] == [
        " ".join(["t_resumes"] * 6),
        YIELDS,
        YIELDS,
    ]
    assert {ending for each in endings(traced).values() for ending in each} == {"returned"}


def test_handler_on_a_higher_stack(tracer, build):
    traced = trace(tracer, build("calls.c"), "signal")
    assert [track.nesting for track in traced.tracks] == ["t_raises(t_handler(t_leaf))"]


def test_exit_within_a_call(tracer, build):
    traced = tracer.record("--func", "t_*", "--", build("calls.c"), "exit", status=3)
    assert endings(traced) == {"t_exits": {"open": 1}}
    assert 0 < traced.functions["t_exits"]["total_ns"] < traced.stats["duration_seconds"] * 1e9


@both_loaders
def test_exceptions(tracer, build):
    traced = trace(tracer, build("throws.cc"), patterns=["shop::*"])
    attempt = "shop::attempt(shop::guarded(shop::check shop::Guard::~Guard))"
    assert traced.tracks[0].nesting == " ".join([attempt] * 4)
    assert endings(traced)["shop::attempt"] == {"returned": 4}
    assert endings(traced)["shop::check"] == {"returned": 2, "unwound": 2}
    assert traced.functions["shop::check"]["total_ns"] >= 4 * 3e6


@pytest.mark.parametrize("linking", [full(""), "-s -w"])
def test_go(tracer, tmp_path, linking):
    program = tmp_path / "calls"
    environment = os.environ | {"GOCACHE": str(tmp_path / "cache"), "GOPATH": str(tmp_path)}
    run("go", "build", "-ldflags", linking, "-o", program, PROGRAMS / "calls.go", env=environment)
    patterns = ("main.descend", "main.fails", "main.recovers")
    traced = trace(tracer, program, patterns=patterns, options=("--args", "main.fails=str,long"))
    assert endings(traced)["main.descend"] == {"returned": 8 * 51}
    descents = " ".join(track.nesting for track in traced.tracks).split()
    assert sorted(descents) == [
        *["main.descend(" * 50 + "main.descend" + ")" * 50] * 8,
        "main.recovers(main.fails)",
    ]
    assert 'main.fails("on purpose", 7); /* unwound */' in traced.log

    # These run on the thread's own stack, some with the goroutine still in its register.
    traced = trace(tracer, program, patterns=("main.main", "main.descend", "runtime.*stack*"))
    assert endings(traced)["main.descend"] == {"returned": 8 * 51}
    assert endings(traced)["main.main"] == {"returned": 1}


@pytest.mark.parametrize(
    "arguments",
    [
        ("tail",),
        *map(full, [("nested", 20), ("recursion", 8), ("longjmp",), ("cold",), ("signal",)]),
    ],
)
def test_agreement_with_uftrace(tracer, build, tmp_path, arguments):
    program = build("calls.c", "-pg", "-fno-omit-frame-pointer", TAIL_CALLS)
    wanted = [name for name in symbols_of(program) if name.startswith("t_") and "." not in name]
    run("uftrace", "record", "--no-event", program, *arguments, cwd=tmp_path)
    replayed = run("uftrace", "replay", "-f", "none", "--no-merge", "--no-comment", cwd=tmp_path)
    theirs = nesting(only(wanted, replayed.splitlines())).replace("()", "")
    traced = tracer.record("--func", *wanted, "--", program, *arguments)
    assert "t_" in theirs
    assert traced.tracks[0].nesting == theirs


def only(names, lines):
    """uftrace's calls of some functions. After a longjmp, only its indentation is balanced."""
    indents = []
    for line in [*lines, "end()"]:
        name, indent = line.strip().partition("(")[0], len(line) - len(line.lstrip())
        while indents and indents[-1] >= indent:
            indents.pop()
            yield "}"
        if name in names:
            indents.append(indent)
            yield f"{name}() {{"


def add_uretprobe(cleanup, pid, program, function):
    with program.open("rb") as file:
        [offset] = ELFFile(file).address_offsets(symbols_of(program)[function][0])
    path = ctypes.create_string_buffer(bytes(program))
    kind = int(Path("/sys/bus/event_source/devices/uprobe/type").read_text())
    attributes = pack("=IIQ40xQQ40x", kind, 112, 1, ctypes.addressof(path), offset)
    fd = ctypes.CDLL(None).syscall(298, attributes, pid, -1, -1, ctypes.c_long(8))
    assert fd >= 0
    cleanup.callback(os.close, fd)


@both_loaders
def test_uretprobes_of_another_tool(tracer, build):
    program = build("calls.c")
    target = tracer.spawn_ready(program, "attached", 10)
    for function in ("repeat", "between", "t_twice", "t_leaf"):
        add_uretprobe(tracer, target.pid, program, function)
    traced = tracer.record_after_go(target, "--func", "t_twice", "t_leaf")
    assert traced.tracks[0].nesting == " ".join(["t_twice(t_leaf t_leaf) t_leaf"] * 10)
    outer = (*MAIN, "repeat", "t_outer")
    twice = (*outer, "between", "t_twice")
    assert traced.chains().keys() == {(*outer, "t_leaf"), twice, (*twice, "t_leaf")}
