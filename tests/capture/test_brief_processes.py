"""Work that is spread over many short-lived processes is recorded in full."""

import re

import pytest

pytestmark = [pytest.mark.live, pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)]

SOURCE = "#include <map>\n#include <string>\nint f(std::map<std::string, int> m) { return m[{}]; }"
SCRIPTS = {
    "build": "ls *.cc | xargs -P4 -n1 g++ -O2 -c",
    "loop": "for n in $(seq 1250); do /bin/true; cat /dev/null; date; uname; done >/dev/null",
}


@pytest.mark.parametrize("work", SCRIPTS)
def test_stacks_are_complete_and_cover_the_cpu_time(profiler, work):
    for number in range(8):
        (profiler.folder / f"{number}.cc").write_text(SOURCE)
    recorded = profiler.record("--", "sh", "-c", f"{SCRIPTS[work]}; times")
    spent = re.findall(rb"(\d+)m([\d.]+)s", recorded.stdout)
    cpu_seconds = sum(60 * int(minutes) + float(seconds) for minutes, seconds in spent)
    covered = sum(stack.weight for stack in recorded.stacks) / 1e9 / cpu_seconds
    print(f"{covered:.1%} covered, {recorded.stats['complete_share']:.2%} complete")
    assert covered >= 0.95
    assert recorded.stats["complete_share"] >= 0.99, recorded.stats["ended_in"]
    assert re.search(
        r"share  program\n +[\d.]+%  (cc1plus|cat|date|uname|true|dash)", recorded.stderr
    )
