"""A trace distinguishes functions of the same name, as a report of its profile does."""

import json

import pytest

from support.probing import full
from support.profiler import EBPFPROF
from support.tools import run

pytestmark = pytest.mark.live

COUNTS = {
    "t_parse(int)": 1,
    "t_parse(char const*)": 2,
    "t_work (first.c)": 3,
    "t_work (second.c)": 4,
    "t_alone": 5,
}
UNIT = """
static volatile int total;
static __attribute__((noipa)) void t_work(void) {{ total++; }}
void {}(void) {{ t_work(); total++; }}
"""


@pytest.fixture(scope="module", params=[full("-g0"), "-g"])
def program(request, build, tmp_path_factory):
    folder, objects = tmp_path_factory.mktemp("units"), []
    for name in ("first", "second"):
        (source := folder / f"{name}.c").write_text(UNIT.format(name))
        objects.append(source.with_suffix(".o"))
        run("gcc", "-O2", request.param, "-c", source, "-o", objects[-1])
    return build("namesakes.cc", request.param, *objects, compiler="g++")


def test_every_output_has_the_names_of_the_report(tracer, program):
    timeline = tracer.folder / "calls.trace.json"
    traced = tracer.record("--func", "namesakes:t_*", "-o", timeline, "--", program)
    assert traced.counts == COUNTS
    events = json.loads(timeline.read_text())["traceEvents"]
    assert {each["name"] for each in events if each["ph"] == "X"} == set(COUNTS)
    listed = run(EBPFPROF, "trace", "--list", "--func", "namesakes:t_*", "--", program)
    for text in (traced.stderr, traced.log, listed, run(EBPFPROF, "report", traced.path)):
        assert [name for name in COUNTS if name not in text] == []


def test_a_qualified_name_selects_one_function(tracer, program):
    names = ("t_parse(char const*)", "namesakes:t_work (first.c)", "t_alone(int)")
    traced = tracer.record("--func", *names, "t_parse(long)", "--", program)
    assert traced.counts == {"t_parse": 2, "t_work": 3, "t_alone": 5}
    assert traced.stderr.count("Warning: no function matches") == 1
    assert "Warning: no function matches t_parse(long)" in traced.stderr


def test_an_uncalled_function_in_another_file_causes_no_renaming(tracer, build):
    library = build("plugin.c", "-shared", "-fPIC", "-g", "-DNAME=t_host")
    program = build("copies.c", "-g", "-Wl,--no-as-needed", library)
    traced = tracer.record("--func", "t_host", "--", program)
    assert [each["name"] for each in traced.stats["functions"]] == ["t_host", "t_host"]


def test_the_implementations_of_an_ifunc_share_their_name_and_their_warning(tracer):
    traced = tracer.record("--func", "libc:memcpy", "--", "ls")
    assert {each["name"] for each in traced.stats["functions"]} == {"memcpy"}
    warnings = [line for line in traced.stderr.splitlines() if line.startswith("memcpy has")]
    assert len(warnings) == len(set(warnings))
