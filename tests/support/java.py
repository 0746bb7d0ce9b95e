"""Starts real JVMs on the programs in tests/programs/java, and records them."""

from pathlib import Path

from support.profiler import let_spin
from support.runtimes import conda, matrix

VERSIONS = matrix(17, 21, 25)
NEWEST = VERSIONS[-1]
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
    """The process once it is ready, and what it has said until then."""
    target, said = profiler.spawn(*command), []
    while (line := target.stdout.readline().decode()) != "ready\n":
        assert line, said
        said.append(line)
    return target, said


def main_thread(pid):
    """Java's, which is the first that the launcher starts."""
    tasks = [task for task in Path(f"/proc/{pid}/task").iterdir() if task.name != str(pid)]
    return next(int(task.name) for task in tasks if (task / "comm").read_text() == "java\n")


def record(profiler, pid, ms, *arguments):
    """For so much of the main thread's CPU time."""
    process = profiler.start_recording("--pid", pid, *arguments)
    let_spin(main_thread(pid), ms)
    process.terminate()
    return profiler.finish(process)


def share(stacks, is_right):
    return sum(s.samples for s in stacks if is_right(s)) / sum(s.samples for s in stacks)
