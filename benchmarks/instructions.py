"""Counts the instructions of replays under valgrind, in this build and in another revision's.

Unlike times, the counts repeat to about 0.1%, even on a busy machine. They leave out the kernel,
cache misses and the ring buffer, so confirm a gain with speed.py. The first run needs root to
record the captures. They are kept in the cache folder, as are the other revision's builds.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from captures import inflated, write_uncompressed
from costs import EBPFPROF, measure, set_up
from rows import CORES, HERTZ
from rows.profilers import Ours
from workloads import CACHE, REPOSITORY, TARGET_PROGRAMS, WORKLOADS, conda

_VALGRIND = "valgrind=3.27"  # Debian 12's does not implement openat2
_CAPTURE_S = 5
_SETTLING_S = 0.5
# Each way of building, by the end of the file `built-from` that scripts/setup writes.
_SETUP_OPTIONS = {",,": (), ",1,": ("--incremental",), "1,,": ("--uncompiled",)}


class Count(NamedTuple):
    instructions: int
    samples: int
    complete: int


def capture_of(name: str, is_renewed: bool) -> Path:
    """The workload's own files stay beside it, since a replay reads them."""
    folder = CACHE / "captures" / name
    raw, recorded = folder / "capture.raw", folder / "recorded.raw"
    if is_renewed or not raw.exists():
        if os.geteuid():
            sys.exit(f"recording {name} needs root: run this with sudo")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(0o700, parents=True)
        with WORKLOADS[name](folder) as pid:
            time.sleep(_SETTLING_S)
            measure(EBPFPROF, "--pid", pid, "-F", HERTZ, "-d", _CAPTURE_S, "--raw", recorded)
        write_uncompressed(folder / "partial.raw", inflated(recorded))
        (folder / "partial.raw").rename(raw)
        recorded.unlink()
    return raw


def build_of(revision: str) -> Path:
    """Builds the revision in the same way as this build, and returns its virtual environment."""
    git = ("git", "-C", REPOSITORY)
    find = (*git, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    if not (commit := subprocess.run(find, check=False, capture_output=True, text=True).stdout):
        sys.exit(f"{revision} is neither a git revision nor a virtual environment")
    built_from = Path(sys.prefix, "built-from")
    way = built_from.read_text().split()[-1] if built_from.exists() else ""
    if way not in _SETUP_OPTIONS:
        sys.exit("cannot build a revision in the same way as this build: run scripts/setup")
    folder = CACHE / "revisions" / "".join([commit.strip(), *_SETUP_OPTIONS[way]])
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output([*git, "archive", commit.strip()])
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    subprocess.run([folder / "scripts" / "setup", *_SETUP_OPTIONS[way]], check=True)
    return folder / ".venv"


def count(environment: Path, raw: Path, options: list[str], is_warm: bool) -> Count:
    with tempfile.TemporaryDirectory() as name:
        ours, counts = Ours(Path(name), *options), Path(name, "counts")
        python = (environment / "bin" / "python", "-P", "-m", "ebpfprof")
        valgrind = (
            conda(_VALGRIND) / "bin" / "valgrind",
            "-q",
            "--tool=cachegrind",
            "--cache-sim=no",
        )
        # A forked child writes its counts too, but before the parent replaces them.
        counted = ("PYTHONHASHSEED=0", *valgrind, f"--cachegrind-out-file={counts}", *python)
        for program in [python] * is_warm + [counted]:
            measure(*ours.command("replay", raw, program=program))
        stats = ours.stats()
        return Count(instructions_in(counts), stats["samples"], stats["complete"])


def instructions_in(counts: Path) -> int:
    """Leaves out zlib's checksum of the capture, which a live recording does not compute."""
    total, is_counted = 0, True
    for line in counts.read_text().splitlines():
        if line.startswith("fn="):
            is_counted = not line.startswith("fn=adler32")
        elif is_counted and line[:1].isdigit():
            total += int(line.split()[1])
    return total


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("base", nargs="?", help="a git revision, or a virtual environment with ebpfprof")
    add("--only", nargs="+", action="extend", choices=WORKLOADS, metavar="PROGRAM")
    add("--tolerance", type=float, default=2, help="fail above this growth in %%; default: 2")
    add("--no-inline", action="store_true", help="replay without lines and inlined frames")
    add("--warm-cache", action="store_true", help="count a second replay; by default, the first")
    add("--record", action="store_true", help="record the captures again")
    return parser.parse_args()


def main() -> None:
    arguments = parse()
    set_up()
    builds = [Path(sys.prefix)]
    if base := arguments.base:
        builds.append(
            Path(base).absolute() if Path(base, "pyvenv.cfg").exists() else build_of(base)
        )
    # All are recorded first, while the machine is idle.
    captures = {
        name: capture_of(name, arguments.record) for name in arguments.only or TARGET_PROGRAMS
    }
    how = (["--no-inline"] * arguments.no_inline, arguments.warm_cache)
    columns = ["samples", "complete", "million instructions", *["base", "ratio"] * bool(base)]
    print(f"| program | {' | '.join(columns)} |\n|---|" + "--:|" * len(columns), flush=True)
    failures = []
    with ThreadPoolExecutor(len(CORES)) as pool:
        runs = {
            name: [pool.submit(count, build, raw, *how) for build in builds]
            for name, raw in captures.items()
        }
        for name, futures in runs.items():
            ours, *bases = (future.result() for future in futures)
            cells = [name, f"{ours.samples:,}", f"{ours.complete:,}"]
            cells += [f"{each.instructions / 1e6:,.0f}" for each in (ours, *bases)]
            for theirs in bases:
                ratio = ours.instructions / theirs.instructions
                cells.append(f"{ratio:.3f}")
                if ratio > 1 + arguments.tolerance / 100:
                    failures.append(f"{name} takes {ratio - 1:.1%} more instructions")
                if ours.complete < theirs.complete:
                    failures.append(f"{name} has fewer complete stacks than {theirs.complete:,}")
            if ours.complete < ours.samples / 2:
                failures.append(f"{name} has few complete stacks: if its files changed, --record")
            print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    try:
        main()
    except (RuntimeError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
