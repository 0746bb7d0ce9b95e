"""javac, recorded by ebpfprof and by the JDK's own Flight Recorder at the same time."""

import re
from collections import Counter

import pytest

from support.java import (
    NEWEST,
    VERSIONS,
    home,
    is_complete,
    java,
    javac_arguments,
    record,
    share,
    start,
)
from support.tools import run

pytestmark = [pytest.mark.live, pytest.mark.reference, pytest.mark.full]

SETTINGS = """<?xml version="1.0" encoding="UTF-8"?>
<configuration version="2.0"><event name="jdk.ExecutionSample">
<setting name="enabled">true</setting><setting name="period">2 ms</setting>
</event></configuration>"""


def leaves_by_jfr(path):
    options = ["--events", "jdk.ExecutionSample", "--stack-depth", "1"]
    text = run(home(NEWEST) / "bin" / "jfr", "print", *options, path)
    return Counter(
        re.findall(r'sampledThread = "main".*?stackTrace = \[\s*([^(\s]+)\(', text, re.S)
    )


def leaves_by_ebpfprof(recorded, stacks):
    """JFR samples a thread only while it runs Java code. A dispatch stub counts for its caller."""
    leaves = Counter()
    for stack in filter(is_complete, stacks):
        leaf = recorded.source(stack)[-2 if stack.user[-1] == "vtable chunks" else -1]
        if leaf.file.endswith(".java"):
            leaves[leaf.name] += stack.samples
    return leaves


@pytest.mark.timeout(900)
@pytest.mark.parametrize("version", VERSIONS)
def test_the_hottest_methods_of_javac_are_jfrs(profiler, classes, tmp_path, version):
    flags = ["-XX:+UnlockDiagnosticVMOptions", "-XX:+DebugNonSafepoints", "-XX:+UseSerialGC"]
    arguments = javac_arguments(min(version, NEWEST), tmp_path, "time", "time/chrono", "time/zone")
    target, _ = start(profiler, java(home(version), classes, *flags, "demo.Rebuild", *arguments))
    (tmp_path / "only.jfc").write_text(SETTINGS)
    jcmd = (home(NEWEST) / "bin" / "jcmd", target.pid)
    run(*jcmd, "JFR.start", "name=all", f"settings={tmp_path}/only.jfc")
    recorded = record(profiler, target.pid, 12_000, "-F", 499)
    run(*jcmd, "JFR.stop", "name=all", f"filename={tmp_path}/all.jfr")
    target.kill()

    stacks = [stack for stack in recorded.stacks if stack.labels["thread"] == "java"]
    ours, theirs = leaves_by_ebpfprof(recorded, stacks), leaves_by_jfr(tmp_path / "all.jfr")
    assert share(stacks, is_complete) >= 0.98, recorded.stats["ended_in"]
    # Most of the ten have about 1% each, and JFR places or drops samples in prologues and stubs
    # in ways that differ between versions. So ranks are compared loosely, and shares closely.
    hottest = [dict(leaves.most_common(10)).keys() for leaves in (ours, theirs)]
    assert len(hottest[0] & hottest[1]) >= 5
    for name in hottest[0] | hottest[1]:
        assert abs(ours[name] / ours.total() - theirs[name] / theirs.total()) < 0.025, name
