"""Programs that the reader of Ruby's frames was not built on: RDoc, and brief scripts."""

import json
from collections import Counter

import pytest
import versus_py_spy as spy

from support.ruby import command_of, each_build, ruby_frames
from support.tools import PROGRAMS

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
        if frames or (has_reason and stack.labels["unwind"] != "lost"):
            counts[not has_reason and "[unknown]" not in frames] += stack.samples
    return counts[True] / counts.total(), counts.total()


@each_build
def test_rdoc_is_complete_and_named(profiler, ruby):
    recorded = profiler.record_after_go(start_rdoc(profiler, ruby, 1))
    assert recorded.samples("RDoc::RDoc#document") >= max(200, 0.9 * recorded.samples())
    assert share_with_named_frames(recorded)[0] >= 0.98, recorded.stats["ended_in"]


def test_brief_scripts_that_load_and_free_code(profiler):
    command = [*command_of("debian"), "--disable-gems", "-e"]
    runner = "20.times { system(*ARGV) or abort }"
    recorded = profiler.record("--", *command, runner, "--", *command, BRIEF_SCRIPT)
    share, samples = share_with_named_frames(recorded)
    assert samples >= 100
    assert share >= 0.98, recorded.stats["reasons"]
    assert recorded.samples("ERB#initialize")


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
