"""Runs the examples of the pages about language runtimes, each on the runtime's newest version."""

import pytest

from support import golang
from support.dotnet import Dotnet
from support.runtimes import conda
from support.tools import run

pytestmark = pytest.mark.live

# These programs spin in `handle`, for ever if $FOREVER is set.
GO_SERVER = """package main
import "os"
//go:noinline
func handle() (sum int) { for n := 0; n < 1e6; n++ { sum ^= n }; return }
func main() {
    os.Stdout.WriteString("ready\\n")
    for n := 0; n < 800 || os.Getenv("FOREVER") != ""; n++ { handle() }
}"""
NODE_APP = """
function handle() {
    let sum = 0;
    while (process.env.FOREVER || process.cpuUsage().user < 5e5)
        for (let n = 0; n < 1e7; n++) sum ^= n;
    return sum;
}
require("fs").writeSync(1, "ready\\n");
handle();"""
DOTNET_APP = """using System;
class App {
    static volatile int steps;
    static void Handle() { for (steps = 0; steps < 10_000_000;) steps++; }
    static void Main() {
        Console.WriteLine("ready");
        while (Environment.GetEnvironmentVariable("FOREVER") != null
            || Environment.CpuUsage.UserTime.TotalSeconds < 1.5) Handle();
    }
}"""
# Java methods can be named only while the JVM is alive, so this one lives through many reads.
JAVA_APP = """class App {
    static volatile int steps;
    public static void main(String[] arguments) {
        var threads = java.lang.management.ManagementFactory.getThreadMXBean();
        while (threads.getCurrentThreadCpuTime() < 2e9) for (steps = 0; steps < 100_000;) steps++;
    }
}"""


def test_python(open_page):
    page = open_page("docs/how-to/python.md")
    page.example("timeit", "per loop")
    page.example("report", r"JSONEncoder\.encode(.*\n)+.*JSONEncoder\.iterencode")


def test_perl(open_page):
    page = open_page("docs/how-to/perl.md")
    page.example("Text::Wrap", "complete")
    page.example("report", r"\(top level\)(.*\n)+.*Text::Wrap::wrap")


def test_go(open_page):
    newest = golang.VERSIONS[-1]
    go = golang.go_command(newest)
    page = open_page("docs/how-to/go.md")
    page.put("server.go", GO_SERVER)
    run(go, "build", "server.go", cwd=page.home, env=golang.environment(newest))
    page.example("./server", r"%.* main\.handle")
    page.start_workload("env FOREVER=1 ./server", may_stop=False)
    page.example("--pid", r"%.* main\.handle")
    page.run("go tool pprof -top profile.pb.gz", r"%.* main\.handle")


def test_java(open_page):
    tools = conda("openjdk=25") / "lib" / "jvm" / "bin"
    page = open_page("docs/how-to/java.md")
    page.put_command("java", tools / "java")
    run(tools / "javac", page.put("App.java", JAVA_APP))
    run(tools / "jar", "cfe", "app.jar", "App", "App.class", cwd=page.home)
    page.example("app.jar", r"%.* App\.main")
    page.example("report", r"%.* App\.main")


def test_node(open_page):
    node = conda("nodejs=26") / "bin" / "node"
    page = open_page("docs/how-to/node.md")
    page.put_command("node", node)
    page.put("app.js", NODE_APP)
    page.example("app.js", "%.* handle")
    page.start_workload("env FOREVER=1 node app.js", may_stop=False)
    page.example("--pid", "%.* handle")


def test_dotnet(open_page):
    dotnet = Dotnet("10")
    page = open_page("docs/how-to/dotnet.md")
    (page.home / "bin/dotnet").symlink_to(dotnet.program)
    run(*dotnet.compiler(page.home / "app.dll", page.put("App.cs", DOTNET_APP)))
    dotnet.configure(page.home / "app.dll")
    page.example("dotnet app.dll", r"%.* App\.Handle")

    page.start_workload("env FOREVER=1 dotnet app.dll", may_stop=False)
    page.example("--pid 1234", r"%.* App\.Handle")
