"""How recordings end, and what that means for the target."""

import fcntl
import os
import pty
import re
import shlex
import signal
import subprocess
import termios
from collections import Counter
from contextlib import suppress

import pytest

from support.leftovers import await_removal, bpf_objects_of
from support.profiler import EBPFPROF, let_spin, process_state, wait_until
from support.profiles import MAIN, Recorded
from support.tools import run

pytestmark = pytest.mark.live

CHAIN = (*MAIN, "outer", "middle", "leaf")


def launched_by(process):
    assert process.stdout.readline() == b"ready\n"
    return int(run("pgrep", "--oldest", "-P", process.pid))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_leaves_a_profile_and_the_target_running(profiler, build, number):
    target = profiler.spawn_ready(build("chain.c"), 60_000)
    process = profiler.start_recording("--pid", target.pid)
    let_spin(target.pid)
    process.send_signal(number)
    profiler.finish(process).assert_chain(*CHAIN)
    assert target.poll() is None


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_is_passed_on_to_a_command(profiler, build, number):
    process = profiler.start("--", build("chain.c"), 60_000)
    let_spin(launched_by(process))
    process.send_signal(number)
    profiler.finish(process, status=-number).assert_chain(*CHAIN)


def test_command_outlives_the_duration(profiler):
    process = profiler.start("-d", "0.1", "--", "sh", "-c", "read line; echo $line; exit 7")
    wait_until(profiler.stats.exists)
    process.stdin.write(b"still here\n")
    recorded = profiler.finish(process, status=7)
    assert recorded.stdout == b"still here\n"
    assert "Waiting for sh" in recorded.stderr


def test_command_starts_as_it_would_without_us(profiler):
    script = "env; ulimit -a; ls /proc/$$/fd; grep ^Sig[BI] /proc/self/status"
    command = ("sh", "-c", script)
    # This gives the C locale, which Python would change.
    options = {"env": {"PATH": "/usr/bin:/bin", "EBPFPROF_CACHE": "off"}}
    prefix = ("prlimit", "--nofile=500:")
    alone = profiler.spawn(*prefix, *command, **options).communicate()[0]
    assert profiler.record("--", *command, prefix=prefix, **options).stdout == alone


@pytest.mark.parametrize("launched", [False, True], ids=["attached", "launched"])
def test_killed_profiler_leaves_nothing_behind(profiler, build, launched):
    if launched:
        process = profiler.start_recording("--", build("chain.c"), 20_000)
        pid = launched_by(process)
        profiler.callback(os.kill, pid, signal.SIGKILL)
    else:
        pid = profiler.spawn_ready(build("chain.c"), 60_000).pid
        process = profiler.start_recording("--pid", pid)
    objects = bpf_objects_of(process.pid)
    process.kill()
    process.wait()
    await_removal(objects)
    let_spin(pid)
    assert process_state(pid) == "R"
    assert list(profiler.folder.iterdir()) == []


def test_terminal_shows_a_live_line_and_takes_ctrl_c(profiler, build):
    ours, theirs = pty.openpty()
    process = profiler.start(
        *("--", build("chain.c"), 60_000),
        stdin=theirs,
        stderr=theirs,
        process_group=None,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(theirs)
    screen = b""
    while not re.search(rb"Recording: [1-9]\d* s, [1-9][\d,]{2,} samples, 0 lost", screen):
        screen += os.read(ours, 4096)
    os.write(ours, b"\x03")
    with suppress(OSError):
        while text := os.read(ours, 4096):
            screen += text
    os.close(ours)
    profiler.finish(process, status=-signal.SIGINT).assert_chain(*CHAIN)
    assert re.search(rb"\d%  leaf +chain\r\n", screen)
    assert b"% of stacks are complete" in screen
    assert f"go tool pprof -http=: {profiler.output}".encode() in screen


def test_defaults_and_plain_output_in_a_pipe(profiler, build):
    command = (EBPFPROF, "--loader", profiler.loader, "--", build("chain.c"), 500)
    stdout, stderr = profiler.spawn(*command, stderr=subprocess.PIPE).communicate()
    assert stdout == b"ready\n"
    assert not re.search(rb"[\r\x1b]|Recording", stderr)
    recorded = Recorded(profiler.folder / "profile.pb.gz")
    assert recorded.message.period == 10**9 // 99
    # About 50. On a shared CPU, which process a sample falls to is a matter of chance.
    assert 15 <= recorded.samples() <= 100


def _without_additions(stack):
    """Folded stacks drop a clone's suffix, and tell apart functions of one name."""
    return re.sub(r"\.(cold|part|isra|constprop|localalias)(\.\d+)?| \([^();]+\)", "", stack)


def test_folded_output_holds_the_same_stacks(profiler, build):
    recorded = profiler.record(
        "--no-inline", "-o", "out.folded", "--", build("frames.c"), "unknown-opcode"
    )
    lines = [
        line.rpartition(" ") for line in (profiler.folder / "out.folded").read_text().splitlines()
    ]
    expected, found = Counter(), Counter()
    for stack in recorded.stacks:
        expected[_without_additions(";".join(stack.user + stack.kernel))] += stack.samples
    for name, _, count in lines:
        found[_without_additions(name)] += int(count)
    assert found == expected


def test_no_samples_are_explained(profiler):
    sleeper = profiler.spawn("sleep", "60")
    wait_until(lambda: process_state(sleeper.pid) == "S")
    recorded = profiler.record("--pid", sleeper.pid, "-d", "0.2")
    assert recorded.stacks == []
    assert "No samples" in recorded.stderr
    assert "idle or blocked" in recorded.stderr


def test_full_disk_costs_that_output_alone(profiler, build):
    (profiler.folder / "full.folded").symlink_to("/dev/full")
    environment = os.environ | {"TMPDIR": str(profiler.folder)}
    recorded = profiler.record(
        "-o", "full.folded", "--", build("chain.c"), status=1, env=environment
    )
    recorded.assert_chain(*CHAIN)
    assert "cannot write full.folded: no space left on device" in recorded.stderr


def test_stop_before_recording_runs_nothing(profiler):
    def with_sigterm_pending():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)

    message = profiler.refusal("--", "touch", "ran", status=143, preexec_fn=with_sigterm_pending)
    assert "before recording began" in message


def test_status_survives_a_parent_that_ignores_children(profiler):
    def ignore_children():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    recorded = profiler.record("--", "sh", "-c", "exit 5", status=5, preexec_fn=ignore_children)
    assert "internal error" not in recorded.stderr


def test_stats_to_a_redirected_standard_output(profiler):
    log = profiler.folder / "log"
    log.write_text("before\n")
    with log.open("ab") as file:
        command = (EBPFPROF, "--stats", "/dev/stdout", "--", "echo", "during")
        assert profiler.spawn(*command, stdout=file).wait() == 0
    assert log.read_text().startswith('before\nduring\n{\n  "version": 1')


def test_live_line_leaves_a_commands_output_whole(profiler):
    script = "sleep 0.5; echo first; printf 'Go on? '; read answer"
    command = shlex.join(map(str, profiler.command("--", "sh", "-c", script)))
    tmux = ("tmux", "-S", profiler.folder / "tmux.socket")
    run(*tmux, "new-session", "-d", "-x", "80", "-y", "10", command)
    profiler.callback(run, *tmux, "kill-server")

    def screen():
        return run(*tmux, "capture-pane", "-p")

    def seconds_shown():
        return max(map(int, re.findall(r"Recording: (\d+) s", screen())), default=0)

    wait_until(lambda: "Go on?" in screen())
    at_prompt = seconds_shown()
    wait_until(lambda: seconds_shown() > at_prompt)
    rows = screen().splitlines()
    assert rows[:-1] == ["first", "Go on?", *[""] * 7]
