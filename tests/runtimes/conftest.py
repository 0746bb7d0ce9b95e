import pytest

from support.java import VERSIONS, home
from support.profiler import Profiler
from support.tools import PROGRAMS, run


@pytest.fixture
def profiler(tmp_path):
    with Profiler(tmp_path, "libbpf") as profiler:
        yield profiler


@pytest.fixture(scope="session")
def classes(tmp_path_factory):
    """Of the Java programs."""
    folder, oldest = tmp_path_factory.mktemp("classes"), home(VERSIONS[0])
    sources = (PROGRAMS / "java").glob("*.java")
    run(oldest / "bin" / "javac", "-encoding", "utf8", "-d", folder, *sources)
    headers = [f"-I{oldest}/include", f"-I{oldest}/include/linux"]
    run(
        "gcc",
        "-O1",
        "-shared",
        "-fPIC",
        *headers,
        PROGRAMS / "java/natives.c",
        "-o",
        folder / "natives.so",
    )
    return folder
