"""Runs one page's examples as a reader would: types each command, waits, and presses Ctrl-C."""

import os
import re
import select
import shutil
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

from support.manual.examples import examples_of
from support.manual.sandbox import HOME, Sandbox
from support.profiler import TIMEOUT_S, is_recording, process_cpu_ms, wait_until
from support.tools import run

_NEEDS_CTRL_C = re.compile(r"ebpfprof .*--(pid|all|cgroup|config)\b")
_FETCH = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"


class Page(Sandbox):
    """A sandbox, and the examples of a page that have not been run in it yet."""

    def __init__(self, name, folder, build):
        super().__init__(folder)
        self.remaining = [example for example in examples_of(name) if example.is_runnable]
        self.workloads = []  # pids; a recording lasts until each has done some work
        self._build = build
        self._stopped = []  # workloads that run only during a recording, to save CPU time

    def take(self, part, language="sh"):
        """Returns the next example that contains `part`. The caller must use it."""
        found = [each for each in self.remaining if each.language == language and part in each.text]
        assert found, f"no example with {part!r} is left among {self.remaining}"
        self.remaining.remove(found[0])
        return found[0].text

    def example(self, part, *patterns, **options):
        """Runs the next command of the page that contains `part`."""
        return self.run(self.take(part), *patterns, **options)

    def run(self, command, *patterns, status=0, work_ms=250, until=lambda: True):
        """Runs a command in the user's shell, and returns output that matches all the patterns.

        A recording gets Ctrl-C once each workload has used `work_ms` of CPU and `until()` is true.
        """
        log = self.home / f".{os.urandom(4).hex()}.log"
        earlier_pids = self.pids()
        self.shell.stdin.write(
            f"{{ {command}\n}} </dev/null &>{HOME}/{log.name}; echo $?\n".encode()
        )
        web_page = ""
        if " -http=" in command:
            web_page = self._fetch_pprof_table(log, earlier_pids)
        elif _NEEDS_CTRL_C.search(command) and not command.endswith("&"):
            self._end_recording(earlier_pids, work_ms, until)
        wait_until(self._is_done, timeout_s=3 * TIMEOUT_S)
        output = log.read_text(errors="replace") + web_page
        exit_status = int(self.shell.stdout.readline())
        assert web_page or exit_status == status, f"{command}\n{output}"  # Ctrl-C kills pprof
        assert "Traceback" not in output
        assert until(), f"{command}\n{output}"
        for pattern in patterns:
            assert re.search(pattern, output, re.MULTILINE), f"{command}\n{output[:5000]}"
        return output

    def put(self, name, content):
        """Creates a file in the user's folder, from a string or as a copy of a path."""
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        else:
            shutil.copy(content, path)
        return path

    def put_command(self, name, program):
        """Puts a program on the user's PATH."""
        self.put(f"bin/{name}", f'#!/bin/sh\nexec {program} "$@"\n').chmod(0o755)

    def start_workload(self, command, pid=1234, cgroup="", may_stop=True):
        """Starts, with that pid, a program that prints "ready" and then works for ever."""
        self.put("bin/as-pid", self._build("as_pid.c"))
        self.run(f"sudo as-pid {pid} {command} >{pid}.out")
        [workload] = [each for each in self.pids() if _pid_in_sandbox(each) == pid]
        wait_until(lambda: "ready" in (self.home / f"{pid}.out").read_text())
        (self.cgroup / cgroup).mkdir(parents=True, exist_ok=True)
        (self.cgroup / cgroup / "cgroup.procs").write_text(str(workload))
        self.workloads.append(workload)
        if may_stop:
            self._stopped.append(workload)
            os.kill(workload, signal.SIGSTOP)

    def _is_done(self):
        return select.select([self.shell.stdout], [], [], 0)[0]

    def _end_recording(self, earlier_pids, work_ms, until):
        recorders = []

        def has_started():
            with suppress(ProcessLookupError, PermissionError):
                recorders.extend(filter(is_recording, self.pids() - earlier_pids))
            return recorders or self._is_done()

        wait_until(has_started, interval_s=0.03)
        for pid in recorders:
            goals = {each: process_cpu_ms(each) + work_ms for each in self.workloads}
            with self._workloads_running():
                for workload, goal in goals.items():
                    wait_until(lambda: process_cpu_ms(workload) >= goal)  # noqa: B023
                wait_until(lambda: self._is_done() or until(), interval_s=0.1)
            with suppress(ProcessLookupError):  # its -d may be over
                os.kill(pid, signal.SIGINT)

    def _fetch_pprof_table(self, log, earlier_pids):
        """Returns the table of functions that `go tool pprof -http` serves, and stops pprof."""

        def address():
            return log.exists() and re.search(r"Serving web UI on (\S+)\n", log.read_text())

        with self._workloads_running():  # pprof may be fetching a profile from an agent
            wait_until(lambda: address() or self._is_done())
        assert address(), log.read_text()
        port = int(address()[1].rpartition(":")[2])
        sockets = Path(f"/proc/{self.shell.pid}/net/tcp")
        wait_until(lambda: f":{port:04X} 00000000:0000 0A" in sockets.read_text())  # listening
        with self.network():
            html = run("python3", "-Ic", _FETCH, f"{address()[1]}/ui/top", env={})
        for pid in self.pids() - earlier_pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGINT)
        return re.search(r"makeTopTable\( *\d.*", html)[0]

    @contextmanager
    def _workloads_running(self):
        for pid in self._stopped:
            os.kill(pid, signal.SIGCONT)
        yield
        for pid in self._stopped:
            os.kill(pid, signal.SIGSTOP)


def _pid_in_sandbox(pid):
    return int(re.search(r"NSpid:.*\t(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
