"""Starts real JVMs on the programs in tests/programs/java, and records them."""

import re
import zipfile
from pathlib import Path

from support.debian import debian, use_own_libraries
from support.profiler import let_spin
from support.runtimes import conda
from support.tools import PROGRAMS, run

VERSIONS = [8, 11, 17, 21, 25, 27]
BETWEEN = [
    9,
    10,
    20,
    22,
    23,
    24,
    26,
]  # releases without long-term support, which only one test runs
OLDEST = VERSIONS[0]
NEWEST = 25  # of conda-forge, and with javac. Later ones are JREs from Debian unstable.
# The test programs name the methods that must not be inlined, or must stay interpreted.
AS_NAMED = [
    "-XX:CompileCommand=quiet",
    "-XX:CompileCommand=dontinline,*::apart*",
    "-XX:CompileCommand=exclude,*::interpreted*",
]
CHAIN = (
    "demo.Chain.main",
    "demo.Chain.lambda$main$0",
    "demo.Chain.outer",
    "demo.Chain.handled",
    "demo.Chain.callBack",
    "Java_demo_Chain_callBack",
    "demo.Chain.calledBack",
    "demo.Chain$Nested.größe",
    "demo.Chain.inner",
    "demo.Chain.spin",
    "Java_demo_Chain_spin",
)


def home(version):
    if version > NEWEST:
        root = debian("sid", "amd64", f"openjdk-{version}-jre-headless")
        jre = root / f"usr/lib/jvm/java-{version}-openjdk-amd64"
        use_own_libraries(root, jre / "bin/java", "libm.so.6", "libstdc++.so.6", "libz.so.1")
        return jre
    folder = conda(f"openjdk={version}")
    return folder / "lib" / "jvm" if (folder / "lib" / "jvm").exists() else folder


def compile_programs(folder, compiler="gcc"):
    """The classes, for every version, and their native library."""
    jdk, sources = home(OLDEST), PROGRAMS / "java"
    run(jdk / "bin" / "javac", "-encoding", "utf8", "-d", folder, *sources.glob("*.java"))
    flags = ["-O1", "-shared", "-fPIC", f"-I{jdk}/include", f"-I{jdk}/include/linux"]
    run(compiler, *flags, sources / "natives.c", "-o", folder / "natives.so")
    return folder


def java(jdk, classes, *arguments):
    quiet = ["-XX:+PerfDisableSharedMem"]
    spelling = ["-Dfile.encoding=UTF-8", "-Dstdout.encoding=UTF-8"]
    ours = [f"-Dnatives={classes}/natives.so", "-cp", classes]
    return [jdk / "bin" / "java", *quiet, *spelling, *ours, *arguments]


def javac_arguments(version, folder, *packages):
    """Unpacks these packages of the JDK's own library in `folder`, where it must be run."""
    jdk, is_modular = home(version), version > 8
    pattern = re.compile(rf"(java.base/)?java/({'|'.join(packages)})/[^/]*java")
    with zipfile.ZipFile(jdk / ("lib/src.zip" if is_modular else "src.zip")) as archive:
        archive.extractall(folder, names := list(filter(pattern.fullmatch, archive.namelist())))
    (folder / "out").mkdir(exist_ok=True)
    patch = ["--patch-module", "java.base=java.base"] * is_modular
    return ["-XDignore.symbol.file", "-nowarn", *patch, "-d", "out", *names]


def start(profiler, command):
    """The process once it is ready, and the lines that it has printed until then."""
    target, output = profiler.spawn(*command), []
    while (line := target.stdout.readline().decode()) != "ready\n":
        assert line, output
        output.append(line)
    return target, output


def main_thread(pid):
    """The tid of Java's main thread, which is not the process's first thread."""
    tasks = [task for task in Path(f"/proc/{pid}/task").iterdir() if task.name != str(pid)]
    return next(int(task.name) for task in tasks if (task / "comm").read_text() == "java\n")


def record(profiler, pid, ms, *arguments):
    """Records `ms` of the main thread's CPU time."""
    process = profiler.start_recording("--pid", pid, *arguments)
    for done in range(0, ms, 1000):  # each wait has a time limit
        let_spin(main_thread(pid), min(ms - done, 1000))
    process.terminate()
    return profiler.finish(process)


def share(stacks, is_right):
    return sum(s.samples for s in stacks if is_right(s)) / sum(s.samples for s in stacks)


def chain_of(recorded, stack):
    """The program's own frames, root first, without marks and the classes of lambdas."""
    names = [frame.name for frame in recorded.source(stack)]
    return tuple(name for name in names if re.match(r"(Java_)?demo(?!.*(\$\$Lambda|\]))", name))


def is_complete(stack):
    return stack.labels["unwind"] == "complete"


def assert_exact(recorded, stacks, chain=CHAIN, at_least=100):
    assert sum(stack.samples for stack in stacks) >= at_least
    exact = share(stacks, lambda s: is_complete(s) and chain_of(recorded, s) == chain)
    assert exact >= 0.99, recorded.chains().most_common(5)


def assert_lines_are_the_jvms(recorded, stacks, output):
    """`output` is the stack trace that Chain prints."""
    expected = [(name, file, max(int(line), 0)) for name, file, line in map(str.split, output)]

    def has_expected_lines(stack):
        found = [f[:3] for f in recorded.source(stack) if f.name in CHAIN and "." in f.name]
        return found == expected

    assert share(stacks, has_expected_lines) >= 0.99


def assert_workout_is_whole(recorded, stacks):
    names = ("main", "apartFirst", "apartSecond", "apartThird")
    chain = tuple(f"demo.Workout.{name}" for name in names)

    def is_right(stack):
        found = chain_of(recorded, stack)[:4]
        return is_complete(stack) and found and found == chain[: len(found)]

    assert share(stacks, is_right) >= 0.98, recorded.stats["ended_in"]
    leaves = {stack.user[-1] for stack in stacks}
    for stub in ("vtable chunks", "adapters"):
        assert any(stub in leaf for leaf in leaves), leaves
