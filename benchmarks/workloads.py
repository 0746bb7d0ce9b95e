"""The programs that benchmarks profile. Each runs under steady load until its block ends."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"
REPOSITORY = Path(__file__).parents[1]
TEST_PROGRAMS = REPOSITORY / "tests" / "programs"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ebpfprof")
JAVAC_WARM_UP_ROUNDS = 3
SERVICE_WARM_UP_THOUSANDS = 30  # of requests
GO, JDK, OLD_JDK = "go-nocgo=1.26", "openjdk=25", "openjdk=17"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
TWENTY_FRAMES = 20

PYTHON_WORK = """
import ast, difflib, json, pathlib, re, zlib
sources = [p.read_text() for p in sorted(pathlib.Path(ast.__file__).parent.glob("[a-c]*.py"))]
while True:
    for source in sources:
        tree = ast.parse(source)
        compile(tree, "source", "exec")
        list(difflib.unified_diff(source.splitlines(), ast.unparse(tree).splitlines()))
        zlib.compress(json.dumps(sorted(re.findall(r"\\w+", source))).encode())
"""

CXX_SOURCE = """
#include <bits/stdc++.h>
int main(int argc, char **argv) {
    std::map<std::string, std::vector<std::string>> matches;
    std::regex pattern(argv[argc - 1]);
    for (std::string line; std::getline(std::cin, line);)
        if (std::smatch match; std::regex_search(line, match, pattern))
            matches[match.str()].push_back(line);
    for (auto &[text, lines] : matches)
        std::cout << text << std::setw(8) << lines.size() << std::endl;
}
"""


def conda(package: str) -> Path:
    """Installs a package from conda-forge, in the same place as the tests do."""
    sys.path.append(str(TEST_PROGRAMS.parent))
    from support import runtimes  # noqa: PLC0415 - it imports pytest

    return runtimes.conda(package)


def compile_c(source: Path, output: Path, *flags: str) -> Path:
    subprocess.run(["gcc", "-O2", "-pthread", *flags, source, "-o", output], check=True)
    return output


def build(name: str, folder: Path) -> Path:
    """Compiles a file of programs/ as distributions do: with no frame pointers."""
    flags = ("-fomit-frame-pointer", "-fno-optimize-sibling-calls")
    return compile_c(PROGRAMS / f"{name}.c", folder / name, *flags)


def installed(pattern: str, package: str) -> Path:
    """The last path that matches. `package` is the Debian package that has it."""
    if paths := sorted(Path("/").glob(pattern)):
        return paths[-1]
    raise RuntimeError(f"/{pattern} is missing: install {package}")


@contextmanager
def running(
    *command: str | Path, stdin: int | None = None, stdout: int = subprocess.DEVNULL
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs it in a new process group, which is killed when the block ends."""
    with subprocess.Popen(
        command, stdin=stdin, stdout=stdout, stderr=subprocess.DEVNULL, process_group=0
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def xz(_folder: Path) -> Iterator[int]:
    feed = "while cat /usr/bin/python3 /usr/bin/g++ /usr/bin/openssl /usr/bin/perl; do :; done"
    with running("sh", "-c", feed, stdout=subprocess.PIPE) as feeder:
        assert feeder.stdout
        with running("xz", "-T1", "-6", stdin=feeder.stdout.fileno()) as process:
            yield process.pid


@contextmanager
def redis(folder: Path) -> Iterator[int]:
    socket = folder / "redis.sock"
    settings = ("--port", "0", "--unixsocket", socket, "--save", "", "--dir", folder)
    commands = "set,get,incr,lpush,lpop,sadd,hset,zadd,zpopmin,lrange_100"
    load = ("-s", socket, "-l", "-t", commands, "-r", "100000", "-P", "16", "-n", "200000")
    socket.unlink(missing_ok=True)
    with running("redis-server", *settings) as server:
        while not socket.exists():
            if server.poll() is not None:
                raise RuntimeError("redis-server did not start")
            time.sleep(0.01)
        with running("redis-benchmark", *load):
            yield server.pid


@contextmanager
def postgres(_folder: Path) -> Iterator[int]:
    """pgbench's default transactions on four connections. No server process starts or exits."""
    tools = installed("usr/lib/postgresql/*/bin/postgres", "postgresql").parent
    nobody = ("setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups")  # it refuses root
    with tempfile.TemporaryDirectory() as data:
        shutil.chown(data, "nobody")
        initdb = (tools / "initdb", "--no-sync", "--auth=trust", "--username=bench", data)
        subprocess.run([*nobody, *initdb], cwd=data, check=True, capture_output=True)
        settings = ("--listen-addresses=", "--fsync=off", "--autovacuum=off")
        client = ("-h", data, "-p", "5432", "-U", "bench")
        serve = (tools / "postgres", "-D", data, "-k", data, "-p", "5432", *settings)
        with running("env", "-C", data, *nobody, *serve) as server:
            try:
                while subprocess.run([tools / "pg_isready", "-q", *client], check=False).returncode:
                    if server.poll() is not None:
                        raise RuntimeError("postgres did not start")
                    time.sleep(0.05)
                pgbench = (tools / "pgbench", *client, "postgres")
                subprocess.run([*pgbench, "-i", "-s4"], check=True, capture_output=True)
                # It reports its progress once all its clients have connected.
                load = ("sh", "-c", 'exec "$@" 2>&1', "-", *pgbench, "-n", "-c4", "-P1", "-T86400")
                with running(*load, stdout=subprocess.PIPE) as clients:
                    await_lines(clients, 2)
                    yield server.pid
            finally:
                server.send_signal(signal.SIGQUIT)  # its children are in other process groups
                server.wait()


@contextmanager
def python3(_folder: Path) -> Iterator[int]:
    with running("/usr/bin/python3", "-I", "-c", PYTHON_WORK) as process:
        yield process.pid


@contextmanager
def openssl(_folder: Path) -> Iterator[int]:
    """Goes through all its algorithms, a second each."""
    with running("openssl", "speed", "-seconds", "1", "-bytes", "4096") as process:
        yield process.pid


@contextmanager
def gxx(folder: Path) -> Iterator[int]:
    source = folder / "grep.cc"
    source.write_text(CXX_SOURCE)
    loop = 'while TMPDIR="${0%/*}" g++ -O2 -c "$0" -o /dev/null; do :; done'
    with running("sh", "-c", loop, source) as process:
        yield process.pid


@contextmanager
def rustc(folder: Path) -> Iterator[int]:
    """An optimized build of the crate regex-syntax, on one thread at a time."""
    crate = installed("usr/share/cargo/registry/regex-syntax-*", "librust-regex-syntax-dev")
    options = ("--crate-type=lib", "--edition=2018", "--cap-lints=allow", "-O", "-Ccodegen-units=1")
    command = ("rustc", *options, "--out-dir", folder, crate / "src" / "lib.rs")
    with running("sh", "-c", 'while "$@"; do :; done', "-", *command) as process:
        yield process.pid


def await_lines(process: subprocess.Popen[bytes], count: int) -> None:
    assert process.stdout
    if not all(process.stdout.readline() for _ in range(count)):
        raise RuntimeError(f"{process.args[0]} ended early, with status {process.wait()}")


@contextmanager
def go(folder: Path) -> Iterator[int]:
    """Go's type checker on Go's library, after a first round."""
    root, program = conda(GO), folder / "typecheck"
    settings = (f"GOROOT={root}/go", f"GOCACHE={root}/cache", "CGO_ENABLED=0", "GOTOOLCHAIN=local")
    build = (root / "bin" / "go", "build", "-o", program, PROGRAMS / "typecheck.go")
    subprocess.run(["env", *settings, *build], check=True)
    with running("env", *settings, program, stdout=subprocess.PIPE) as process:
        await_lines(process, 1)
        yield process.pid


@contextmanager
def java_service(_folder: Path) -> Iterator[int]:
    """The JDK's HTTP server with XML, streams and gzip, in a VM with no flags, once it is warm."""
    java = conda(JDK) / "lib" / "jvm" / "bin" / "java"
    with running(java, PROGRAMS / "Shop.java", stdout=subprocess.PIPE) as server:
        assert server.stdout
        load = (sys.executable, "-I", PROGRAMS / "shop_client.py", server.stdout.readline().strip())
        with running(*load, stdout=subprocess.PIPE) as client:
            await_lines(client, SERVICE_WARM_UP_THOUSANDS)
            yield server.pid


@contextmanager
def javac(
    folder: Path, warm_up_rounds: int = JAVAC_WARM_UP_ROUNDS, jdk: str = JDK
) -> Iterator[int]:
    """javac on java.util, in a VM with no flags. Its JIT is still busy long after the warm-up."""
    home = conda(jdk) / "lib" / "jvm"
    with zipfile.ZipFile(home / "lib" / "src.zip") as archive:
        names = [name for name in archive.namelist() if name.startswith("java.base/java/util/")]
        sources = [archive.extract(name, folder) for name in names if name.endswith(".java")]
    options = ("--patch-module", f"java.base={folder}/java.base", "-d", folder / "classes")
    command = (home / "bin" / "java", PROGRAMS / "Again.java", *options, *sources)
    with running(*command, stdout=subprocess.PIPE) as process:
        await_lines(process, warm_up_rounds + 1)
        yield process.pid


@contextmanager
def built_by(compiler: tuple[str | Path, ...], folder: Path) -> Iterator[int]:
    """A small program with debug info, much of whose library is inlined."""
    subprocess.run([*compiler, "-g", "-o", folder / "program"], check=True)
    with running(folder / "program", str(10**9)) as process:
        yield process.pid


@contextmanager
def twenty(folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Its stacks have 20 frames, and it measures the time that it loses to interrupts."""
    with running(build("twenty", folder), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        await_lines(process, 1)
        yield process


@contextmanager
def twenty_in_python(_folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    command = ("/usr/bin/python3", "-I", PROGRAMS / "twenty.py")
    with running(*command, stdout=subprocess.PIPE) as process:
        await_lines(process, 1)
        yield process


@contextmanager
def twenty_in_java(_folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    java = conda(JDK) / "lib" / "jvm" / "bin" / "java"
    flags = ("-XX:CompileCommand=quiet", "-XX:CompileCommand=dontinline,Twenty::*")
    with running(java, *flags, PROGRAMS / "Twenty.java", stdout=subprocess.PIPE) as process:
        await_lines(process, 1)
        yield process


def of_runtime(module: str, function: str) -> Callable[[Path], AbstractContextManager[int]]:
    """A workload in runtime_workloads/, whose modules import this one."""

    def start(folder: Path) -> AbstractContextManager[int]:
        return getattr(import_module(f"runtime_workloads.{module}"), function)(folder)

    return start


RUNTIME_WORKLOADS = {
    "tsc": of_runtime("node", "tsc"),
    "node-service": of_runtime("node", "node_service"),
    "csc": of_runtime("dotnet", "csc"),
    "dotnet-service": of_runtime("dotnet", "dotnet_service"),
    "ruby": of_runtime("ruby", "rdoc"),
    "php": of_runtime("php", "php_parser"),
    "perl": of_runtime("perl", "pod_text"),
    "luajit": of_runtime("luajit", "luacheck"),
    "erlang": of_runtime("erlang", "erlang_compiler"),
}
WORKLOADS: dict[str, Callable[[Path], AbstractContextManager[int]]] = {
    "xz": xz,
    "redis": redis,
    "postgres": postgres,
    "python3": python3,
    "g++": gxx,
    "rustc": rustc,
    "go": go,
    "java-service": java_service,
    "javac": javac,
    "javac-cold": partial(javac, warm_up_rounds=0),
    "javac17-cold": partial(javac, warm_up_rounds=0, jdk=OLD_JDK),
    "openssl": openssl,
    "c++": partial(built_by, ("g++", "-O2", "-std=c++17", TEST_PROGRAMS / "library.cc")),
    "rust": partial(built_by, ("rustc", "-O", TEST_PROGRAMS / "library.rs")),
    **RUNTIME_WORKLOADS,
}
# Those for which there are speed targets.
TARGET_PROGRAMS = (
    "xz",
    "redis",
    "postgres",
    "python3",
    "g++",
    "rustc",
    "go",
    "java-service",
    "javac",
)
# Each keeps just one core busy.
SINGLE_THREADED = ("xz", "python3", "g++", "rustc", "ruby", "php", "perl", "luajit")
SHELL_LOOPS = ("g++", "rustc")  # the process is a shell that starts one child after another
