"""The examples of the runtimes' pages, each on the newest version of its runtime."""

import pytest

from support import golang
from support.runtimes import conda
from support.tools import run

pytestmark = pytest.mark.live

# It says "ready", and then spins in `handle`: for ever if $FOREVER is set.
GO_SERVER = """package main
import "os"
//go:noinline
func handle() (sum int) { for n := 0; n < 1e6; n++ { sum ^= n }; return }
func main() {
    os.Stdout.WriteString("ready\\n")
    for n := 0; n < 800 || os.Getenv("FOREVER") != ""; n++ { handle() }
}"""
# Methods get their names only while the VM lives, so it outlasts many reads.
JAVA_APP = """class App {
    static volatile int steps;
    public static void main(String[] arguments) {
        var threads = java.lang.management.ManagementFactory.getThreadMXBean();
        while (threads.getCurrentThreadCpuTime() < 2e9) for (steps = 0; steps < 100_000;) steps++;
    }
}"""


def test_go_and_python(follow):
    newest = golang.VERSIONS[-1]
    go = golang.go_command(newest)
    page = follow("docs/runtimes.md")
    page.put("server.go", GO_SERVER)
    run(go, "build", "server.go", cwd=page.home, env=golang.environment(newest))

    page.run("timeit", "per loop")
    page.run("report", r"JSONEncoder\.encode(.*\n)+.*JSONEncoder\.iterencode")

    page.start("env FOREVER=1 ./server", may_pause=False)
    page.run("--pid", r"%.* main\.handle")
    page.do("go tool pprof -top profile.pb.gz", r"%.* main\.handle")
    page.run("./server", r"%.* main\.handle")


def test_java(follow):
    tools = conda("openjdk=25") / "lib" / "jvm" / "bin"
    page = follow("docs/runtimes/java.md")
    page.put("bin/java", f'#!/bin/sh\nexec {tools}/java "$@"\n').chmod(0o755)
    run(tools / "javac", page.put("App.java", JAVA_APP))
    run(tools / "jar", "cfe", "app.jar", "App", "App.class", cwd=page.home)
    page.run("app.jar", r"%.* App\.main")
    page.run("report", r"%.* App\.main")
