"""Completion, by pressing Tab in the real shells."""

import os
import pty
import select
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.profiler import EBPFPROF, wait_until
from support.tools import tool

pytestmark = pytest.mark.reference

SHELLS = {
    "bash": (["--norc", "-i"], "source <(ebpfprof completion bash)"),
    "zsh": (["-fi"], "bindkey -e; autoload compinit; compinit -uD; . <(ebpfprof completion zsh)"),
    "fish": (["--no-config", "-i"], "ebpfprof completion fish | source"),
}
LINES = {
    "repl": "replay",
    "trace --min-d": "trace --min-duration",
    "--mode of": "--mode offcpu",
    "record --mode=he": "record --mode=heap",
    "--unwind dwarf,eh": "--unwind dwarf,ehabi",
    "report --diff bef": "report --diff before.pb.gz",
    "replay x --sysroot b": "replay x --sysroot board",
    "-F 9 -- sha512s": "-F 9 -- sha512sum",
}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab(shell, tmp_path):
    (tmp_path / "before.pb.gz").touch()
    (tmp_path / "board").mkdir()
    options, setup = SHELLS[shell]
    path = f"{Path(EBPFPROF).parent}:/usr/bin:/bin"
    environment = {
        "HOME": str(tmp_path / "board"),
        "PATH": path,
        "TERM": "xterm",
        "LANG": "C.UTF-8",
    }
    # Otherwise fish would start to read all manual pages, in the background.
    (tmp_path / "board/.local/share/fish/generated_completions").mkdir(parents=True)
    typed = tmp_path / "typed"
    with ExitStack() as cleanup:
        keyboard, terminal = pty.openpty()
        for fd in (keyboard, terminal):
            cleanup.callback(os.close, fd)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        command = [tool("setsid"), "--ctty", tool(shell), *options]
        process = subprocess.Popen(command, cwd=tmp_path, env=environment, **streams)
        cleanup.enter_context(process)
        cleanup.callback(process.kill)

        def enter(keys, lines):
            def is_done():
                while select.select([keyboard], [], [], 0)[0]:
                    os.read(keyboard, 1 << 16)
                return typed.exists() and typed.read_text().count("\n") == lines

            os.write(keyboard, f"{keys}\n".encode())
            wait_until(is_done)

        enter(f"{setup}; touch typed", 0)
        for number, line in enumerate(LINES, 1):
            enter(f"ebpfprof {line}\t >>typed\x01echo ", number)  # Ctrl-A goes to the line's start
    completed = [line.rstrip("/") for line in typed.read_text().splitlines()]
    assert completed == [f"ebpfprof {line}" for line in LINES.values()]
