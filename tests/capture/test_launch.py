"""A launched command's user and signals, and the report of a target's death."""

import os
import pwd
import re
import signal
import subprocess
from pathlib import Path

import pytest

import ebpfprof

from support.agents import RunningAgent
from support.commands import children_of, end, next_line
from support.manual.sandbox import USER, Sandbox
from support.profiler import EBPFPROF, TIMEOUT_S, Profiler, wait_until
from support.tools import run

pytestmark = pytest.mark.live

WHO = "echo $(id -un) $(id -gn) $USER $LOGNAME $HOME"


@pytest.fixture
def profiler(tmp_path):
    with Profiler(tmp_path) as profiler:
        yield profiler


def described(name):
    entry = pwd.getpwnam(name)
    return f"{name} {run('id', '-gn', name).strip()} {name} {name} {entry.pw_dir}"


def test_under_the_real_sudo(tmp_path):
    script = f"""
        sudo ebpfprof -q -- sh -c '{WHO}; mkdir build; touch build/made'
        sudo ebpfprof -q --user root -- sh -c '{WHO}'
        sudo ebpfprof top --user daemon -- sh -c '{WHO}' 2>/dev/null
        sudo ebpfprof agent -q --store store --command-user daemon -- sh -c '{WHO}'
        trap '' PIPE; sudo ebpfprof -q -- sh -c 'kill -PIPE $$; echo survived'
        rm -r build profile.pb.gz && echo removed
    """
    with Sandbox(tmp_path) as stage:
        stage.open()
        output = stage.shell.communicate(script.encode(), TIMEOUT_S)[0].decode()
    users = [USER.pw_name, "root", "daemon", "daemon"]
    assert output.splitlines() == [*map(described, users), "survived", "removed"]


def test_the_terminal_that_sudo_makes_is_the_users(tmp_path):
    command = "sudo ebpfprof -q -- sh -c 'echo opened >/dev/stderr'"
    with Sandbox(tmp_path) as stage:
        stage.open()
        rules = tmp_path / "etc/sudoers"
        rules.write_text(rules.read_text().replace("!use_pty", "use_pty"))
        script = f'SHELL=/bin/sh script -qec "{command}" /dev/null </dev/null\n'
        assert b"opened" in stage.shell.communicate(script.encode(), TIMEOUT_S)[0]


def test_the_api_takes_a_user(capfd):
    ebpfprof.record(command=["sh", "-c", WHO], user="daemon").wait()
    assert capfd.readouterr().out.strip() == described("daemon")


def test_users_that_are_refused(profiler, build):
    assert "no user 'no one'" in profiler.refusal("--user", "no one", "--", "true", status=2)
    assert "is for a command" in profiler.refusal("--user", "root", "-p", os.getpid(), status=2)
    program = profiler.folder / "private"
    program.write_text("#!/bin/sh\n")
    program.chmod(0o700)
    message = profiler.refusal("--user", "daemon", "--", program, status=126)
    assert "as daemon (Permission denied)" in message


@pytest.mark.parametrize("shell", [("dash",), ("bash", "--posix")])
def test_either_shell_leaves_no_trace_in_the_command(tmp_path, build, shell):
    parent = ("env", "--ignore-signal=PIPE,XFSZ,INT", "--block-signal=USR1,TERM")
    environment = {"a.b": "1\n2", "long": "x" * 120_000, "OLDPWD": "/none", "IFS": "x", "_": ""}
    command = (build("inherits.c"),)
    outputs = [
        subprocess.run(
            words, cwd=tmp_path, env=environment, capture_output=True, check=False
        ).stdout
        for words in ((*parent, *command), (*parent, *shell, EBPFPROF, "--", *command))
    ]
    assert outputs[1] == outputs[0] != b""


def start_printing_signals(profiler, build, *prefix):
    process = profiler.start("--", *prefix, build("inherits.c"), "signals", bufsize=0)
    assert next_line(process) == b"ready\n"
    profiler.callback(end, os.pidfd_open(children_of(process.pid)[0]))
    return process


def signals_until_the_end(process):
    process.send_signal(signal.SIGRTMIN)
    return [int(line) for line in process.communicate(timeout=TIMEOUT_S)[0].split()]


def test_a_signal_to_each_process_of_a_service_arrives_once(profiler, build):
    process = start_printing_signals(profiler, build)
    for pid in (process.pid, *children_of(process.pid)):
        os.kill(pid, signal.SIGRTMIN + 1)
    assert next_line(process) == b"%d\n" % (signal.SIGRTMIN + 1)
    process.send_signal(signal.SIGRTMIN + 2)  # these are queued, and come in order
    assert next_line(process) == b"%d\n" % (signal.SIGRTMIN + 2)
    assert signals_until_the_end(process) == []


def test_a_command_that_makes_its_own_group_still_gets_the_groups_signal(profiler, build):
    process = start_printing_signals(profiler, build, "perl", "-e", "setpgrp; exec @ARGV")
    os.killpg(process.pid, signal.SIGTERM)
    assert next_line(process) == b"15\n"
    assert signals_until_the_end(process) == []


def test_only_we_go_by_our_name(profiler, build):
    """A signal to all of that name must count as one to us alone."""
    process = start_printing_signals(profiler, build)
    for pid in children_of(process.pid):
        for name in ("comm", "cmdline"):
            wait_until(lambda: b"ebpfprof" not in Path(f"/proc/{pid}/{name}").read_bytes())  # noqa: B023
    assert signals_until_the_end(process) == []


def test_the_death_of_a_command_is_reported_and_shared(profiler):
    recorded = profiler.record("-q", "--", "sh", "-c", "kill -KILL $$", status=-signal.SIGKILL)
    assert recorded.stderr == "Warning: the target, sh, died of SIGKILL.\n"


def test_the_api_notes_it():
    recording = ebpfprof.record(command=["sh", "-c", "kill -KILL $$"])
    recording.wait()
    assert recording.exit_status == 128 + signal.SIGKILL
    assert "Warning: the target, sh, died of SIGKILL." in recording.notes


@pytest.mark.parametrize("is_reaped", [False, True])
def test_the_death_of_a_running_process_is_reported(profiler, is_reaped):
    target = profiler.spawn("sleep", 600)
    process = profiler.start_recording("--pid", target.pid)
    process.send_signal(signal.SIGSTOP)
    target.kill()
    if is_reaped:
        target.wait()
    process.send_signal(signal.SIGCONT)
    can_be_known = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 15)
    is_reported = f"process {target.pid}, died of SIGKILL" in profiler.finish(process).stderr
    assert is_reported or (is_reaped and not can_be_known)


def test_so_it_is_by_top_and_the_agent(profiler):
    target = profiler.spawn("sleep", 600)
    agent = RunningAgent(profiler, "--pid", target.pid)
    top = profiler.spawn(EBPFPROF, "top", "-i", "100ms", "-p", target.pid, stderr=subprocess.PIPE)
    top.stdout.readline()
    target.kill()
    assert b"died of SIGKILL" in top.communicate(timeout=TIMEOUT_S)[1]
    agent.process.wait(TIMEOUT_S)
    assert "died of SIGKILL" in agent.log()
