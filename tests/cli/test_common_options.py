"""What every command has in common."""

import gc
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from ebpfprof import __version__
from ebpfprof.cli import commands, doctor, top
from ebpfprof.cli.completion import complete
from ebpfprof.cli.main import main

from support.profiler import EBPFPROF

FOLDED = b"main;draw 2\nmain;parse 3\n"
# Any of these would take at least a fifth of the time budget of --help.
HEAVY = ("ebpfprof.fs", "google", "capstone", "urllib3", "prometheus_client", "pycxxfilt")
HEAVY += (
    "ebpfprof.session.recording",
    "ebpfprof.top.app",
    "ebpfprof.pipeline",
    "ebpfprof.unwind.unwinder",
    "ebpfprof.binary",
)
HELP_FOR_ALL = """
import sys
from ebpfprof.cli import commands, main
for name in commands.COMMANDS:
    try:
        main.main([name, "--help"])
    except SystemExit:
        pass
print(*sys.modules, file=sys.stderr)
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "a.folded").write_bytes(FOLDED)

    def run(*arguments, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        done = subprocess.run([EBPFPROF, *arguments], cwd=tmp_path, check=False, **streams)
        return done.returncode, done.stdout, done.stderr.decode()

    return run


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-P", "-c", HELP_FOR_ALL], capture_output=True, text=True, check=True
    )
    assert [name for name in done.stderr.split() if name.startswith(HEAVY)] == []
    assert done.stdout.count("\nexamples:\n") == len(commands.COMMANDS)
    assert "\x1b" not in done.stdout


@pytest.mark.parametrize("name", commands.COMMANDS)
def test_version_and_completion(name, capsys):
    parser = commands.load(name).parser()
    with pytest.raises(SystemExit):
        parser.parse_args(["--version"])
    assert capsys.readouterr().out == f"ebpfprof {__version__}\n"
    assert f"\n  {name} " in commands.load("record").parser().format_help()

    options = [line.split()[0] for line in complete([name, "--"])[1:]]
    assert {"--help", "--quiet"} <= set(options)
    assert all(option in parser.format_help() for option in options)
    assert ("--output" in options) == (complete([name, "--format", "f"]) == ["words", "folded "])


def test_version_and_help_through_the_launcher(run):
    assert run("--version") == (0, f"ebpfprof {__version__}\n".encode(), "")
    assert b"examples:" in run("record", "--help")[1]


def test_examples_in_help_are_accepted():
    for command, parse in ((top, top.parse), (doctor, doctor.parser().parse_args)):
        examples = re.findall(r"ebpfprof (?:top|doctor) ?(.*?)(?: >|  )", command.parser().epilog)
        assert len(examples) >= 3
        for example in examples:
            assert parse(example.split())


@pytest.mark.parametrize("command", ["record", "trace -f main", "top", "agent"])
def test_main_restores_the_signal_mask_and_gc_thresholds(command, tmp_path, monkeypatch):
    def state():
        return signal.pthread_sigmask(signal.SIG_BLOCK, ()), gc.get_threshold()

    monkeypatch.chdir(tmp_path)
    before = state()
    assert main([*command.split(), "--", "/no/such/program"]) == 127
    assert state() == before


def test_values_are_completed():
    pid = str(os.getpid())
    assert any(line.startswith(f"5,{pid} ") for line in complete(["top", "--pid", f"5,{pid}"]))
    assert complete(["doctor", "upro"]) == ["words", "uprobes "]
    assert complete(["agent", "--loader", "=", "b"]) == ["words", "bcc "]
    assert complete(["check", ""]) == ["files"]
    assert complete(["-F", ""]) == ["words"]


def test_help_as_a_command_and_a_misspelt_one(run):
    assert run("help", "trace") == run("trace", "--help")
    assert "is it `ebpfprof report`?" in run("reprot")[2]


def test_standard_output_has_only_the_profile(run):
    status, stdout, stderr = run("report", "a.folded", "-o", "-")
    assert (status, "parse" in stderr) == (0, True)
    assert run("report", "-", "-qo", "-", "--format", "folded", input=stdout) == (0, FOLDED, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("report", "a.folded", "--format", "folded"), "--format is for -o -"),
        (("replay", "a.raw", "-o", "-", "--stats", "/dev/stdout"), "both take standard output"),
        (("trace", "-f", "f", "-o", "-", "--log", "-", "--", "true"), "both take standard output"),
    ],
)
def test_errors_are_printed_even_when_quiet(run, arguments, message):
    status, stdout, stderr = run(arguments[0], "--quiet", *arguments[1:])
    assert (status, stdout, message in stderr) == (2, b"", True)


def test_closed_pipe_is_not_an_error(run):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        assert run("report", "a.folded", "-qo", "-", stdout=pipe) == (0, None, "")


def test_terminal_gets_no_binary_output(run):
    keyboard, screen = pty.openpty()
    with open(keyboard, "rb"), open(screen, "wb"):
        for option in ("-o", "--raw"):
            status, _, stderr = run(option, "-", "--", "true", stdout=screen)
            assert (status != 0, "terminal" in stderr) == (True, True)
