"""Real builds of Ruby, on chains of Ruby and C that are known by construction."""

import re
import shutil
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from ebpfprof.binary.elf import Elf
from ebpfprof.binary.symbols import find_symbols

from support.jits import in_container, replayed
from support.profiler import Profiler, wait_until
from support.reuse import assert_reuse_is_exact
from support.ruby import NEWEST, command_of, each_build, ruby_frames
from support.runtimes import conda, matrix
from support.tools import PROGRAMS, run

pytestmark = pytest.mark.live

SCRIPT = PROGRAMS / "rbchain.rb"
CASES = ["calls", "anonymous", "exceptions", "threads", "fibers", "switches", "forked", "deep"]
CASES += ["too_deep", "brief_calls", "redefining", "compacting", "long_methods"]
SPIN = ("Object#spin", "Native.spin", "native_spin")


@pytest.fixture(scope="session")
def library(build):
    built = build("rbchain.c", "-shared", "-fPIC")
    return shutil.copy(built, built.with_suffix(".so"))


@pytest.fixture(scope="session")
def recording(tmp_path_factory, library):
    """One recording of all the cases for each build, attached while it waits."""

    @cache
    def record(ruby):
        with Profiler(tmp_path_factory.mktemp("ruby"), "libbpf") as profiler:
            target = profiler.spawn_ready(*command_of(ruby), SCRIPT, library, 0.1, "block", *CASES)
            return profiler.record_after_go(target, "--raw", "raw")

    return record


def chains(recorded, first):
    """Counts the chains from `first` to `native_spin`, each with its outcome."""
    counts = Counter()
    for stack in recorded.ending_in("native_spin"):
        if first in (chain := ruby_frames(recorded, stack)):
            counts[stack.labels.get("unwind", "complete"), *chain[chain.index(first) :]] += (
                stack.samples
            )
    return counts


def assert_chain(recorded, *chain, at_least=30):
    found = chains(recorded, chain[0])
    assert found["complete", *chain] >= max(at_least, 0.99 * found.total()), found


def repeated(name):
    return f"Object#{name}", "Object#repeat", f"block in Object#{name}"


def assert_calls(recorded, at_least=30):
    assert_chain(
        recorded,
        *repeated("calls"),
        *("Shapes.render", "Native.relay", "native_relay", "block in Shapes.render"),
        *("Enumerable#each_entry", "Array#each", "block (2 levels) in Shapes.render"),
        *("Shapes::Circle.draw", "Shapes::Circle#<=>"),
        *("Shapes::Circle#outline", "Shapes::Sized#größe", *SPIN),
        at_least=at_least,
    )


def line_with(text):
    [number] = [n for n, line in enumerate(SCRIPT.read_text().splitlines(), 1) if text in line]
    return number


@each_build
class TestEachBuild:
    def test_chains_are_exact(self, recording, ruby):
        recorded = recording(ruby)
        assert_calls(recorded)
        assert_chain(recorded, *repeated("anonymous"), "of_class", "of_object", *SPIN)
        rescuing = "Object#rescuing", "rescue in Object#rescuing"
        assert_chain(recorded, *repeated("exceptions"), *rescuing, *SPIN)
        assert_chain(recorded, *repeated("deep"), *["Object#descend"] * 151, *SPIN)

    def test_threads_fibers_and_forks(self, recording, ruby):
        recorded = recording(ruby)
        assert_chain(recorded, "block in Object#threads", *repeated("in_thread"), *SPIN)
        in_fiber = "Object#in_fiber", "Kernel#loop", "block in Object#in_fiber"
        assert_chain(recorded, "block in Object#fibers", *in_fiber, *SPIN)
        forked = "Kernel#fork", "block in Object#forked", "Object#repeat"
        assert_chain(recorded, *forked, "block (2 levels) in Object#forked", *SPIN)

    def test_nearly_all_stacks_are_complete(self, recording, ruby):
        recorded = recording(ruby)
        outcomes = Counter()
        for stack in recorded.stacks:
            if stack.user.count("Object#descend") < 200 and stack.labels["unwind"] != "lost":
                outcomes[stack.labels["unwind"]] += stack.samples
        assert outcomes["complete"] + outcomes["kernel-only"] >= 0.99 * outcomes.total(), outcomes

    def test_brief_calls_have_their_callers(self, recording, ruby):
        recorded, counts = recording(ruby), Counter()
        for stack in recorded.through("Object#brief_calls"):
            chain = ruby_frames(recorded, stack)
            names = [name for name in chain if re.fullmatch(r"Object#a(_\w)*", name)]
            expected = [names[-1][: len("Object#a") + 2 * n] for n in range(len(names))]
            is_right = names == expected and chain[0] == "<main>"
            counts[is_right and stack.labels["unwind"] == "complete"] += stack.samples
        assert counts[True] >= max(100, 0.99 * counts.total())

    def test_a_fiber_never_has_the_frames_of_another(self, recording, ruby):
        recorded = recording(ruby)
        inside, outside = recorded.through("Object#ping"), recorded.through("Object#switches")
        assert inside
        assert outside
        assert not any("ruby_run_node" in stack.user for stack in inside)
        assert all("ruby_run_node" in s.user for s in outside if s.labels["unwind"] == "complete")

    def test_lines_are_those_of_the_calls(self, recording, ruby):
        recorded = recording(ruby)
        stacks = [s for s in recorded.through("Shapes.render") if s.user[-1] == "native_spin"]
        for stack in stacks:
            found = {f.name: f[1:] for f in recorded.source(stack)}
            render, spin = line_with("def self.render"), line_with("def spin")
            assert found["Shapes.render"] == (str(SCRIPT), render + 1, render)
            assert found["block in Shapes.render"][1] == line_with("# the inner block")
            assert found["Object#spin"] == (str(SCRIPT), line_with("# the leaf"), spin)
            assert found["<main>"][1] == line_with("ARGV.drop")
        for count in (100, 3000):  # the larger table is read only if the process still runs
            name = f"Object#long{count}"
            stacks = [s for s in recorded.through(name) if s.user[-1] == "native_spin"]
            lines = {f.line for s in stacks for f in recorded.source(s) if f.name == name}
            assert lines == {count + 2} if count == 100 else lines and lines <= {0, count + 2}

    def test_redefined_methods(self, recording, ruby):
        inner = "Integer#times", "block (2 levels) in Object#redefining", "Object#redefined"
        assert_chain(recording(ruby), *repeated("redefining"), *inner, *SPIN)

    def test_moved_and_freed_code_keeps_its_own_name(self, recording, ruby):
        recorded, counts, seen = recording(ruby), Counter(), set()
        for stack in recorded.stacks:
            if {"GC.compact", "Object#compacting"} & set(stack.user):
                frames = recorded.source(stack)
                made = [f for f in frames if f.file.startswith("made") and "run" in f.name]
                for frame in made:
                    number = frame.file.removeprefix("made").removesuffix("€.rb")
                    assert frame.name.removeprefix("block in ") == f"Made{number}#run{number}"
                    seen.add(number)
                if "GC.compact" in stack.user:
                    counts[bool(made) and stack.labels["unwind"] == "complete"] += stack.samples
        assert len(seen) >= 3
        assert counts[True] >= max(20, 0.99 * counts.total())

    def test_a_stack_past_the_limit_keeps_its_inner_frames_and_is_marked(self, recording, ruby):
        spinning = recording(ruby).ending_in("native_spin")
        deepest = [stack for stack in spinning if stack.user.count("Object#descend") > 999]
        assert {stack.user[:2] for stack in deepest} == {
            ("[incomplete: too-deep]", "Object#descend")
        }

    def test_reused_frames_are_those_of_a_full_walk(self, recording, ruby):
        assert_reuse_is_exact(recording(ruby).path.parent / "raw")

    def test_a_replay_is_the_same(self, recording, ruby):
        recorded = recording(ruby)
        assert replayed(recorded.path.parent).chains() == recorded.chains()

    def test_threads_that_were_already_blocked(self, profiler, library, ruby):
        target = profiler.spawn_ready(*command_of(ruby), SCRIPT, library, 0, "waits")
        tasks = Path(f"/proc/{target.pid}/task")
        wait_until(lambda: sum("pipe" in (t / "wchan").read_text() for t in tasks.iterdir()) == 3)
        recorded = profiler.record("--mode", "offcpu", "--pid", target.pid, "-d", "0.2")
        stacks = recorded.through("native_block")
        assert {stack.labels["unwind"] for stack in stacks} == {"complete"}
        assert {tuple(ruby_frames(recorded, stack)[-4:-2]) for stack in stacks} == {
            ("Object#waits", "Object#block"),
            ("block in Object#waits", "Object#blocked_thread"),
            ("block (2 levels) in Object#waits", "Object#blocked_fiber"),
        }


def test_allocations_and_traced_calls(profiler, tracer, library):
    command = [*command_of(NEWEST), SCRIPT, library, 0, "block", "allocate"]
    chain = ["Object#allocate", "Integer#times", "block in Object#allocate", "Native.allocate"]
    for recorded in (
        profiler.record_after_go(profiler.spawn_ready(*command), "--mode", "heap"),
        tracer.record_after_go(tracer.spawn_ready(*command), "--func", "native_allocate"),
    ):
        stacks = recorded.through("native_allocate")
        assert stacks
        assert all(ruby_frames(recorded, stack)[-5:-1] == chain for stack in stacks)


def test_a_worker_that_was_forked_before_the_recording(profiler, library):
    parent = profiler.spawn_ready(*command_of("debian"), SCRIPT, library, 0.1, "worker")
    worker = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().strip()
    process = profiler.start_recording("--pid", worker)
    parent.communicate(b"!")
    recorded = profiler.finish(process)
    assert_calls(recorded)
    assert {ruby_frames(recorded, stack)[0] for stack in recorded.through("native_spin")} == {
        "<main>"
    }


def test_in_a_container(profiler, library):
    inside = [shutil.copy(each, profiler.folder) for each in (SCRIPT, library)]
    command = in_container(profiler.folder, *command_of("debian"), *inside, 0.1, "calls")
    assert_calls(profiler.record("--", *command))


@pytest.mark.parametrize("version", matrix("4.0.0", "3.3.0", "9.9.9", default=["3.3.0"]))
def test_a_stripped_build_whatever_version_it_claims(profiler, library, version):
    """The classes of 3.3 have another layout, which the process corrects."""
    path = profiler.folder / "libruby.so.4.0"
    run("strip", "-o", path, conda("ruby=4.0") / "lib/libruby.so")
    with path.open("r+b") as file:
        [(address, _)] = find_symbols(Elf(file.fileno()), ["ruby_version"]).values()
        file.seek(address)
        file.write(f"{version}\0".encode())
    command = ["env", f"LD_PRELOAD={path}", *command_of(NEWEST), "--disable-gems"]
    target = profiler.spawn_ready(*command, SCRIPT, library, 0.1, "block", "calls")
    recorded = profiler.record_after_go(target)
    assert_calls(recorded)
    assert str(path) in {recorded.strings[mapping.filename] for mapping in recorded.message.mapping}


def test_the_agent_stores_ruby_frames(profiler, library, stored_by_agent):
    target = profiler.spawn(*command_of("debian"), SCRIPT, library, 600, "calls")
    assert_calls(stored_by_agent(target.pid, windows=2), at_least=3)


@pytest.mark.full
def test_bcc(tmp_path, library):
    with Profiler(tmp_path, "bcc") as profiler:
        target = profiler.spawn_ready(*command_of(NEWEST), SCRIPT, library, 0.3, "block", "calls")
        assert_calls(profiler.record_after_go(target))


@pytest.mark.full
def test_an_old_version_gives_native_frames_and_one_warning(profiler):
    command = [conda("ruby=2.7") / "bin/ruby", "-e", "5_000_000.times { |n| n.to_s }"]
    recorded = profiler.record("--", *command)
    assert recorded.stderr.count("shows native frames only: it runs Ruby 2.7") == 1
    assert recorded.samples("[incomplete: runtime-unsupported]") >= 0.8 * recorded.samples()
