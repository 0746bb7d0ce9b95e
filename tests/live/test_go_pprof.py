"""The real `go tool pprof` is the judge of our files."""

import re
import shutil

from support.profiles import MAIN
from support.tools import go_pprof


def top(*arguments):
    """Function to (flat, cumulative) samples."""
    text = go_pprof("-top", "-sample_index=samples", "-nodefraction=0", *arguments)
    rows = re.findall(r"^ *(-?\d+) +\S+% +\S+% +(-?\d+) +\S+% +(.+)$", text, re.MULTILINE)
    return {name: (int(flat), int(cumulative)) for flat, cumulative, name in rows}


def test_top_and_traces(profiler, build):
    recorded = profiler.record("--", build("frames.c"), "unknown-opcode")
    table = top(recorded.path)
    for function in ("leaf", "main", "brief_leaf", "[incomplete: unsupported-opcode]"):
        assert table[function][1] == recorded.samples(function) > 0
    assert sum(flat for flat, _ in table.values()) == recorded.samples()

    traces = go_pprof("-traces", recorded.path)
    assert re.match(r"File: frames\nBuild ID: [0-9a-f]{40}\nType: cpu\n", traces)
    assert re.search(
        r"ms +leaf\n" + "".join(rf" +{name}\n" for name in reversed(MAIN)) + "-", traces
    )
    assert re.search(r"unwind: +complete\n", traces)


def test_tagfocus(profiler, build):
    recorded = profiler.record_after_go(profiler.spawn_ready(build("family.c"), "born-later"))
    by_name = top("-tagfocus=thread=worker", recorded.path)
    assert by_name["in_thread"][1] == recorded.samples("in_thread")
    assert "in_child" not in by_name

    child = recorded.through("in_child")[0].labels["pid"]
    by_number = top(f"-tagfocus=pid={child}", recorded.path)
    assert by_number["in_child"][1] == recorded.samples("in_child")
    assert "in_parent" not in by_number


def test_diff_base(profiler, build, tmp_path):
    before = profiler.record("--", build("chain.c"), 100)
    base = shutil.copy(before.path, tmp_path / "base.pb.gz")
    after = profiler.record("--", build("chain.c"), 400)
    table = top(f"-diff_base={base}", after.path)
    assert table["middle"] == (0, after.samples("middle") - before.samples("middle"))


def test_disassembly_of_a_file_with_64k_pages(profiler, build):
    # Go 1.19 disassembles only programs that run at their link addresses.
    program = build("chain.c", "-no-pie", "-fuse-ld=lld", "-Wl,-z,max-page-size=65536")
    listing = go_pprof("-disasm=leaf", program, profiler.record("--", program).path)
    assert "ROUTINE ======================== leaf" in listing
    assert re.search(
        r"\d+(\.\d+)?ms +\d+(\.\d+)?ms +[0-9a-f]+: (mov|add|jmp)", listing, re.IGNORECASE
    )


def test_empty_profile(profiler):
    recorded = profiler.record("--event", "major-faults", "-d", "1ms", "--", "sleep", "0.1")
    assert "Type: major_faults" in go_pprof("-top", recorded.path)
