"""The API's parts that need no kernel."""

import os
import subprocess
import sys
from struct import pack

import pytest

import ebpfprof
from ebpfprof.profile import pprof

from support.flame_profiles import changed
from support.tools import assemble, symbols_of

FOLDED = "main;parse;read 5\nmain;parse 3\nmain;draw;draw 2\n"


@pytest.fixture
def profile(tmp_path):
    (tmp_path / "a.folded").write_text(FOLDED)
    return ebpfprof.load(tmp_path / "a.folded")


def rows(hotspots):
    return [(each.function, each.self_weight, each.total_weight) for each in hotspots]


def test_importing_imports_nothing_more():
    script = "import sys, ebpfprof; print([m for m in sys.modules if 'ebpfprof.' in m])"
    assert subprocess.check_output([sys.executable, "-P", "-c", script]) == b"[]\n"


def test_every_name_is_there_and_documented():
    assert all(getattr(ebpfprof, name).__doc__ for name in ebpfprof.__all__)
    assert not hasattr(ebpfprof, "Session")


def test_reading(profile):
    assert profile.total == 10
    assert rows(profile.top()) == [("read", 5, 5), ("parse", 3, 8), ("draw", 2, 2), ("main", 0, 10)]
    assert rows(profile.top(2, by="total")) == [("main", 0, 10), ("parse", 3, 8)]
    stacks = {" ".join(f.function for f in s.frames): s.weight for s in profile.stacks()}
    assert stacks == {"read parse main": 5, "parse main": 3, "draw draw main": 2}


def test_ties_are_sorted_by_name_as_in_a_report(report, tmp_path):
    (tmp_path / "ties.folded").write_text("z 1\nz;a 1\nb 1\n")
    ranked = rows(ebpfprof.load(tmp_path / "ties.folded").top())
    assert ranked == report.top("ties.folded")[1] == [("a", 1, 1), ("b", 1, 1), ("z", 1, 2)]


def test_filter_merge_and_save(profile, tmp_path):
    part = profile.filter(focus="^pa", ignore="read")
    ebpfprof.merge(each for each in (profile, part, part)).save(tmp_path / "sum.pb.gz")
    assert rows(ebpfprof.load(tmp_path / "sum.pb.gz").top(1)) == [("parse", 9, 14)]
    assert (profile.total, part.total) == (10, 3)


def test_folded_stacks_merge_with_a_cpu_profile(profile, tmp_path):
    (tmp_path / "cpu.pb.gz").write_bytes(b"".join(pprof.encode(changed())))
    both = ebpfprof.merge([profile, ebpfprof.load(tmp_path / "cpu.pb.gz")])
    assert both.sample_type == "samples"
    assert {"parse", "grew"} <= {each.function for each in both.top(None)}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda p: ebpfprof.load("nowhere.pb.gz"), "cannot read nowhere.pb.gz"),
        (lambda p: ebpfprof.merge([]), "nothing to merge"),
        (lambda p: p.save("a.txt"), "end its name in .pb.gz"),
        (lambda p: p.save("nowhere/a.folded"), "folder does not exist"),
        (lambda p: p.filter(sample_type="heap"), "no sample type heap"),
        (lambda p: p.top(by="flat"), "self or total"),
        (lambda p: ebpfprof.record(pid=os.getpid(), command=["true"]), "several targets"),
        (lambda p: ebpfprof.record(command="make -j8"), "give a list"),
        (lambda p: ebpfprof.record(frequency=0), "^frequency: invalid value '0'"),
        (lambda p: ebpfprof.record(pid=[]), "^pid: invalid value ''"),
        (lambda p: ebpfprof.record(mode="trace"), "^mode: invalid value 'trace': .* cpu, offcpu"),
        (lambda p: ebpfprof.record(debug_dirs=["nowhere"]), "^debug_dirs: nowhere is not a folder"),
        (lambda p: ebpfprof.record(sample_bytes=1), "use --mode heap"),
        (lambda p: ebpfprof.record(user="nobody"), "--user is for a command"),
        (lambda p: ebpfprof.record(command=["no-such-program"]), "command not found"),
        (lambda p: ebpfprof.load("a\0b"), "null character"),
        (lambda p: ebpfprof.Unwinder({}), "no files"),
        (lambda p: ebpfprof.Unwinder({"nowhere": 0}), "not a readable file"),
        (lambda p: ebpfprof.record(duration="1.5s"), "duration: .* give seconds"),
        (lambda p: ebpfprof.Unwinder({__file__: 0}), "not a little-endian ELF file"),
    ],
)
def test_invalid_calls(profile, mistake, message):
    before = os.listdir("/proc/self/fd")
    with pytest.raises(ebpfprof.ProfilerError, match=message):
        mistake(profile)
    assert set(os.listdir("/proc/self/fd")) <= set(before)


def test_helper_that_cannot_run(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(ebpfprof.ProfilerError, match="ended early, with status 1"):
        ebpfprof.record()


def test_unwinder_reports_why_it_stopped(tmp_path):
    source = """
        .type leaf, @function; leaf: .cfi_startproc; ret; .cfi_endproc; .size leaf, . - leaf
        .type root, @function; root: .cfi_startproc; .cfi_undefined rip
        call leaf; back: ud2; .cfi_endproc; .size root, . - root"""
    path, base, sp = assemble(source, tmp_path / "library.so"), 0x7F00_0000_0000, 0x7FFF_0000
    at = {name: base + address for name, (address, _) in symbols_of(path).items()}
    registers = {"RIP": at["leaf"], "sp": sp}
    with ebpfprof.Unwinder({path: base}) as unwinder:

        def walk(*arguments):
            found = unwinder.unwind(registers, *arguments)
            assert bool(found.explanation) != found.is_complete
            return [(f.function, f.address + base) for f in found.frames], found.ending

        leaf, root = ("leaf", at["leaf"]), ("root", at["back"] - 1)
        assert walk(pack("<Q", at["back"])) == ([leaf, root], "complete")
        assert walk(pack("<QQ", 0, at["back"]), sp - 8) == ([leaf, root], "complete")
        assert walk(b"") == ([leaf], "copy-limit")
        assert walk(pack("<Q", 0x1234)) == ([leaf], "bad-pc")
        [unknown] = unwinder.unwind({"pc": -1, "sp": sp}, b"").frames
        assert unknown.function == "[unknown]"
        for wrong, message in [({"pc": 1}, "without rsp"), ({"x0": 1}, "unknown register")]:
            with pytest.raises(ebpfprof.ProfilerError, match=message):
                unwinder.unwind(wrong, b"")
    with pytest.raises(ebpfprof.ProfilerError, match="closed"):
        unwinder.unwind(registers, b"")
    with pytest.raises(ebpfprof.ProfilerError, match="overlaps"):
        ebpfprof.Unwinder({path: base, str(path): base})
