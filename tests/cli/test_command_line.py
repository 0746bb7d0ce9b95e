"""Invalid arguments, which are rejected before any privilege is needed."""

import os
import threading

import pytest

from ebpfprof.cli.main import main
from ebpfprof.session import values

from support.profiler import Profiler, process_state, wait_until

MARK = ("--", "touch", "ran")


@pytest.fixture
def profiler(tmp_path):
    with Profiler(tmp_path) as profiler:
        yield profiler


@pytest.fixture
def rejected(tmp_path, monkeypatch, capfd):
    """Runs a command in this process, and returns its one line of error. No file may change."""
    monkeypatch.chdir(tmp_path)
    existing = tmp_path / "profile.pb.gz"
    existing.write_text("existing")

    def run(*arguments, status):
        assert main(arguments) == status
        stdout, stderr = capfd.readouterr()
        assert (stdout, stderr.count("\n"), os.listdir()) == ("", 1, [existing.name])
        assert existing.read_text() == "existing"
        assert stderr.startswith("ebpfprof: ")
        assert "internal error" not in stderr
        return stderr

    return run


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ((), 2, "nothing to record"),
        (("--",), 2, "nothing to record"),
        (("--pid", "4194303", *MARK), 2, "not both"),
        (("--all", *MARK), 2, "-d limits the time"),
        (("--all", "--pid", "4194303"), 2, "either --pid or --all"),
        (("--all", "--cgroup", "nowhere"), 2, "either --cgroup or --all"),
        (("--cgroup", "nowhere", "--no-children"), 2, "no meaning with --cgroup"),
        (("--cgroup", " "), 2, "the path is empty"),
        (("--cgroup", "/no/such.service"), 1, "/no/such.service is not a cgroup"),
        (("--cgroup", "/etc"), 1, "/etc is not a cgroup"),
        (("touch", "ran"), 2, "put -- before it"),
        (("4194303",), 2, "write --pid 4194303"),
        (("--frequenzy", "9", *MARK), 2, "unknown option --frequenzy"),
        *[
            (("--pid", pid), 2, "expected pids")
            for pid in ("redis", "0", "-5", "", "9" * 30, "1.5")
        ],
        *[(("-F", f, *MARK), 2, "from 1 to 100000") for f in ("0", "-1", "9.5", "nan", "100001")],
        *[(("-d", d, *MARK), 2, "200ms, 2m") for d in ("0", "-1", "5 parsecs", "inf", "1,5")],
        *[(("--stack-limit", size, *MARK), 2, "4K to 2M") for size in ("512", "3M", "big")],
        *[(("--unwind", m, *MARK), 2, "dwarf,ehabi") for m in ("orc", "", "fp,no-fp", "no-orc")],
        (("--raw", "nowhere/a.raw", *MARK), 1, "folder does not exist"),
        (("--event", "cycle", *MARK), 2, "cpu-clock"),
        (("--mode", "heap", "--event", "cycles", *MARK), 2, "no meaning with --mode heap"),
        (("--sample-bytes", "1", *MARK), 2, "use --mode heap"),
        *[(("--mode", "heap", "--sample-bytes", n, *MARK), 2, "up to 1G") for n in ("2G", "x")],
        (("--debug-dir", "nowhere", *MARK), 2, "nowhere is not a folder"),
        (("-o", "a.pprof", "--stats", "./a.pprof", *MARK), 2, "would overwrite"),
        (("--pid", "4194303"), 1, "no process has the pid 4194303"),
        (("-o", "out.txt", *MARK), 1, "end its name in .pb.gz"),
        (("-o", "nowhere/out.pb.gz", *MARK), 1, "folder does not exist"),
        (("-o", "/proc/out.pb.gz", *MARK), 1, "cannot write /proc/out.pb.gz"),
        (("-o", "x" * 300 + ".pb.gz", *MARK), 1, "file name too long"),
        (("--stats", ".", *MARK), 1, "give the name of a file"),
        (("--", "no-such-\x1b[2Jcommand"), 127, "command not found: no-such-\\x1b[2Jcommand"),
        (("--", "/etc/passwd"), 126, "not an executable file"),
        (("--", ""), 1, "the command is empty"),
    ],
)
def test_invalid_record(rejected, arguments, status, message):
    assert message in rejected(*arguments, status=status)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (MARK, 2, "nothing to trace"),
        (("-f", "main"), 2, "nothing to record"),
        (("-f", "libc:", *MARK), 2, "names no function"),
        (("-f", "main", "--list", "--all"), 2, "--list needs --pid"),
        (("-f", "main", "--args", "float", *MARK), 2, "int, uint"),
        (("-f", "main", "--result", "int,int", *MARK), 2, "at most 1"),
        (("-f", "main", "--depth", "0", *MARK), 2, "expected a whole number from 1"),
        (("-f", "main", "--min-duration", "soon", *MARK), 2, "expected a duration"),
        (("-f", "main", "-o", "nowhere/a.trace.json", *MARK), 1, "folder does not exist"),
        (("-f", "no_such_thing", "--list", *MARK), 1, "no function matches no_such_thing"),
        (("-f", "libx:read", "--list", *MARK), 1, "no loaded file is called libx"),
    ],
)
def test_invalid_trace(rejected, arguments, status, message):
    assert message in rejected("trace", *arguments, status=status)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("top", "nothing to record"),
        ("top --pid 4194303 -i 1ms", "100ms or more"),
        ("top --pid 4194303 --recent 1h", "--cumulative"),
        ("top --pid 4194303 --mode heap", "offcpu"),
        ("doctor uprobe", "uprobes"),
        ("completion", "bash, zsh, fish"),
    ],
)
def test_invalid_arguments_of_other_commands(rejected, arguments, message):
    assert message in rejected(*arguments.split(), status=2)


def test_thread_id_is_not_a_pid(profiler):
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    profiler.callback(done.set)
    assert "is a thread of process" in profiler.refusal("--pid", thread.native_id)


def test_zombie_is_rejected(profiler):
    zombie = profiler.spawn("true")
    wait_until(lambda: process_state(zombie.pid) == "Z")
    assert "has already exited" in profiler.refusal("--pid", zombie.pid)


def test_accepted_spellings_of_values():
    durations = ("5", "1.5s", "200ms", "2m", "1h", " 3 S", ".5")
    assert [values.duration(text) for text in durations] == [5, 1.5, 0.2, 120, 3600, 3, 0.5]
    assert [values.frequency(text) for text in ("99", "99Hz", "1.5k")] == [99, 99, 1500]
    assert [values.stack_limit(text) for text in ("5000", "64k", "1MiB")] == [
        8192,
        1 << 16,
        1 << 20,
    ]
    assert (
        values.methods("dwarf, FP") == values.methods("no-code,no-ehabi,no-go") == {"dwarf", "fp"}
    )
    assert values.pids("12,34, 56\n78 ") == [12, 34, 56, 78]
