"""Follows one page as its reader would: types each command, waits, and presses Ctrl-C."""

import os
import re
import select
import shutil
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

from support.manual.blocks import examples_of
from support.manual.elsewhere import is_elsewhere
from support.manual.stage import HOME, Stage
from support.profiler import PATIENCE_S, is_recording, process_cpu_ms, wait_until
from support.tools import run

_ATTACHES = re.compile(r"ebpfprof .*--(pid|all|cgroup|config)\b")
_FETCH = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"


class Page(Stage):
    def __init__(self, name, folder, build):
        super().__init__(folder)
        self._build, self._loads, self._paused = build, [], []
        self.left = [
            example
            for example in examples_of(name)
            if example.language != "synopsis" and not is_elsewhere(example)
        ]

    def take(self, part, language="sh"):
        """The first example that holds `part` and has not been taken. The test has to use it."""
        found = [each for each in self.left if each.language == language and part in each.text]
        assert found, f"no example with {part!r} is left among {self.left}"
        self.left.remove(found[0])
        return found[0].text

    def run(self, part, *patterns, **options):
        """Runs the next command that holds `part`. Its output has to match all the patterns."""
        return self.do(self.take(part), *patterns, **options)

    def do(self, command, *patterns, status=0, work_ms=250, until=lambda: True):
        """Any command. One that attaches goes on until `until`, and each load's `work_ms`."""
        log = self.home / f".{os.urandom(4).hex()}.log"
        earlier = self.pids()
        self.shell.stdin.write(
            f"{{ {command}\n}} </dev/null &>{HOME}/{log.name}; echo $?\n".encode()
        )
        served = ""
        if " -http=" in command:
            served = self._browse(log, earlier)
        elif _ATTACHES.search(command) and not command.endswith("&"):
            self._record(earlier, work_ms, until)
        wait_until(self._is_done, patience_s=3 * PATIENCE_S)
        output = log.read_text(errors="replace") + served
        ending = int(self.shell.stdout.readline())
        assert served or ending == status, f"{command}\n{output}"  # Ctrl-C kills pprof
        assert "Traceback" not in output
        assert until(), f"{command}\n{output}"
        for pattern in patterns:
            assert re.search(pattern, output, re.MULTILINE), f"{command}\n{output[:5000]}"
        return output

    def put(self, name, content):
        """A file in the user's folder: a text, or a copy."""
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        else:
            shutil.copy(content, path)
        return path

    def start(self, command, pid=1234, cgroup="", may_pause=True):
        """A load that prints "ready" and works for ever, or only while it is being sampled."""
        self.put("bin/as-pid", self._build("as_pid.c"))
        self.do(f"sudo as-pid {pid} {command} >{pid}.out")
        [load] = [each for each in self.pids() if _inner_pid(each) == pid]
        wait_until(lambda: "ready" in (self.home / f"{pid}.out").read_text())
        (self.cgroup / cgroup).mkdir(parents=True, exist_ok=True)
        (self.cgroup / cgroup / "cgroup.procs").write_text(str(load))
        self._loads.append(load)
        if may_pause:
            self._paused.append(load)
            os.kill(load, signal.SIGSTOP)

    def fetch(self, url):
        with self.network():
            return run("python3", "-Ic", _FETCH, url, env={})

    def _is_done(self):
        return select.select([self.shell.stdout], [], [], 0)[0]

    def _record(self, earlier, work_ms, until):
        recorders = []

        def has_begun():
            with suppress(ProcessLookupError, PermissionError):
                recorders.extend(filter(is_recording, self.pids() - earlier))
            return recorders or self._is_done()

        wait_until(has_begun, pause_s=0.03)
        for pid in recorders:
            goals = {load: process_cpu_ms(load) + work_ms for load in self._loads}
            with self._working():
                for load, goal in goals.items():
                    wait_until(lambda: process_cpu_ms(load) >= goal)  # noqa: B023
                wait_until(lambda: self._is_done() or until(), pause_s=0.1)
            with suppress(ProcessLookupError):  # its -d may be over
                os.kill(pid, signal.SIGINT)

    def _browse(self, log, earlier):
        """The table of functions that pprof serves."""

        def address():
            return log.exists() and re.search(r"Serving web UI on (\S+)\n", log.read_text())

        with self._working():  # it may be fetching from an agent
            wait_until(lambda: address() or self._is_done())
        assert address(), log.read_text()
        port = int(address()[1].rpartition(":")[2])
        sockets = Path(f"/proc/{self.shell.pid}/net/tcp")
        wait_until(lambda: f":{port:04X} 00000000:0000 0A" in sockets.read_text())
        page = self.fetch(f"{address()[1]}/ui/top")
        for pid in self.pids() - earlier:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGINT)
        return re.search(r"makeTopTable\( *\d.*", page)[0]

    @contextmanager
    def _working(self):
        for load in self._paused:
            os.kill(load, signal.SIGCONT)
        yield
        for load in self._paused:
            os.kill(load, signal.SIGSTOP)


def _inner_pid(pid):
    return int(re.search(r"NSpid:.*\t(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
