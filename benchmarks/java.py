"""Has ebpfprof and perf watch javac together, as it compiles java.util over and over.

The JVM is the one in $JAVA_HOME, with no flags. It is new, so the JIT compilers are at work too.
"""

import json
import os
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from versus_perf import EBPFPROF, measure, print_table
from versus_py_spy import named_share
from workloads import running

UNNAMED = ("[unknown Java method]", "Interpreter")
AGAIN = """
class Again {
    public static void main(String[] arguments) {
        System.out.println();
        while (com.sun.tools.javac.Main.compile(arguments) == 0);
    }
}
"""


def javac(folder: Path) -> list[str | Path]:
    home = Path(os.environ.get("JAVA_HOME", "/usr/lib/jvm/default-java"))
    with zipfile.ZipFile(home / "lib" / "src.zip") as archive:
        names = [name for name in archive.namelist() if name.startswith("java.base/java/util/")]
        sources = [archive.extract(name, folder) for name in names if name.endswith(".java")]
    (folder / "Again.java").write_text(AGAIN)
    options = ["--patch-module", f"java.base={folder}/java.base", "-d", folder / "out"]
    return [home / "bin" / "java", folder / "Again.java", *options, *sources]


def compare(name: str, seconds: str, hertz: str, folder: Path) -> str:
    profile, stats_path, data = folder / "our.pb.gz", folder / "stats.json", folder / "perf.data"
    perf = ("perf", "--buildid-dir", folder / "build-ids")
    with running(*javac(folder), stdout=subprocess.PIPE) as target:
        target.stdout.readline()
        both = ("--pid", str(target.pid), "-F", hertz)
        sampling = ("-e", "cpu-clock", "--call-graph", "dwarf", "-o", data)
        commands = [
            (EBPFPROF, *both, "-d", seconds, "-o", profile, "--stats", stats_path),
            (*perf, "record", *both, *sampling, "--", "sleep", seconds),
        ]
        with ThreadPoolExecutor() as pool:
            ours, record = pool.map(lambda command: measure(*command), commands)
    script = measure(*perf, "script", "-i", data, "--no-inline")

    stats = json.loads(stats_path.read_text())
    return (
        f"| {name} | {stats['samples']:,} | {stats['complete_share']:.2%} "
        f"| {named_share(profile, '[java]', UNNAMED):.2%} | {ours.cpu_s:.2f} | {ours.peak_mb:.0f} "
        f"| {record.cpu_s:.2f} + {script.cpu_s:.2f} |"
    )


def main() -> None:
    ours = ["samples", "complete", "named", "our CPU, s", "our MB"]
    print_table(__doc__, [*ours, "perf record + script, s"], ["javac"], compare)


if __name__ == "__main__":
    main()
