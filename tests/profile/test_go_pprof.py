"""The real `go tool pprof` checks our files."""

import re
import shutil

import pytest
from elftools.elf.elffile import ELFFile

from support.debug_forms import TRUTH
from support.profiles import MAIN
from support.tools import go_pprof, run, symbols_of

pytestmark = pytest.mark.live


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
    assert re.match(r"File: frames\nBuild ID: [0-9a-f]{40}\n(ebpfprof: .*\n)*Type: cpu\n", traces)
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
    assert table["middle"][1] == after.samples("middle") - before.samples("middle")


def test_disassembly_of_a_file_with_64k_pages(profiler, build):
    program = build("chain.c", "-no-pie", "-fuse-ld=lld", "-Wl,-z,max-page-size=65536")
    listing = go_pprof("-disasm=leaf", program, profiler.record("--", program).path)
    assert "ROUTINE ======================== leaf" in listing
    assert re.search(r"[0-9a-f]+: (mov|add)", listing, re.IGNORECASE)
    start, size = symbols_of(program)["leaf"]
    sampled = re.findall(r"[\d.]+ms +[\d.]+ms +([0-9a-f]+): ", listing)
    assert {start <= int(address, 16) < start + size for address in sampled} == {True}


def test_empty_profile(profiler):
    recorded = profiler.record("--event", "major-faults", "-d", "1ms", "--", "sleep", "0.1")
    assert "Type: major_faults" in go_pprof("-top", recorded.path)


once = pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)


@once
@pytest.mark.parametrize("flags", [("-pie",), ("-pie", "-fuse-ld=lld"), ("-no-pie",)], ids=str)
def test_list_and_disasm(profiler, build, flags):
    program = build("inlined.c", "-g", *flags)
    recorded = profiler.record("--", program)
    counted = ("-sample_index=samples", program, recorded.path)
    for frame in TRUTH[1:]:
        listing = go_pprof(f"-list=^{frame.name}$", *counted)
        assert re.search(rf" \d+ +{frame.line}:.*/\* in {frame.name} \*/", listing), listing

    instructions = re.findall(
        r"^ +\S+ +(\d+) +[0-9a-f]+: ", go_pprof("-disasm=leaf", *counted), re.MULTILINE
    )
    assert sum(map(int, instructions)) == recorded.samples("leaf") > 30


@once
@pytest.mark.parametrize("flags", [("-pie",), ("-no-pie",)], ids=str)
def test_a_stripped_program_is_named_later(profiler, build, tmp_path, flags):
    # Go's reader of lines misses a function that lies below the others of its unit.
    program = build("chain.c", "-g", "-fno-reorder-functions", *flags)
    run("strip", program, "-o", tmp_path / "stripped")
    recorded = profiler.record("--", tmp_path / "stripped")
    (tmp_path / "stripped").unlink()
    assert "middle" not in recorded.strings
    assert recorded.strings[recorded.message.mapping[0].build_id] in run("readelf", "-n", program)
    traces = go_pprof("-traces", "-symbolize=force", program, recorded.path)
    assert re.search(r"ms +leaf\n +middle\n +outer\n +main\n", traces)


@once
def test_a_stripped_library_is_named_later(profiler, build, tmp_path):
    plugin, place = build("plugin.c", "-g", "-shared", "-fPIC", "-DNAME=hidden"), tmp_path / "a.so"
    run("strip", plugin, "-o", place)
    recorded = profiler.record("--", build("family.c"), "plugins", place)
    assert "hidden" not in recorded.strings
    assert run("readelf", "-n", plugin).split()[-1] in recorded.strings
    shutil.copy(plugin, place)  # Go's pprof cannot check build ids, and so searches no folder
    traces = go_pprof("-traces", "-symbolize=force", recorded.path)
    assert re.search(r"ms +hidden\n +run\n +runs_plugin\n", traces)


@once
def test_build_id_and_file_offset_are_enough_for_any_tool(profiler, build, tmp_path):
    """lld's link addresses differ from its file offsets."""
    plugin = build("plugin.c", "-g", "-shared", "-fPIC", "-DNAME=hidden", "-fuse-ld=lld")
    run("strip", plugin, "-o", tmp_path / "a.so")
    recorded = profiler.record("--", build("family.c"), "plugins", tmp_path / "a.so")
    stack = max(recorded.through("run"), key=lambda stack: stack.samples)
    leaf = stack.locations[len(stack.kernel)]
    mapping = recorded.mapping_of(leaf)
    assert recorded.strings[mapping.build_id] == run("readelf", "-n", plugin).split()[-1]
    with plugin.open("rb") as file:
        [code] = [s for s in ELFFile(file).iter_segments("PT_LOAD") if s["p_flags"] & 1]
    offset = leaf.address - mapping.memory_start + mapping.file_offset
    address = offset - code["p_offset"] + code["p_vaddr"]
    assert run("addr2line", "-fse", plugin, hex(address)).split()[:2] == ["hidden", "plugin.c:5"]
