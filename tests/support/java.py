"""Starts real JVMs on the programs in tests/programs/java, and records them."""

from pathlib import Path

from support.profiler import let_spin
from support.runtimes import conda

VERSIONS = [17, 21, 25]
OLDEST, NEWEST = VERSIONS[0], VERSIONS[-1]
# The test programs name the methods that must not be inlined, or must stay interpreted.
AS_NAMED = [
    "-XX:CompileCommand=quiet",
    "-XX:CompileCommand=dontinline,*::apart*",
    "-XX:CompileCommand=exclude,*::interpreted*",
]


def home(version):
    return conda(f"openjdk={version}") / "lib" / "jvm"


def java(jdk, classes, *arguments):
    quiet = ["-XX:+PerfDisableSharedMem", "--enable-native-access=ALL-UNNAMED"]
    spelling = ["-Dfile.encoding=UTF-8", "-Dstdout.encoding=UTF-8"]
    ours = [f"-Dnatives={classes}/natives.so", "-cp", classes]
    return [jdk / "bin" / "java", *quiet, *spelling, *ours, *arguments]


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
    let_spin(main_thread(pid), ms)
    process.terminate()
    return profiler.finish(process)


def share(stacks, is_right):
    return sum(s.samples for s in stacks if is_right(s)) / sum(s.samples for s in stacks)
