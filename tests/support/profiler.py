"""Runs the installed command as a user would, on processes that the tests start."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from itertools import chain, takewhile
from pathlib import Path

from support.profiles import Recorded

EBPFPROF = str(Path(sys.executable).with_name("ebpfprof"))
TIMEOUT_S = 60


def wait_until(condition, interval_s=0.01, timeout_s=TIMEOUT_S):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(interval_s)


def read_descriptors(pid, folder):
    """Returns the links in "fd" or the texts in "fdinfo", without descriptors closed meanwhile."""
    found = []
    for path in Path(f"/proc/{pid}/{folder}").iterdir():
        with suppress(FileNotFoundError):
            found.append(os.readlink(path) if folder == "fd" else path.read_text())
    return found


def is_recording(pid):
    """The profiler waits in epoll once sampling is on. For bcc's compiler it waits in poll."""
    with suppress(FileNotFoundError):
        links = read_descriptors(pid, "fd")
        is_polling = "epoll" in Path(f"/proc/{pid}/wchan").read_text().replace("ep_", "e")
        return is_polling and "anon_inode:[perf_event]" in links
    return False


def _stat_after_name(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def process_state(pid):
    return _stat_after_name(pid)[0]


def process_cpu_ms(pid):
    """The CPU time of all its threads, in whole clock ticks."""
    return sum(map(int, _stat_after_name(pid)[11:13])) * 1000 // os.sysconf("SC_CLK_TCK")


def cpu_ns(tid):
    """The CPU time of one thread."""
    return int(Path(f"/proc/{tid}/schedstat").read_text().split()[0])


def let_spin(pid, ms=150):
    goal = cpu_ns(pid) + ms * 1_000_000
    wait_until(lambda: cpu_ns(pid) >= goal)


def with_defaults(defaults, arguments):
    """Adds only the options that the arguments lack, since repeating an option is an error."""
    given = {str(word).partition("=")[0] for word in takewhile(lambda w: w != "--", arguments)}
    return [*chain(*(pair for pair in defaults.items() if pair[0] not in given)), *arguments]


class Profiler(ExitStack):
    def __init__(self, folder, loader="auto", program=EBPFPROF):
        super().__init__()
        self.folder, self.loader, self.program = folder, loader, program
        self.output, self.stats = folder / "out.pb.gz", folder / "stats.json"

    def spawn(self, *command, **options):
        """Starts a process, and kills its process group when the test ends."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "process_group": 0}
        process = subprocess.Popen([*map(str, command)], cwd=self.folder, **pipes | options)
        self.enter_context(process)
        self.callback(self._end, process)
        return process

    def _end(self, process):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)

    def spawn_ready(self, *command):
        process = self.spawn(*command)
        assert process.stdout.readline() == b"ready\n"
        return process

    def command(self, *arguments):
        defaults = {"--loader": self.loader, "-F": "999", "--stats": self.stats}
        return [self.program, "-o", self.output, *with_defaults(defaults, arguments)]

    def start(self, *arguments, prefix=(), **options):
        return self.spawn(
            *prefix, *self.command(*arguments), **{"stderr": subprocess.PIPE} | options
        )

    def start_recording(self, *arguments, **options):
        process = self.start(*arguments, **options)
        wait_until(lambda: process.poll() is not None or is_recording(process.pid))
        return process

    def finish(self, process, status=0):
        stdout, stderr = process.communicate(timeout=TIMEOUT_S)
        stderr = (stderr or b"").decode()
        assert process.returncode == status, stderr
        recorded = Recorded(self.output, json.loads(self.stats.read_text()), stdout, stderr)
        stats = recorded.stats
        if stats["mode"] == "cpu":
            assert recorded.samples() == stats["samples"] == stats["samples_taken"] - stats["lost"]
        assert self.loader in ("auto", stats["loader"])
        return recorded

    def record(self, *arguments, status=0, **options):
        return self.finish(self.start(*arguments, **options), status)

    def record_spinning(self, pid, *arguments, ms=150, **options):
        """Records `ms` of the target's CPU time: `-d` gives few samples on a busy machine."""
        process = self.start_recording("--pid", pid, *arguments, **options)
        let_spin(pid, ms)
        process.terminate()
        return self.finish(process)

    def record_after_go(self, target, *arguments):
        """Attaches, and then lets a target that is waiting on its standard input go on."""
        process = self.start_recording("--pid", target.pid, *arguments)
        target.stdin.write(b"!")
        target.stdin.flush()
        return self.finish(process)

    def refusal(self, *arguments, status=1, **options):
        """Expects a one-line error and no change to any file. Returns the line."""
        self.output.write_text("precious")
        before = set(self.folder.iterdir())
        process = self.start(*arguments, **options)
        stdout, stderr = process.communicate(timeout=TIMEOUT_S)
        assert (process.returncode, stdout) == (status, b""), stderr
        assert self.output.read_text() == "precious"
        assert set(self.folder.iterdir()) == before
        [line] = stderr.decode().splitlines()
        assert line.startswith("ebpfprof: ")
        assert "internal error" not in line
        return line
