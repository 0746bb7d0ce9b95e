"""How long a large profile takes to write in each drawn format, and to open in Chromium."""

import argparse
import os
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from ebpfprof.profile.formats import encoder_for
from ebpfprof.profile.model import Function, Location, Mapping, Profile, Sample, ValueType

FUNCTIONS, LINES_PER_FUNCTION, THREADS = 20_000, 3, 64
OFFLINE_FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)
# Two frames after the page is ready, its first picture is on the screen.
PAINTED = """async () => {
    const frame = () => new Promise(requestAnimationFrame);
    while (!("ready" in document.body.dataset)) await frame();
    await frame();
    await frame();
}"""
KEYS = {"zoom": "Enter", "search": "f", "invert": "i", "choose a thread": "r"}


def large_profile(count):
    """Stacks of 20 to 40 frames, each of which leaves an earlier one at a random depth."""
    chance = random.Random(1)
    mapping = Mapping("/usr/bin/server", 0, 1 << 24, 0, "")
    functions = [
        Function(f"server::module{n % 97}::Handler{n}::process", "", f"src/unit{n % 900}.cc")
        for n in range(FUNCTIONS)
    ]
    places = [
        Location(function, mapping, 0, 10 + line)
        for function in functions
        for line in range(LINES_PER_FUNCTION)
    ]
    stacks, seen = [[]], set()
    while len(seen) < count:
        depth = chance.randint(20, 40)
        shared = chance.choice(stacks)[: chance.randint(3, depth - 1)]
        stack = shared + chance.choices(places, k=depth - len(shared))
        if (names := tuple(place.function.name for place in stack)) not in seen:
            seen.add(names)
            stacks.append(stack)
    labels = [
        (("pid", 1), ("tid", 1 + n), ("comm", "server"), ("thread", f"worker{n}"))
        for n in range(THREADS)
    ]
    samples = [
        Sample(stack[::-1], (hits, hits * 10**6), chance.choice(labels))
        for stack in stacks[1:]
        for hits in [chance.randint(1, 9)]
    ]
    types = (ValueType("samples", "count"), ValueType("cpu", "nanoseconds"))
    return Profile(types, 1, types[1], 10**6, 0, 0, [mapping], samples)


def write(profile, path):
    start = time.process_time()
    path.write_bytes(b"".join(encoder_for(path.name)(profile)))
    seconds, megabytes = time.process_time() - start, path.stat().st_size / 1e6
    print(f"write {path.name:22} {seconds:5.2f} s of CPU, {megabytes:.1f} MB")


def visit(browser, path):
    """Yields each step with its seconds: by the clock, and of CPU in all of Chromium."""
    session = browser.new_browser_cdp_session()
    page = browser.new_page(viewport={"width": 1920, "height": 1080})

    def now():
        processes = session.send("SystemInfo.getProcessInfo")["processInfo"]
        return time.monotonic(), sum(process["cpuTime"] for process in processes)

    def timed(act, argument):
        before = now()
        act(argument)
        page.evaluate(PAINTED)
        return [end - start for start, end in zip(before, now(), strict=True)]

    yield "open", timed(page.goto, path.as_uri())
    for step, key in KEYS.items():
        timed(page.keyboard.press, "ArrowUp")
        yield step, timed(page.keyboard.press, key)
    page.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stacks", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    profile = large_profile(options.stacks)
    from playwright.sync_api import sync_playwright  # noqa: PLC0415 - the quick tests lack it

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        for ending in ("pb.gz", "html", "svg", "speedscope.json"):
            write(profile, Path(folder, f"large.{ending}"))
        chromium = shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)
        runs = [dict(visit(browser, Path(folder, "large.html"))) for _ in range(options.runs)]
    for step in runs[0]:
        clock, cpu = zip(*(run[step] for run in runs), strict=True)
        print(
            f"{step:28} {statistics.median(clock):5.2f} s (at worst {max(clock):.2f}), "
            f"{statistics.median(cpu):.2f} s of CPU"
        )
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} CPUs")


if __name__ == "__main__":
    main()
