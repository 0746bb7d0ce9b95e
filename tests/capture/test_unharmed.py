"""A launched program behaves the same with and without each command and mode."""

import os
import pwd
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.commands import children_of, end, next_line
from support.profiler import EBPFPROF, TIMEOUT_S, Profiler
from support.tools import tool

pytestmark = pytest.mark.live

USER = pwd.getpwnam("nobody")
COMMANDS = {
    **{mode: ("record", "--mode", mode, "-o", "../p.pb.gz") for mode in ("cpu", "offcpu", "wall")},
    "heap": ("record", "--mode", "heap", "-o", "../p.pb.gz"),
    "trace": ("trace", "--func", "libc:puts", "-o", "../p.pb.gz"),
    "top": ("top", "--plain", "-i", "1h"),
    "agent": ("agent", "--offcpu", "--store", "../store"),
    "api": (),
}
# The API's counterpart of env is subprocess. Neither passes on signals that the caller gets.
CALLER = """
import signal, subprocess, sys, ebpfprof
for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
    signal.signal(number, lambda *_: None)
if sys.argv[1] == "with":
    recording = ebpfprof.record(command=sys.argv[2:])
    recording.wait()
    sys.exit(recording.exit_status)
status = subprocess.call(sys.argv[2:])
sys.exit(status if status >= 0 else 128 - status)
"""
NODE = """
process.setgid(65534); process.setuid(65534);
const child = require("child_process").execFileSync(process.execPath, ["-p", "6 * 7"]);
console.log(JSON.parse(child), process.env.NODE_OPTIONS);
"""


def unusual_parent():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGURG, signal.SIGTERM])
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR2, signal.SIGPIPE):
        signal.signal(number, signal.SIG_IGN)
    os.umask(0o027)
    os.nice(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 9)
    resource.setrlimit(resource.RLIMIT_NOFILE, (700, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (4096, resource.getrlimit(resource.RLIMIT_CORE)[1]))


class Program:
    """By default, it shows what it has inherited from a parent with unusual settings."""

    def __init__(self, binary):
        self.command = [binary, "an argument", ""]
        self.environment = {"PATH": "/usr/bin:/bin", "odd.name": "1"}  # Python changes the C locale
        self.options = {"preexec_fn": unusual_parent, "close_fds": False}

    def prefix_without_us(self):
        return []

    def interact(self, profiler, process, has_caller):
        return b""


class ScriptUnderSudo(Program):
    """It has no #! line. Without us, the user would not have typed sudo."""

    def __init__(self, binary):
        super().__init__(binary)
        script = binary.with_name("script")
        script.write_text(f'echo "$0" "$@"; exec {binary}\n')
        script.chmod(0o755)
        self.command, self.options = [script, "an argument"], {}
        self.environment |= {"HOME": pwd.getpwuid(0).pw_dir, "USER": "root", "LOGNAME": "root"}
        self.environment |= {"SUDO_UID": str(USER.pw_uid), "SUDO_GID": str(USER.pw_gid)}
        self.environment |= {"SUDO_USER": USER.pw_name, "SUDO_COMMAND": "ebpfprof"}

    def prefix_without_us(self):
        variables = [f"--unset={name}" for name in self.environment if name.startswith("SUDO_")]
        variables += [f"HOME={USER.pw_dir}", f"USER={USER.pw_name}", f"LOGNAME={USER.pw_name}"]
        user = [f"--reuid={USER.pw_uid}", f"--regid={USER.pw_gid}", "--init-groups"]
        return ["setpriv", *user, "env", *variables]


class Signalled(Program):
    def __init__(self, binary):
        super().__init__(binary)
        self.command, self.options = [binary, "signals"], {}

    def interact(self, profiler, process, has_caller):
        """Each signal is answered before the next is sent, so a second copy cannot hide."""
        seen = next_line(process)
        command = _command_under(process.pid)
        profiler.callback(end, os.pidfd_open(command))
        steps = [(os.killpg, n) for n in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)]
        if not has_caller:
            steps += [(os.kill, n) for n in (signal.SIGQUIT, signal.SIGTERM, signal.SIGALRM)]
        for send, number in steps:
            send(process.pid, number)
            seen += next_line(process)
        os.kill(command if has_caller else process.pid, signal.SIGRTMIN)
        return seen


class NodeThatDropsPrivileges(Program):
    def __init__(self, binary):
        super().__init__(binary)
        self.command, self.options = [tool("node"), "-e", NODE], {}


def _command_under(pid):
    return _command_under(children[0]) if (children := children_of(pid)) else pid


@pytest.fixture(scope="module")
def outcome(build):
    """Runs a program, and returns what a user could notice. Others must reach the folder."""
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        top.chmod(0o755)
        binary = Path(shutil.copy(build("inherits.c"), top))

        # Not cached: the harness marks each test's processes with a resource limit of its own.
        def of(kind, *launcher):
            program, folder = kind(binary), top / "work"
            folder.mkdir()
            if kind is ScriptUnderSudo:
                os.chown(folder, USER.pw_uid, USER.pw_gid)
            prefix = program.prefix_without_us() if launcher[-1] in ("env", "without") else []
            try:
                return _run(program, folder, [*launcher, *prefix], CALLER in launcher)
            finally:
                shutil.rmtree(folder)

        yield of


def _run(program, folder, launcher, has_caller):
    with Profiler(folder) as profiler:
        options = program.options | {"env": program.environment, "bufsize": 0}
        process = profiler.spawn(*launcher, *program.command, stderr=subprocess.PIPE, **options)
        first = program.interact(profiler, process, has_caller)
        stdout, stderr = process.communicate(timeout=TIMEOUT_S)
    files = {path.name: path.stat()[:1] + path.stat()[4:7] for path in folder.iterdir()}
    output = (first + stdout).decode().splitlines()
    return {"output": output, "status": process.returncode, "files": files}, stderr.decode()


def cases():
    """The default run has every command with one program, and every program with a few."""
    for kind in (Program, ScriptUnderSudo, Signalled, NodeThatDropsPrivileges):
        for command in COMMANDS:
            is_default = kind is Program or command in ("cpu", "agent", "api")
            yield pytest.param(kind, command, marks=() if is_default else pytest.mark.full)


@pytest.mark.parametrize(("kind", "command"), list(cases()))
def test_a_program_behaves_as_without_us(outcome, kind, command):
    if command == "api":
        caller = (sys.executable, "-c", CALLER)
        without, its_errors = outcome(kind, *caller, "without")
        with_us, errors = outcome(kind, *caller, "with")
    else:
        without, its_errors = outcome(kind, "env")
        with_us, errors = outcome(kind, EBPFPROF, *COMMANDS[command], "-q", "--")
    assert with_us == without, errors
    assert its_errors in errors
    assert without["output"]
    if kind is Signalled and command != "api":
        assert errors.count("died of SIGSEGV") == 1
