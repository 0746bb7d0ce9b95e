"""Code that no table describes: unknown JITs, fibers, moved text and private conventions."""

import random

import pytest

from support.jits import replayed
from support.profiler import let_spin
from support.profiles import MAIN
from support.runtimes import conda
from support.tools import PROGRAMS, run, tool

pytestmark = pytest.mark.live

GENERATED = "[anonymous]"
UNNAMED = ("[incomplete: no-jit-map]", *MAIN)
MOVED = (*MAIN, "outer", "middle", "leaf")


@pytest.fixture(scope="module")
def silent_jit(build):
    return build("jit/silent.c", "-fno-omit-frame-pointer")


def share(recorded, stacks):
    return sum(stack.samples for stack in stacks) / recorded.samples()


def chains_through(recorded, function):
    return {stack.user for stack in recorded.through(function)}


@pytest.mark.parametrize(
    ("case", "caller"), [("frameless", "run"), ("with_record", "run"), ("threaded", "run_threaded")]
)
def test_an_unknown_jit_has_its_native_callers(profiler, silent_jit, case, caller):
    target = profiler.spawn_ready(silent_jit, case)
    recorded = profiler.record_spinning(target.pid, "--raw", "raw")
    recorded.assert_chain(*UNNAMED, caller, GENERATED, "leaf", outcome="no-jit-map")
    recorded.assert_chain(*UNNAMED, caller, GENERATED, outcome="no-jit-map")
    target.kill()
    assert replayed(profiler.folder).chains() == recorded.chains()


def test_a_regular_expression_that_pcre_has_compiled(profiler, tmp_path):
    """Its subroutine for a back reference moves its return address."""
    (tmp_path / "text").write_text(("a" * 150 + "b c\n") * 100_000)
    target = profiler.spawn("grep", "-cP", r"(a+)a*\1\1 ", "text")
    let_spin(target.pid, 30)
    recorded = profiler.record_spinning(target.pid)
    stacks = recorded.through("__libc_start_main")
    assert share(recorded, [stack for stack in stacks if GENERATED in stack.user]) >= 0.98


def test_unclear_code_gets_no_caller_rather_than_a_wrong_one(profiler, silent_jit):
    recorded = profiler.record_spinning(profiler.spawn_ready(silent_jit, "unclear").pid)
    recorded.assert_chain(UNNAMED[0], GENERATED, "leaf", outcome="no-jit-map")


def test_new_code_at_an_old_address_is_analyzed_again(profiler, silent_jit):
    target = profiler.spawn_ready(silent_jit, "replaced")
    process = profiler.start_recording("--pid", target.pid)
    target.stdin.write(b"!")
    target.stdin.flush()
    let_spin(target.pid, 1200)
    process.terminate()
    recorded = profiler.finish(process)
    whole, cut = (*UNNAMED, "run", GENERATED), (UNNAMED[0], GENERATED)
    for leaf in ("leaf", "later_leaf"):
        assert chains_through(recorded, leaf) <= {(*whole, leaf), (*cut, leaf)}
    assert recorded.chains()[*whole, "later_leaf"] > 100


@pytest.mark.parametrize(
    ("case", "root"),
    [
        ("zero", ()),
        ("function", ("finish",)),
        ("boost", ("make_fcontext", "boost_body")),
        ("makecontext", ("__start_context",)),
    ],
)
def test_a_fiber_is_complete_at_its_own_root(profiler, build, case, root):
    recorded = profiler.record("--", build("fibers.cc", "-lboost_context"), case)
    recorded.assert_chain(*root, "body", "leaf")
    recorded.assert_chain(*root, "body")


def test_another_bad_return_address_is_no_root(profiler, build):
    recorded = profiler.record("--", build("fibers.cc", "-lboost_context"), "data")
    recorded.assert_chain("[incomplete: bad-pc]", "body", "leaf", outcome="bad-pc")


def test_a_greenlet_has_no_frames_of_the_one_that_started_it(profiler):
    target = profiler.spawn_ready("/usr/bin/python3", PROGRAMS / "greenlets.py")
    recorded = profiler.record_spinning(target.pid, ms=300)
    root = "greenlet::UserGreenlet::inner_bootstrap"
    assert not [stack for stack in recorded.through(root) if "_start" in stack.user]
    stacks = recorded.through("burn")
    assert sum(stack.samples for stack in stacks) > 100
    assert {stack.labels["unwind"] for stack in stacks} == {"complete"}
    [callers] = {stack.user[: stack.user.index("burn")] for stack in stacks}
    assert (callers[0], callers[-1]) == (root, "task")


@pytest.mark.parametrize("case", ["part", "all"])
def test_text_that_moves_during_the_recording(profiler, build, case):
    process = profiler.start("--raw", "raw", "--", build("moves_text.c"), case, 700)
    recorded = profiler.finish(process)
    recorded.assert_chain(*MOVED)
    assert not recorded.through(GENERATED)
    assert replayed(profiler.folder).chains() == recorded.chains()


@pytest.mark.parametrize(
    ("case", "flags"), [("part", ()), ("all", ()), ("all", ("-no-pie",)), ("part", ("-static",))]
)
def test_text_that_moved_before_the_recording(profiler, build, case, flags):
    target = profiler.spawn_ready(build("moves_text.c", *flags), case)
    profiler.record_spinning(target.pid).assert_chain(*MOVED)


def test_other_code_in_the_place_of_text_is_not_named_from_the_file(profiler, build):
    recorded = profiler.record_spinning(profiler.spawn_ready(build("moves_text.c"), "other").pid)
    assert recorded.samples(GENERATED) > 100
    assert not recorded.through("outer")


def test_a_subroutine_that_changes_saved_registers(profiler, build):
    recorded = profiler.record("--", build("private_conventions.c"), "subroutine")
    inside = [stack for stack in recorded.stacks if stack.user[:-1] == (*MAIN, "saves_all")]
    assert share(recorded, inside) > 0.9
    assert {stack.labels["unwind"] for stack in inside} == {"complete"}


@pytest.mark.parametrize("case", ["threaded", "with_second_stack"])
def test_threaded_code_has_the_caller_of_its_entry_stub(profiler, build, case):
    recorded = profiler.record("--", build("private_conventions.c"), case)
    reason = "runtime-unsupported"  # its own callers are not on the machine stack
    chain = (f"[incomplete: {reason}]", *MAIN, "scheduler", case)
    recorded.assert_chain(*chain, "leaf", outcome=reason)
    recorded.assert_chain(*chain, outcome=reason)


@pytest.mark.full
def test_x264(profiler, tmp_path):
    width, height, noise = 640, 352, random.Random(1)
    picture = bytes(x * y // 64 % 200 + noise.randrange(16) for y in range(600) for x in range(640))
    frames = [picture[n * (width + 1) :][: width * height * 3 // 2] for n in range(60)]
    (tmp_path / "in.yuv").write_bytes(b"".join(frames))
    options = ["--quiet", "--preset", "slow", "--input-res", f"{width}x{height}", "-o", "out.264"]
    recorded = profiler.record("--", tool("x264"), *options, "in.yuv")
    complete = [stack for stack in recorded.stacks if "incomplete" not in "".join(stack.user[:1])]
    assert share(recorded, complete) >= 0.99


@pytest.mark.full
@pytest.mark.parametrize("flags", [(), ("-g",)], ids=["plain", "dwarf"])
def test_ghc(profiler, tmp_path, flags):
    (tmp_path / "Fib.hs").write_text(
        'foreign import ccall unsafe "sin" c_sin :: Double -> Double\n'
        "fib :: Int -> Double\n"
        "fib n = if n < 2 then c_sin (fromIntegral n + 1) else fib (n - 1) + fib (n - 2)\n"
        "main = print (fib 36)\n"
    )
    run("ghc", "-O", *flags, tmp_path / "Fib.hs")
    recorded = profiler.record("--", tmp_path / "Fib")
    assert share(recorded, recorded.through("scheduleWaitThread")) >= 0.95
    callers = {
        stack.user[: stack.user.index("Main_zdwfib_info")][-3:]
        for stack in recorded.through("Main_zdwfib_info")
    }
    assert callers == {("main", "hs_main", "scheduleWaitThread")}


@pytest.mark.full
@pytest.mark.timeout(600)
def test_numba(profiler):
    script = (
        "import math, numba\n"
        "leaf = numba.njit(lambda n: sum([math.sin(i) for i in range(n)]))\n"
        "outer = numba.njit(lambda n: leaf(n) + leaf(n + 1))\n"
        "def drive():\n"
        "    while True: outer(100000)\n"
        "outer(1); print('ready', flush=True); drive()\n"
    )
    target = profiler.spawn_ready(conda("python=3.12", "numba") / "bin" / "python", "-c", script)
    recorded = profiler.record_spinning(target.pid, ms=500)
    stacks = recorded.through(GENERATED)
    whole = [stack for stack in stacks if stack.user[1] == "_start" and "drive" in stack.user]
    assert share(recorded, whole) >= 0.98
