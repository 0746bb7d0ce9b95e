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


def expected_identity(name):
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
    with Sandbox(tmp_path) as sandbox:
        sandbox.open()
        output = sandbox.shell.communicate(script.encode(), TIMEOUT_S)[0].decode()
    users = [USER.pw_name, "root", "daemon", "daemon"]
    assert output.splitlines() == [*map(expected_identity, users), "survived", "removed"]


def test_the_terminal_that_sudo_makes_is_the_users(tmp_path):
    command = "sudo ebpfprof -q -- sh -c 'echo opened >/dev/stderr'"
    with Sandbox(tmp_path) as sandbox:
        sandbox.open()
        rules = tmp_path / "etc/sudoers"
        rules.write_text(rules.read_text().replace("!use_pty", "use_pty"))
        script = f'SHELL=/bin/sh script -qec "{command}" /dev/null </dev/null\n'
        assert b"opened" in sandbox.shell.communicate(script.encode(), TIMEOUT_S)[0]


def test_the_api_takes_a_user(capfd):
    ebpfprof.record(command=["sh", "-c", WHO], user="daemon").wait()
    assert capfd.readouterr().out.strip() == expected_identity("daemon")


def test_users_that_are_refused(profiler, build):
    assert "no user 'no one'" in profiler.refusal("--user", "no one", "--", "true", status=2)
    assert "is for a command" in profiler.refusal("--user", "root", "-p", os.getpid(), status=2)
    program = profiler.folder / "private"
    program.write_text("#!/bin/sh\n")
    program.chmod(0o700)
    message = profiler.refusal("--user", "daemon", "--", program, status=126)
    assert "as daemon (Permission denied)" in message


@pytest.mark.parametrize("shell", [("dash",), ("bash", "--posix")])
def test_the_wrappers_shell_does_not_change_what_the_command_inherits(tmp_path, build, shell):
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


def remaining_signals(process):
    process.send_signal(signal.SIGRTMIN)
    return [int(line) for line in process.communicate(timeout=TIMEOUT_S)[0].split()]


def test_a_signal_to_each_process_of_a_service_arrives_once(profiler, build):
    process = start_printing_signals(profiler, build)
    for pid in (process.pid, *children_of(process.pid)):
        os.kill(pid, signal.SIGRTMIN + 1)
    assert next_line(process) == b"%d\n" % (signal.SIGRTMIN + 1)
    process.send_signal(signal.SIGRTMIN + 2)  # these are queued, and come in order
    assert next_line(process) == b"%d\n" % (signal.SIGRTMIN + 2)
    assert remaining_signals(process) == []


def test_a_command_that_makes_its_own_group_still_gets_the_groups_signal(profiler, build):
    process = start_printing_signals(profiler, build, "perl", "-e", "setpgrp; exec @ARGV")
    os.killpg(process.pid, signal.SIGTERM)
    assert next_line(process) == b"15\n"
    assert remaining_signals(process) == []


def test_no_child_has_our_process_name(profiler, build):
    """A signal that is sent by name must reach only the profiler."""
    process = start_printing_signals(profiler, build)
    for pid in children_of(process.pid):
        for name in ("comm", "cmdline"):
            wait_until(lambda: b"ebpfprof" not in Path(f"/proc/{pid}/{name}").read_bytes())  # noqa: B023
    assert remaining_signals(process) == []


def test_we_report_the_signal_that_killed_a_command_and_die_of_it(profiler):
    recorded = profiler.record("-q", "--", "sh", "-c", "kill -KILL $$", status=-signal.SIGKILL)
    assert recorded.stderr == "Warning: the target, sh, died of SIGKILL.\n"


def test_the_api_reports_the_death_of_a_command():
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


def test_top_and_the_agent_report_the_death_of_a_process(profiler):
    target = profiler.spawn("sleep", 600)
    agent = RunningAgent(profiler, "--pid", target.pid)
    top = profiler.spawn(EBPFPROF, "top", "-i", "100ms", "-p", target.pid, stderr=subprocess.PIPE)
    top.stdout.readline()
    target.kill()
    assert b"died of SIGKILL" in top.communicate(timeout=TIMEOUT_S)[1]
    agent.process.wait(TIMEOUT_S)
    assert "died of SIGKILL" in agent.log()
