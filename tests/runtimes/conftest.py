import pytest

from support.agents import RunningAgent
from support.java import compile_programs
from support.profiler import EBPFPROF, Profiler
from support.profiles import Recorded
from support.tools import run


@pytest.fixture
def profiler(tmp_path):
    """Only libbpf. The runtimes that have BPF code have their own tests with bcc."""
    with Profiler(tmp_path, "libbpf") as profiler:
        yield profiler


@pytest.fixture
def stored_by_agent(profiler):
    """Runs the agent on a process for some windows, and returns the profile in its store."""

    def record(pid, windows, interval="1s", frequency=99):
        options = ["--interval", interval, "-F", frequency, "--listen", "127.0.0.1:0"]
        agent = RunningAgent(profiler, "--pid", pid, "--store", "store", *options)
        agent.await_windows(windows)
        agent.stop()
        stored = profiler.folder / "stored.pb.gz"
        run(EBPFPROF, "query", "--store", profiler.folder / "store", "-o", stored)
        return Recorded(stored)

    return record


@pytest.fixture(scope="session")
def classes(tmp_path_factory):
    """The folder with the compiled Java programs and their native library."""
    return compile_programs(tmp_path_factory.mktemp("classes"))
