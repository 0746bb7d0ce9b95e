"""Debian's Erlang on arm64, and on the oldest kernel."""

import tarfile

import pytest
from guests.machines import triple_of, vagrant_run

from support.beam import CASES, SOURCE, assert_exact, own_frames
from support.debian import debian
from support.profiles import Recorded
from support.tools import compile_program, run

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

SCRIPT = f"""
set -e
share=$PWD
tar -xf erlang.tar -C /tmp
cd /tmp
export ROOTDIR=/tmp/erlang BINDIR=$(echo /tmp/erlang/erts-*/bin) EMU=beam LD_LIBRARY_PATH=/tmp/lib
start() {{
    mkfifo ready
    $BINDIR/erlexec -boot ./start_clean +S 1 +sbwtdcpu none -noshell -run chain main "$@" >ready &
    read line <ready
    rm ready
}}
cp erlang/releases/*/start_clean.boot .
start {" ".join(CASES)}
ebpfprof --pid $! -F 49 -d 20 -o $share/cpu.pb.gz
kill -9 $!
start dirty_nap nap
ebpfprof --pid $! --mode offcpu -d 1 -o $share/offcpu.pb.gz
kill -9 $!
"""


@pytest.mark.parametrize(("guest", "arch"), [("arm64", "arm64"), ("x86_64-5.10", "amd64")])
def test_chains(guest, arch, tmp_path):
    root, triple = debian("bookworm", arch, "erlang-base", "erlang-dev"), triple_of(guest)
    flags = "-shared", "-fPIC", f"-I{root}/usr/lib/erlang/usr/include"
    compile_program("beam/chain.c", tmp_path / "chain.so", *flags, compiler=f"{triple}-gcc")
    run("erlc", "-o", tmp_path, SOURCE)
    with tarfile.open(tmp_path / "erlang.tar", "w", dereference=True) as archive:
        for part in ("erts-*/bin", "releases", "lib/kernel-*/ebin", "lib/stdlib-*/ebin"):
            [path] = root.glob(f"usr/lib/erlang/{part}")
            archive.add(path, path.relative_to(root / "usr/lib"))
        for name in ("tinfo", "stdc++", "z"):
            library = min(root.glob(f"**/{triple}/lib{name}.so.*"))
            archive.add(library, f"lib/{library.name}")
        for name in ("chain.so", "chain.beam"):
            archive.add(tmp_path / name, name)
    done = vagrant_run(guest, "--share", tmp_path, "--timeout=1000", "--", "sh", "-c", SCRIPT)
    assert done.returncode == 0, done.stderr.decode()

    recorded = Recorded(tmp_path / "cpu.pb.gz")
    assert_exact(recorded, at_least=200)
    natives = {tuple(own_frames(stack)) for stack in recorded.ending_in("native_leaf")}
    assert natives == {("run", "nif", "nif_caller"), ("run", "dirty", "dirty_caller")}
    naps = Recorded(tmp_path / "offcpu.pb.gz").through("native_nap")
    assert {tuple(own_frames(stack)) for stack in naps} == {("run", "nap"), ("run", "dirty_nap")}
