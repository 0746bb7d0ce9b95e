"""`ebpfprof top`, in a real terminal and in pipes."""

import fcntl
import os
import re
import select
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest

from support.containers import NEW_NAMESPACES, in_cgroup, new_cgroup
from support.profiler import (
    EBPFPROF,
    TIMEOUT_S,
    Profiler,
    let_spin,
    process_state,
    read_descriptors,
    wait_until,
)
from support.profiles import MAIN, Recorded
from support.terminal import Terminal

pytestmark = pytest.mark.live

QUICK = "-F 499 -i 100ms"
UNUSUAL_NAME = re.escape(r"\x1b[2J<b>漢字")
COLOUR = re.compile(r"\x1b\[[0-9;]*3[0-8][;m]")


@pytest.fixture
def profiler(tmp_path):
    with Profiler(tmp_path) as profiler:
        yield profiler


@pytest.fixture
def terminal(profiler):
    terminal = Terminal(profiler.folder)
    profiler.callback(terminal.close)
    return terminal


@pytest.fixture
def target(profiler, build):
    return profiler.spawn_ready(build("watched.c"))


def start(profiler, *arguments, prefix=()):
    command = (*prefix, EBPFPROF, "top", *QUICK.split(), *arguments)
    return profiler.spawn(*command, stderr=subprocess.PIPE, encoding="utf-8", env=in_utf_8())


def in_utf_8():
    return os.environ | {"LC_ALL": "C.UTF-8"}


def tables(process):
    """Yields each table. An empty line ends one."""
    while table := "".join(iter(lambda: process.stdout.readline().lstrip("\n"), "")):
        yield table


def first_table(process, pattern):
    deadline = time.monotonic() + TIMEOUT_S
    for table in tables(process):
        if re.search(pattern, table):
            return table
        assert time.monotonic() < deadline, table
    return pytest.fail(process.stderr.read())


def columns_line_up(screen):
    rows = [row for row in screen.splitlines() if re.search(f" shared |{UNUSUAL_NAME}", row)]
    return len(rows) == 2 and len({len(row) + 2 * ("漢" in row) for row in rows}) == 1


def test_keys_filter_pause_and_save(terminal, target, profiler):
    before = terminal.modes()
    # An empty NO_COLOR counts as unset.
    terminal.enter(f"NO_COLOR= ebpfprof top {QUICK} --pid {target.pid}; echo status $?")
    hottest = rf"FUNCTION.*(\n.* (shared|{UNUSUAL_NAME}) .*){{2}}"
    terminal.wait_for(rf"pid {target.pid} .* last", hottest, r"\d+  \\x1b\]0;名\\x07$", "lost")
    wait_until(lambda: columns_line_up(terminal.screen()))
    assert COLOUR.search(terminal.screen("-e"))

    terminal.press("t", "Tab", "/")
    terminal.enter("watched")
    terminal.press("Enter")
    terminal.wait_for(rf"Only watched \({target.pid}\)", r" all \d", without=UNUSUAL_NAME)
    terminal.press("/")
    terminal.enter("shared")
    terminal.press("Enter")
    terminal.wait_for(r"(\d{3}|,\d+) samples", "^caller .* heavy .*\ncaller .* light ")

    terminal.press("Space", "?")
    frozen = terminal.wait_for("PAUSED", "this help").splitlines()[:2]
    let_spin(target.pid)
    terminal.press("?")
    assert terminal.wait_for("^caller").splitlines()[:2] == frozen

    existing = profiler.folder / "existing.folded"
    existing.write_text("existing")
    terminal.press("s", "Enter")
    terminal.wait_for("Wrote profile.pb.gz")
    terminal.press("S", "C-u")
    terminal.enter(existing.name)
    terminal.wait_for("Overwrite")
    terminal.press("n")
    terminal.wait_for(f"Save .*: {existing.name}")
    assert existing.read_text() == "existing"
    terminal.press("Enter", "y")
    terminal.wait_for(f"Wrote {existing.name}")
    assert ";main;heavy;shared " in existing.read_text()
    assert "漢字" not in existing.read_text()
    saved = Recorded(profiler.folder / "profile.pb.gz")
    assert f"{saved.samples():,} samples" in frozen[1]
    assert (*MAIN, "heavy", "shared") in saved.chains()
    assert saved.samples("\x1b[2J<b>漢字")

    terminal.press("q")
    terminal.wait_for("^Wrote profile.pb.gz", "^status 0")
    assert terminal.modes() == before
    assert target.poll() is None


def test_sizes_job_control_and_the_targets_exit(terminal, target):
    before = terminal.modes()
    terminal.enter(f"NO_COLOR=1 TERM=unheard-of ebpfprof top {QUICK} --pid {target.pid}")
    terminal.wait_for(" shared ")
    assert not COLOUR.search(terminal.screen("-e"))
    while_shown = terminal.modes()
    for size, pattern in (
        ((1, 1), r"\A[ \d]?\n\Z"),
        ((22, 3), "SELF"),
        ((130, 40), r"^.{127} Hz$"),
    ):
        terminal.resize(*size)
        terminal.wait_for(pattern)

    terminal.press("C-z")
    terminal.wait_for("Stopped", without="SELF")
    top = terminal.job()
    assert (process_state(top), terminal.modes()) == ("T", before)
    terminal.enter("bg")
    wait_until(lambda: "poll" in Path(f"/proc/{top}/wchan").read_text())
    assert terminal.modes() == before
    terminal.enter("fg; echo status $?")
    terminal.wait_for(" shared ", "q quit")
    assert terminal.modes() == while_shown
    terminal.press("Right")
    terminal.wait_for("TOTAL▼")

    target.stdin.close()
    terminal.wait_for("The target has exited", r" all \d", " shared ")
    os.kill(top, signal.SIGTERM)
    terminal.wait_for("^status 0")
    assert terminal.modes() == before


def test_a_commands_output_is_held_back_and_q_terminates_it(terminal, profiler):
    before = terminal.modes()
    script = r"read nothing; printf '\033[2Jout\n'; echo err >&2; sleep 99 & echo $! >pid; wait"
    terminal.enter(f"LC_ALL=C ebpfprof top {QUICK} -- sh -c {shlex.quote(script)}; echo status $?")
    pid_file = profiler.folder / "pid"
    wait_until(lambda: pid_file.exists() and pid_file.read_text())
    sleep_pidfd = os.pidfd_open(int(pid_file.read_text()))
    profiler.callback(os.close, sleep_pidfd)
    terminal.wait_for("SELFv", without="^(out|err)")
    terminal.press("o")
    terminal.wait_for("^out\nerr$")
    terminal.press("q")
    terminal.wait_for("^out\nerr\n(Waiting.*\n)?status 0")
    assert select.select([sleep_pidfd], [], [], TIMEOUT_S)[0]
    assert terminal.modes() == before


def test_a_commands_redirections_and_status_are_its_own(terminal, profiler):
    terminal.enter("echo data | ebpfprof top -- sh -c 'cat; exit 7' >copy; echo status $?")
    terminal.wait_for("The command exited with status 7")
    terminal.press("C-c")
    terminal.wait_for("^status 7")
    assert (profiler.folder / "copy").read_text() == "data\n"


def test_a_terminal_that_closes_still_gives_the_profile(terminal, target, profiler):
    terminal.enter(f"ebpfprof top {QUICK} --pid {target.pid} -o last.pb.gz")
    terminal.wait_for(" shared ")
    top = os.pidfd_open(terminal.job())
    profiler.callback(os.close, top)
    terminal.close()
    assert select.select([top], [], [], TIMEOUT_S)[0]
    assert Recorded(profiler.folder / "last.pb.gz").samples("shared")


def test_tables_in_a_pipe_agree_with_the_profile(profiler, target):
    arguments = ("--cumulative", "--sort", "total", "--filter", "watched", "-o", "whole.pb.gz")
    top = start(profiler, "--pid", target.pid, *arguments)
    first_table(top, r"([3-9]\d\d|,\d+) samples")
    top.terminate()
    *_, last = tables(top)
    assert top.wait() == 0
    assert "\x1b" not in last
    whole = Recorded(profiler.folder / "whole.pb.gz")
    assert f"{whole.samples():,} samples" in last
    for name in ("main", "heavy", "light", "shared"):
        share = whole.weight(name) / sum(stack.weight for stack in whole.stacks)
        assert re.search(rf" {share:.1%} +[\d.]+ m?s  {name} ", last), last


def test_waits_go_to_the_function_that_waits(profiler, target):
    top = start(profiler, "--pid", target.pid, "--mode", "offcpu", "--cumulative")
    table = first_table(top, r"(?m)^ +[\d.]+% .* listens ")
    assert "threads wait" in table
    assert "sleeping" in table
    top.stdout.close()
    assert top.wait(TIMEOUT_S) == 0, "it ends when nobody reads"


def test_losses_and_incomplete_stacks_are_shown(profiler, build):
    target = profiler.spawn_ready(build("watched.c"), 400 << 10)
    top = start(profiler, "--pid", target.pid, "--cumulative", "--unwind", "fp", "-n", "0")
    first_table(top, r"(?s)(9\d|100)\.\d% incomplete.* shared .*\[incomplete: ")
    top.send_signal(signal.SIGSTOP)
    let_spin(target.pid, 400)  # several times what the ring holds of such stacks
    top.send_signal(signal.SIGCONT)
    first_table(top, r"\d lost")


def test_a_reader_that_stalls_cannot_block_sigterm(profiler, target):
    source, sink = os.pipe()
    profiler.callback(os.close, source)
    os.write(sink, bytes(fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, 4096)))
    top = profiler.spawn(EBPFPROF, "top", *QUICK.split(), "--pid", target.pid, stdout=sink)
    os.close(sink)
    wait_until(lambda: "anon_inode:[eventpoll]" in read_descriptors(top.pid, "fd"))
    let_spin(target.pid, 300)
    top.terminate()
    assert top.wait(TIMEOUT_S) in (0, 128 + signal.SIGTERM)


def test_a_command_keeps_its_pipes(profiler, build):
    top = start(profiler, "--", "sh", "-c", f"cat; {build('chain.c')}; exit 5")
    stdout, stderr = top.communicate("data\n", TIMEOUT_S)
    assert (top.returncode, stdout) == (5, "data\nready\n")
    assert re.search(r"% .* leaf +chain", stderr)


def test_a_cgroup(profiler, build, target):
    with new_cgroup(2, profiler.folder) as cgroup:
        inside = profiler.spawn_ready(*in_cgroup(cgroup, build("chain.c"), 60_000))
        try:
            top = start(profiler, "--cgroup", cgroup, "--cumulative")
            assert "watched" not in first_table(top, rf"(?s) {inside.pid}  chain.* leaf ")
        finally:
            inside.kill()
            inside.wait()
    assert top.communicate(timeout=TIMEOUT_S)[1] == ""
    assert top.returncode == 0, "it ends with the cgroup"


def test_all_within_a_pid_namespace(profiler, build, target):
    """tests/guests checks that --all records nothing outside the namespace."""
    script = f'{build("chain.c")} 60000 >/dev/null & exec "$@"'
    prefix = (*NEW_NAMESPACES, "--mount-proc", "sh", "-c", script, "sh")
    top = start(profiler, "--all", "--cumulative", "-n", "0", prefix=prefix)
    assert "watched" not in first_table(top, r"(?s) \d  chain.* leaf ")
