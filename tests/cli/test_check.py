"""`ebpfprof check`."""

import subprocess

import pytest

from support.profiler import EBPFPROF
from support.tools import CROSS_GCC, assemble, run

pytestmark = pytest.mark.reference


def check(*arguments, status=0):
    done = subprocess.run(
        [EBPFPROF, "check", *arguments], capture_output=True, text=True, check=False
    )
    assert done.returncode == status, done.stderr
    return done.stdout or done.stderr


def rows(report):
    """Maps each table to (entries, covers, compared, disagree)."""
    lines = [
        line.split() for line in report.splitlines() if line.startswith(".") and ":" not in line
    ]
    return {name: tuple(figures) for name, *figures in lines}


def test_coverage_and_a_wrong_entry(tmp_path):
    source = """
    right: .cfi_startproc; push %rbx; .cfi_def_cfa_offset 16; pop %rbx; .cfi_def_cfa_offset 8; ret
           .cfi_endproc
    wrong: .cfi_startproc; push %rbx; .cfi_def_cfa_offset 24; pop %rbx; .cfi_def_cfa_offset 8; ret
           .cfi_endproc
    bare:  nop; nop; ret
    odd:   .cfi_startproc; .cfi_escape 0x3f; nop; nop; ret; .cfi_endproc
    """
    report = check(assemble(source, tmp_path / "a.so"))
    assert "x86_64, 12 bytes of code" in report
    assert rows(report) == {".eh_frame": ("3", "50.0%", "2", "1")}
    assert "unsupported-opcode in 1 of its entries" in report
    assert "at 0x1004 in wrong:\n  table: CFA = sp+24, return address at CFA-8\n" in report


# 32-bit ARM has two kinds of table of its own. The other CPUs all use .eh_frame.
@pytest.mark.parametrize(
    "cpu",
    [c if c in ("arm", "arm64") else pytest.param(c, marks=pytest.mark.full) for c in CROSS_GCC],
)
def test_a_compilers_tables_agree_with_its_code(build, cpu):
    flags = ("-g", "-funwind-tables") if cpu == "arm" else ("-fasynchronous-unwind-tables",)
    report = check(build("family.c", *flags, compiler=CROSS_GCC[cpu]))
    assert f": {cpu}, " in report
    assert set(rows(report)) == ({".debug_frame", ".ARM.exidx"} if cpu == "arm" else {".eh_frame"})
    for _, covers, compared, disagree in rows(report).values():
        assert (float(covers[:-1]) > 50, int(compared) >= 4, disagree) == (True, True, "0"), report


def test_no_tables(tmp_path):
    assert "no unwind tables" in check(assemble("ret", tmp_path / "a.so"))


def test_invalid_files(build, tmp_path):
    (tmp_path / "script").write_text("#!/bin/sh\n")
    (tmp_path / "cut").write_bytes(build("chain.c").read_bytes()[:2000])
    run("gcc", "-c", "-xc", "/dev/null", "-o", tmp_path / "object.o")
    for name, message in [
        ("script", "not a little-endian ELF file"),
        ("cut", "is truncated"),
        ("object.o", "give the linked program"),
        ("missing", "check the path"),
        (".", "check the path"),
    ]:
        assert message in check(tmp_path / name, status=1)
