"""Real profiles by Go and by gperftools, with `go tool pprof` as the reference."""

import gzip
import os
import re
import shutil
from array import array

import pytest

import ebpfprof

from support.reports import go_top
from support.tools import PROGRAMS, compile_program, go_pprof, run, system_library


@pytest.fixture(scope="module")
def go(tmp_path_factory):
    folder = tmp_path_factory.mktemp("go")
    run("go", "build", "-o", folder / "program", PROGRAMS / "profiled.go", cwd=folder)
    run(folder / "program", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def gperftools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gperftools")
    program = compile_program("profiled.c", folder / "program", "-O1", "-gdwarf-4")
    for library, settings in (
        ("libprofiler.so.0", {"CPUPROFILE": "cpu.prof", "CPUPROFILE_FREQUENCY": "1000"}),
        ("libtcmalloc.so.4", {"HEAPPROFILE": "program"}),
    ):
        run(program, cwd=folder, env=settings | {"LD_PRELOAD": str(system_library(library))})
    (folder / "program.0001.heap").rename(folder / "heap.prof")
    return folder


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ((), ()),
        (("--sort", "total"), ("-cum",)),
        (("--no-inline",), ("-noinlines",)),
        (("--focus", "descend"), ("-focus=descend",)),
        (("--focus", "(*Tree).descend"), ("-focus=descend",)),
        (("--ignore", r"pprof\.Do|syscall"), (r"-ignore=pprof\.Do|syscall",)),
        (("--label", "phase=tree"), ("-tagfocus=phase=tree", "-relative_percentages")),
        (("--label", "phase!=tree"), ("-tagignore=phase=tree", "-relative_percentages")),
    ],
)
def test_go_cpu_profile(report, go, ours, theirs):
    whole, rows = report.top(go / "cpu.pb.gz", *ours)
    assert (whole, rows) == go_top(*theirs, go / "cpu.pb.gz")
    assert "main.spin" in [name for name, *_ in rows]


@pytest.mark.parametrize("kind", ["inuse_space", "alloc_space", "alloc_objects"])
def test_go_heap_profile(report, go, kind):
    unit = "B" if kind.endswith("space") else "count"
    ours = report.top(go / "heap.pb.gz", "--sample-type", kind)
    assert ours == go_top(f"-sample_index={kind}", go / "heap.pb.gz", unit=unit)
    assert "main.(*Tree).descend" in [name for name, *_ in ours[1]]


def test_merging_and_converting(report, go, tmp_path):
    cpu, plain = go / "cpu.pb.gz", tmp_path / "plain"
    plain.write_bytes(gzip.decompress(cpu.read_bytes()))
    ours = report.top(cpu, "-o", "both.pb.gz", "-o", "both.folded", plain)
    assert ours == go_top(cpu, plain) == go_top("both.pb.gz")
    assert report.top("both.folded", cpu) == report.top(cpu, cpu, cpu, "--sample-type", "samples")
    report(cpu, plain, "--sample-type", "cpu", "-o", "time.folded")
    assert report.top("time.folded") == ours


def test_callers_and_callees_equal_go_pprof(report, go):
    ours = report(go / "cpu.pb.gz", "--callers", "main.(*Tree).descend", "--exact")
    theirs = go_pprof(
        "-peek=descend$", "-unit=ns", "-nodefraction=0", "-edgefraction=0", go / "cpu.pb.gz"
    )
    calls = re.findall(r"(\d+)ns +\S+% \|   (\S+)", theirs)
    assert len(calls) >= 2
    assert sorted(re.findall(r"(?m)^ (\d+) \S+% (\S+\.\S+)$", ours)) == sorted(calls)


def test_source_equals_go_pprof(report, go):
    ours = report(go / "cpu.pb.gz", "--source", "main.spin", "--exact")
    theirs = go_pprof("-list=main.spin$", "-unit=ns", go / "cpu.pb.gz")
    lines = re.findall(r"(?m)^ *(?:(\d+)ns|\.) +(\d+)ns +(\d+):\s*(.*)", theirs)
    assert lines
    assert re.findall(r"(?m)^ (?:(\d+) \S+% )?(\d+) \S+% (\d+) (.*)", ours) == lines


def of_program(top):
    """Go's pprof cannot name the C library."""
    whole, rows = top
    return whole, [row for row in rows if row[0] in ("main", "keep", "churn", "spin")]


def test_gperftools_cpu_profile(report, gperftools):
    ours = of_program(report.top(gperftools / "cpu.prof"))
    assert ours == of_program(go_top(gperftools / "program", gperftools / "cpu.prof"))
    assert {name for name, *_ in ours[1]} == {"spin", "churn", "keep", "main"}
    assert "sink += i;" in report(gperftools / "cpu.prof", "--source", "spin")
    ebpfprof.load(gperftools / "cpu.prof").save("named.pb.gz")
    assert of_program(report.top("named.pb.gz")) == ours


def test_gperftools_heap_profile(report, gperftools):
    files = (gperftools / "program", gperftools / "heap.prof")
    held = of_program(report.top(files[1]))
    assert held == of_program(go_top(*files, unit="B"))
    assert held[1][0] == ("keep", 60_000, 60_000)
    made = of_program(report.top(files[1], "--sample-type", "alloc_space"))
    assert made == of_program(go_top("-sample_index=alloc_space", *files, unit="B"))
    assert made[1][0] == ("churn", 3_000_000, 3_000_000)


def test_a_sampled_heap_is_scaled_as_go_does(report, gperftools, tmp_path):
    text = (gperftools / "heap.prof").read_text().replace("@ heapprofile", "@ heap_v2/524288")
    (tmp_path / "sampled").write_text(text, newline="\r\n")
    ours = of_program(report.top("sampled"))
    assert ours == of_program(go_top(gperftools / "program", "sampled", unit="B"))
    assert ours[0] > 60 * 524288


def test_other_word_sizes_and_orders(report, tmp_path):
    words = array("I", [0, 3, 0, 1000, 0, 7, 3, 0x1010, 0x1010, 0x9000, 0, 1, 0])
    for _ in range(2):
        words.byteswap()
        (tmp_path / "cpu").write_bytes(bytes(words) + b"1000-2000 r-xp 0 00:00 1 /gone/app\n")
        assert report.top("cpu") == (7e6, [("[app]", 7e6, 7e6), ("<unknown>", 0, 7e6)])
        assert "no names for /gone/app" in report.stderr


@pytest.mark.parametrize("name", ["cpu.prof", "heap.prof"])
def test_cut_gperftools_files(report, gperftools, tmp_path, name):
    whole = (gperftools / name).read_bytes()
    for length in (30, 100, whole.index(b" r--p") - 30, len(whole) - 3):
        (tmp_path / name).write_bytes(whole[:length])
        assert report(name, status=1).startswith(f"{name} is cut short")


def test_a_file_without_build_id_must_fit(report, gperftools, tmp_path):
    program, recorded = tmp_path / "program", os.fsencode(gperftools / "program")
    data = (gperftools / "cpu.prof").read_bytes().replace(recorded, os.fsencode(program))
    (tmp_path / "cpu").write_bytes(data)
    shutil.copy(gperftools / "program", program)
    os.utime("cpu", (1000, 1000))
    assert "[program]" in report("cpu")
    assert "is newer than the profile" in report.stderr
    assert " spin " in report("cpu", "--debug-dir", gperftools)
    shutil.copy("/bin/sh", program)
    assert "[program]" in report("cpu")
    assert "is not laid out as it was" in report.stderr
