"""The records of brief processes are left out, unless a sample could need them."""

import mmap
import os
import shutil
import subprocess
import time
from contextlib import closing
from struct import pack

import pytest

from ebpfprof.capture.bpf.pid_filter import FAMILY, NEEDED, PID_LIMIT, PidFilter
from ebpfprof.capture.files import KEEP_LONGER_S, MountNamespaces
from ebpfprof.capture.rings.sideband import SidebandDecoder
from ebpfprof.fs import PathHandle
from ebpfprof.fs.mounts import permanent_mounts

SHELL = os.getpid()
END = 100


def task(kind, time, pid, parent, tid=None):
    return pack("<IHHIIIIQQ", kind, 0, 40, pid, parent, tid or pid, parent, time, time)


def life(pid, parent, start, end):
    executed = pack("<IHHII8sQ", 3, 1 << 13, 32, pid, pid, b"true", start + 1)
    return [task(7, start, pid, parent), executed, task(4, end, pid, parent)]


@pytest.fixture(scope="module")
def reaped():
    """Three pids that no process has."""
    return [int(subprocess.check_output(["sh", "-c", "echo $$"])) for _ in range(3)]


def decoded_pids(records, pids, sampled=()):
    targets = PidFilter(mmap.mmap(-1, PID_LIMIT))
    for pid in [SHELL, *pids]:
        targets.set(pid, FAMILY | NEEDED if pid in sampled else FAMILY)

    def decode(ordered):
        decoder = SidebandDecoder(targets, None)
        decoder.skips_unsampled = True
        return decoder.decode(b"".join(ordered), END)

    assert decode(records) == decode(records[::-1])  # each CPU has its own ring
    return {event.pid for event in decode(records)}


@pytest.mark.parametrize("depth", range(4))
def test_a_sampled_process_keeps_its_ancestors(reaped, depth):
    first, second, third = reaped
    records = life(first, SHELL, 1, 9) + life(second, first, 3, 20) + life(third, second, 11, 30)
    assert decoded_pids(records, reaped, reaped[:depth][-1:]) == set(reaped[:depth])


def test_only_a_whole_life_without_threads_is_left_out(reaped):
    pid = reaped[0]
    whole = life(pid, SHELL, 10, 20)
    assert decoded_pids(whole, [pid]) == set()
    for records in (
        whole[1:],
        whole[:-1],
        life(pid, SHELL, 10, END),  # another ring may have had more of it
        [*whole, task(7, 15, pid, pid, tid=reaped[1])],
        [task(4, 5, pid, SHELL), *whole[:-1]],  # the pid was reused
        [*life(pid, SHELL, 1, 5), *whole],
    ):
        assert decoded_pids(records, [pid]) == {pid}


def test_a_process_is_kept_until_it_is_reaped():
    with subprocess.Popen("true") as process:
        records = life(process.pid, SHELL, 1, 9)
        assert decoded_pids(records, [process.pid]) == {process.pid}
    assert decoded_pids(records, [process.pid]) == set()


@pytest.mark.parametrize("is_frequent", [False, True])
def test_a_frequent_program_is_kept_longer(tmp_path, monkeypatch, is_frequent):
    program = shutil.copy(shutil.which("cat"), tmp_path)
    inode, now = os.stat(program).st_ino, time.monotonic()
    is_long = is_frequent and PathHandle(program).mount in permanent_mounts()
    with closing(MountNamespaces()) as namespaces:
        with subprocess.Popen(program, stdin=subprocess.PIPE) as process:
            root = namespaces.root_of(process.pid)
            assert namespaces.on_new_process(process.pid, root, is_frequent) == is_long
        os.remove(program)
        for seconds, is_kept in ((1, True), (KEEP_LONGER_S + 1, is_long), (60, False)):
            monkeypatch.setattr(time, "monotonic", lambda later=now + seconds: later)
            namespaces.expire()
            found = [os.close(fd) for fd, _ in namespaces.candidates(program, inode)]
            assert len(found) == is_kept
