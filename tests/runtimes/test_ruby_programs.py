"""Programs that the reader of Ruby's frames was not built on: RDoc, and brief scripts."""

import json
from collections import Counter

import pytest
import versus_py_spy as spy

from support.agents import RunningAgent
from support.profiler import EBPFPROF
from support.profiles import Recorded
from support.ruby import NEWEST, command_of, each_build, ruby_frames
from support.tools import PROGRAMS, run

pytestmark = pytest.mark.live

# It takes 20 to 30 ms, most of it to load code that is then freed.
BRIEF_SCRIPT = "require 'optparse'; require 'erb'; ERB.new('<%= 1 %>' * 200).result"


def start_rdoc(profiler, ruby, *arguments):
    script = PROGRAMS / "rbdoc.rb"
    return profiler.spawn_ready(*command_of(ruby), script, profiler.folder / "html", *arguments)


def share_with_named_frames(recorded):
    """Of the samples in which Ruby code runs. Without frames, such a sample has a reason."""
    counts = Counter()
    for stack in recorded.stacks:
        frames = ruby_frames(recorded, stack)
        has_reason = any(name.startswith("[incomplete") for name in stack.user)
        if frames or has_reason:
            counts[not has_reason and "[unknown]" not in frames] += stack.samples
    return counts[True] / counts.total(), counts.total()


@each_build
def test_rdoc_is_complete_and_named(profiler, ruby):
    recorded = profiler.record_after_go(start_rdoc(profiler, ruby, 1))
    assert recorded.samples("RDoc::RDoc#document") >= max(200, 0.9 * recorded.samples())
    assert share_with_named_frames(recorded)[0] >= 0.98, recorded.stats["ended_in"]


def assert_scripts_have_their_frames(recorded, samples):
    share, count = share_with_named_frames(recorded)
    assert count >= samples
    assert share >= 0.98, recorded.stats
    assert recorded.samples("ERB#initialize")


def start_scripts(profiler, ruby, count):
    """A Ruby that is not sampled much runs them, once it has read a byte."""
    command = [*command_of(ruby), "--disable-gems", "-e"]
    runner = f"puts 'ready'; $stdout.flush; $stdin.getc; {count}.times {{ system(*ARGV) or abort }}"
    return profiler.spawn_ready(*command, runner, "--", *command, BRIEF_SCRIPT)


def test_brief_scripts_have_their_frames(profiler):
    recorded = profiler.record_after_go(start_scripts(profiler, "debian", 20))
    assert_scripts_have_their_frames(recorded, samples=100)


@pytest.mark.full
@pytest.mark.parametrize("ruby", ["debian", NEWEST])
def test_brief_scripts_from_a_shell(profiler, ruby):
    """The first few run before ebpfprof has seen Ruby's file."""
    loop = ["sh", "-c", 'for n in $(seq 400); do "$@"; done', "sh"]
    recorded = profiler.record("--", *loop, *command_of(ruby), "--disable-gems", "-e", BRIEF_SCRIPT)
    assert_scripts_have_their_frames(recorded, samples=2000)


@pytest.mark.full
def test_brief_scripts_under_the_agent(profiler):
    runner = start_scripts(profiler, "debian", 200)
    options = ["--store", "store", "--interval", "1s", "-F", 999, "--listen", "127.0.0.1:0"]
    agent = RunningAgent(profiler, "--pid", runner.pid, *options)
    runner.communicate(b"!")
    agent.stop()
    stored = profiler.folder / "stored.pb.gz"
    run(EBPFPROF, "query", "--store", profiler.folder / "store", "-o", stored)
    assert_scripts_have_their_frames(Recorded(stored), samples=1000)


@pytest.mark.full
def test_the_hottest_methods_agree_with_stackprof(profiler):
    """It looks at the stack only where Ruby checks for interrupts, so it is not exact."""
    output = profiler.folder / "stackprof.json"
    recorded = profiler.record_after_go(start_rdoc(profiler, "debian", 10, output))
    ours, theirs = Counter(), Counter()
    for stack in recorded.through("RDoc::RDoc#document"):
        ours[ruby_frames(recorded, stack)[-1].rpartition(" in ")[2]] += stack.samples
    for name, samples in json.loads(output.read_text()):
        theirs[name.rpartition(" in ")[2]] += samples
    gaps = spy.gaps(ours, theirs)
    assert all(gap <= 5 * error + 0.03 for gap, error in gaps.values()), gaps
