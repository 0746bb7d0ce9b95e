"""A real terminal: a shell with job control, in a tmux server of the test's own."""

import os
import re
import shlex
import time
from pathlib import Path

from support.profiler import EBPFPROF, TIMEOUT_S
from support.tools import run


class Terminal:
    """Its shell is dash, which unlike bash keeps the terminal modes that a program leaves."""

    def __init__(self, folder, columns=100, lines=30):
        self._socket = folder / "tmux.socket"
        path = f"{Path(EBPFPROF).parent}:{os.environ['PATH']}"
        variables = (f"PATH={path}", "TERM=screen", "LANG=C.UTF-8", "EBPFPROF_CACHE=off")
        shell = shlex.join(["env", "-i", *variables, "dash"])
        self.tmux("new-session", "-d", "-c", folder, "-x", columns, "-y", lines, f"exec {shell}")
        self.wait_for(r"^#$")

    def tmux(self, *arguments):
        return run("tmux", "-u", "-f", os.devnull, "-S", self._socket, *arguments, encoding="utf-8")

    def close(self):
        if self._socket.exists():
            self.tmux("kill-server")
            self._socket.unlink()

    def type(self, text):
        self.tmux("send-keys", "-l", text)

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def enter(self, line):
        self.type(line)
        self.press("Enter")

    def resize(self, columns, lines):
        self.tmux("resize-window", "-x", columns, "-y", lines)

    def screen(self, *options):
        return self.tmux("capture-pane", "-p", *options)

    def wait_for(self, *patterns, without=None):
        """Returns the first screen that matches all patterns."""
        deadline = time.monotonic() + TIMEOUT_S
        while True:
            screen = self.screen()
            has_all = all(re.search(pattern, screen, re.MULTILINE) for pattern in patterns)
            if has_all and not (without and re.search(without, screen, re.MULTILINE)):
                return screen
            assert time.monotonic() < deadline, f"{patterns} without {without}:\n{screen}"
            time.sleep(0.03)

    def ask(self, variable):
        return self.tmux("display-message", "-p", f"#{{{variable}}}").strip()

    def job(self):
        """The pid of the shell's one child."""
        shell = self.ask("pane_pid")
        return int(run("pgrep", "-P", shell))

    def modes(self):
        flags = [self.ask(name) for name in ("alternate_on", "cursor_flag", "keypad_cursor_flag")]
        return flags, run("stty", "-g", "-F", self.ask("pane_tty"))
