"""Real builds of PHP, on chains of PHP and native code that are known by construction."""

import shutil
import socket
import struct
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from support.containers import container, make_root
from support.damaged_memory import assert_damage_raises_nothing
from support.debian import debian
from support.jits import assert_chain, replayed
from support.php import MAIN, SCRIPT, SPIN, assert_php_chain, line_with, own, php_frames
from support.profiler import EBPFPROF, Profiler, wait_until
from support.reuse import assert_reuse_is_exact
from support.runtimes import conda, matrix
from support.tools import PROGRAMS, run, tool

pytestmark = pytest.mark.live

CASES = ["calls", "closures", "magic", "generators", "shared_generators", "garbage", "deep"]
CASES += ["patterns", "fibers"]
BUILDS = [
    f"{version}{jit}"
    for version in ("debian", "8.1", "8.5")
    for jit in ("", "-tracing", "-function")
]
WITHOUT_FIBERS = ["7.4", "8.0-tracing"]
BRIEF = """<?php
function inner_N() { for ($n = $sum = 0; $n < 20000; $n++) $sum ^= $n; return $sum; }
function outer_N() { for ($end = hrtime(true) + MS * 1e6; hrtime(true) < $end;) inner_N(); }
outer_N();
"""


def php_of(build):
    """The command. A build is a version, and maybe a mode of the JIT."""
    version, _, jit = build.partition("-")
    program = tool("php") if version == "debian" else conda(f"php={version}") / "bin" / "php"
    if not jit:
        return [program, "-n"]
    settings = ["enable_cli=1", "jit_buffer_size=32M", "file_update_protection=0", f"jit={jit}"]
    extension = [] if version == "8.5" else ["-dzend_extension=opcache"]
    return [program, "-n", *extension, *(f"-dopcache.{each}" for each in settings)]


@pytest.fixture(scope="session")
def recording(tmp_path_factory):
    """One recording of all the cases for each build."""

    @cache
    def record(build):
        cases = [case for case in CASES if case != "fibers" or build not in WITHOUT_FIBERS]
        with Profiler(tmp_path_factory.mktemp("php"), "libbpf") as profiler:
            target = profiler.spawn_ready(*php_of(build), SCRIPT, 0.15, "block", *cases)
            return profiler.record_after_go(target, "--raw", "raw")

    return record


@pytest.fixture(scope="session")
def packages():
    """Unpacked, since installing php-fpm would start a service."""
    return debian("bookworm", "amd64", "php8.2-fpm", "php-parser", "php-excimer")


def write_brief_scripts(folder, count, ms):
    """Scripts of one size, so that each has its functions where the last one had its own."""
    for number in range(100, 100 + count):
        source = BRIEF.replace("_N", f"_{number}").replace("MS", str(ms))
        (folder / f"job_{number}.php").write_text(source)
    return sorted(folder.glob("job_*.php"))


def assert_brief_scripts_are_named(recorded, at_least):
    """The samples within zend_execute have the three frames of one script."""
    named, total, seen = 0, 0, set()
    for stack in recorded.through("zend_execute"):
        frames = [name for name in php_frames(recorded, stack) if name != "hrtime"]
        total += stack.samples
        if frames and stack.labels["unwind"] == "complete":
            number = Path(frames[0]).stem.removeprefix("job_")
            assert frames[1:] == [f"outer_{number}", f"inner_{number}"][: len(frames) - 1]
            named += stack.samples
            seen.add(number)
    assert named >= 0.98 * total
    assert len(seen) >= at_least


@pytest.mark.parametrize(
    "build", matrix(*BUILDS, *WITHOUT_FIBERS, default=["debian", "debian-tracing", "8.5-function"])
)
class TestEachBuild:
    def test_chains_are_exact(self, recording, build):
        recorded = recording(build)
        callback = [MAIN, *own("calls"), "array_map", *own("Basket::total")]
        assert_php_chain(recorded, *callback, SPIN, at_least=10)
        assert_php_chain(recorded, *callback, *own("Basket::größe", "digest"), "sha1", at_least=10)
        assert_php_chain(recorded, MAIN, *own("magic", "Basket::__call"), SPIN)
        assert_php_chain(recorded, MAIN, *own("deep") * 151, SPIN)
        destructor = ["gc_collect_cycles", *own("Cycle::__destruct")]
        assert_php_chain(recorded, MAIN, *own("garbage"), *destructor, SPIN)

    def test_a_regular_expression_and_its_subroutines(self, recording, build):
        recorded, pattern = recording(build), "[regular expression]"
        stacks = recorded.through(pattern)
        found = {tuple(dict.fromkeys(php_frames(recorded, stack))) for stack in stacks}
        assert found == {(MAIN, *own("patterns"), "preg_match_all", pattern)}
        whole = sum(stack.samples for stack in stacks if stack.labels["unwind"] == "complete")
        assert whole >= max(30, 0.7 * recorded.samples("preg_match_all"))

    def test_a_closure_is_named_by_its_place(self, recording, build):
        place = "Shop\\closures()" if build.startswith("8.5") else SCRIPT.name
        closure = f"{{closure:{place}:{line_with('$inner = function')}}}"
        assert_php_chain(recording(build), MAIN, *own("closures"), closure, SPIN)

    def test_generators_have_those_that_delegate_to_them(self, recording, build):
        recorded, inner = recording(build), own("relay", "produce", "spin")
        assert_php_chain(recorded, MAIN, *own("generators", "delegate"), *inner)
        stacks = [s for s in recorded.through("Shop\\shared_generators") if SPIN in s.user]
        found = {tuple(php_frames(recorded, stack)[-4:]) for stack in stacks}
        assert found == {(*own("follow"), *inner)}

    def test_a_fiber_has_its_own_root(self, recording, build):
        if build not in WITHOUT_FIBERS:
            assert_php_chain(recording(build), *own("in_fiber"), SPIN)

    def test_native_frames_lie_between_and_above(self, recording, build):
        chain = ["zend_execute", MAIN, *own("calls"), "array_map", "zend_call_function"]
        chain = ["_start", *chain, *own("Basket::total", "digest"), "sha1", "PHP_SHA1Update"]
        if build != "7.4" and "debian" not in build:
            chain[-1] = "zif_sha1"
        stacks = recording(build).through(chain[-1])
        assert stacks
        assert all([name for name in stack.user if name in chain] == chain for stack in stacks)

    def test_lines_are_those_of_the_calls(self, recording, build):
        recorded = recording(build)
        stack = max(recorded.through("sha1"), key=lambda stack: stack.samples)
        found = [(f.line, f.start_line) for f in recorded.source(stack) if f.file == MAIN]
        assert found == [
            (line_with("do ("), 1),
            (line_with("array_map"), line_with("function calls")),
            (line_with("self::größe"), line_with("function total")),
            (line_with("strlen(digest())"), line_with("function größe")),
            (line_with("sha1("), line_with("function digest")),
        ]

    def test_nearly_all_stacks_are_complete(self, recording, build):
        stats = recording(build).stats
        assert stats["complete_share"] >= 0.99, stats["reasons"]

    def test_the_jit_has_run_if_it_is_on(self, recording, build):
        stacks = recording(build).through(SPIN)
        in_handlers = sum(stack.samples for stack in stacks if stack.user[-1] != SPIN)
        assert (in_handlers < 0.05 * sum(stack.samples for stack in stacks)) == ("-" in build)

    def test_a_replay_is_the_same(self, recording, build):
        recorded = recording(build)
        assert replayed(recorded.path.parent).chains() == recorded.chains()


def test_reused_frames_are_those_of_a_full_walk(recording):
    assert_reuse_is_exact(recording("debian-tracing").path.parent / "raw")


@pytest.mark.parametrize("build", matrix("debian", "8.5-function", "7.4", default=["debian"]))
def test_a_thread_that_was_already_blocked(profiler, build):
    target = profiler.spawn_ready(*php_of(build), SCRIPT, 0, "block_in_generator")
    wait_until(lambda: "pipe" in Path(f"/proc/{target.pid}/wchan").read_text())
    recorded = profiler.record("--mode", "offcpu", "--pid", target.pid, "-d", "0.2", "--raw", "raw")
    assert_damage_raises_nothing(profiler.folder / "raw", range(2))
    callers = own("block_in_generator", "follow", "follow", "wait", "block")
    assert_php_chain(recorded, MAIN, *callers, "fread", at_least=1)


@pytest.mark.parametrize("seeds", matrix(range(3), range(3, 60), default=[range(3)]))
def test_damaged_memory(recording, seeds):
    assert_damage_raises_nothing(recording("debian-tracing").path.parent / "raw", seeds)


def test_allocations_and_traced_calls(profiler, tracer):
    target = profiler.spawn(*php_of("debian"), SCRIPT, 600, "calls")
    calls = tracer.record_spinning(target.pid, "--func", "PHP_SHA1Final", ms=50)
    assert {php_frames(calls, stack)[-2] for stack in calls.stacks} == {"Shop\\digest"}
    command = ["env", "USE_ZEND_ALLOC=0", *php_of("debian"), SCRIPT, 600, "allocate"]
    target.kill()
    target = profiler.spawn(*command)
    wait_until(lambda: "php" in Path(f"/proc/{target.pid}/comm").read_text())
    heap = profiler.record_spinning(target.pid, "--mode", "heap", ms=100)
    assert_php_chain(heap, MAIN, *own("allocate"), "str_repeat", at_least=1)


def test_bcc(tmp_path):
    with Profiler(tmp_path, "bcc") as profiler:
        target = profiler.spawn_ready(*php_of("debian"), SCRIPT, 0.2, "block", "generators")
        recorded = profiler.record_after_go(target)
    assert_php_chain(recorded, MAIN, *own("generators", "delegate", "relay", "produce", "spin"))


def test_in_a_container(profiler, tmp_path):
    root = make_root(tmp_path / "image", Path(tool("php")).resolve())
    shutil.copy(SCRIPT, root)
    inside = ["/app", "-n", "/chains.php", 0.6, "magic"]
    recorded = profiler.record("--", *container(root, tmp_path, *inside))
    assert_php_chain(recorded, "/chains.php", *own("magic", "Basket::__call"), SPIN)


def test_the_agent_stores_php_frames(profiler, stored_by_agent):
    target = profiler.spawn(*php_of("debian-tracing"), SCRIPT, 600, "magic")
    recorded = stored_by_agent(target.pid, windows=2)
    chain = (MAIN, *own("magic", "Basket::__call"), SPIN)
    assert_chain(recorded, chain, lambda name: name in chain, at_least=3)


@pytest.mark.parametrize("opcache", matrix("off", "on", "jit", default=["off"]))
def test_workers_of_fpm_reuse_their_memory_for_other_functions(
    profiler, packages, tmp_path, opcache
):
    address, scripts = tmp_path / "socket", write_brief_scripts(tmp_path, 60, 8)
    pool = "pm = static\npm.max_children = 2\npm.max_requests = 20\nuser = root"
    settings = f"error_log = {tmp_path}/log\n[www]\nlisten = {address}\n{pool}\n"
    (tmp_path / "fpm.conf").write_text(f"[global]\n{settings}")
    options = [] if opcache == "off" else php_of("debian-function")[2:]
    options += ["-dopcache.jit=disable"] * (opcache == "on")
    fpm = packages / "usr/sbin/php-fpm8.2"
    server = profiler.spawn(fpm, "-n", "-F", "-R", "-y", tmp_path / "fpm.conf", *options)
    wait_until(address.exists)
    request(address, scripts[0])
    process = profiler.start_recording("--pid", server.pid)
    for script in scripts:
        request(address, script)
    process.terminate()
    assert_brief_scripts_are_named(profiler.finish(process), 40)


def request(address, script):
    """One FastCGI request: its start, its parameters, their end, and an empty body."""
    fields = {"SCRIPT_FILENAME": str(script), "REQUEST_METHOD": "GET"}
    parameters = b"".join(
        struct.pack(">BI", len(name), len(value) | 1 << 31) + f"{name}{value}".encode()
        for name, value in fields.items()
    )
    records = [(1, struct.pack(">H6x", 1)), (4, parameters), (4, b""), (5, b"")]
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(address))
        for kind, body in records:
            client.sendall(struct.pack(">BBHH2x", 1, kind, 1, len(body)) + body)
        response = client.makefile("rb").read()
    assert b"Content-type" in response
    assert b"Status" not in response


def test_a_build_that_is_not_known_gives_native_frames_and_one_warning(profiler, tmp_path):
    content = Path(tool("php")).read_bytes()
    old = tmp_path / "php"
    old.write_bytes(content.replace(b"X-Powered-By: PHP/8.", b"X-Powered-By: PHP/5."))
    old.chmod(0o755)
    recorded = profiler.record("--", old, "-n", SCRIPT, 0.2, "magic")
    assert recorded.stderr.count("shows native frames only: it is PHP 5.") == 1
    assert {s.labels["unwind"] for s in recorded.through("execute_ex")} == {"runtime-unsupported"}
    assert not recorded.through(SPIN)


def test_doctor_describes_it(profiler):
    target = profiler.spawn_ready(*php_of("debian"), SCRIPT, 0, "block")
    assert "PHP 8.2" in run(EBPFPROF, "doctor", "--pid", target.pid)


def start_parser(profiler, packages, build, rounds, *output):
    program = [PROGRAMS / "php" / "parser.php", packages / "usr/share/php", rounds, *output]
    extensions = ["-dextension=tokenizer", "-dextension=ctype"] * build.startswith("debian")
    if output:
        extensions.append(f"-dextension={next(packages.glob('usr/lib/php/*/excimer.so'))}")
    return profiler.spawn_ready(*php_of(build), "-derror_reporting=1", *extensions, *program)


@pytest.mark.parametrize("build", matrix(*BUILDS, default=["debian-tracing"]))
def test_a_parser_is_complete_and_named(profiler, packages, build):
    recorded = profiler.record_after_go(start_parser(profiler, packages, build, 8))
    assert recorded.samples("PhpParser\\ParserAbstract::doParse") > 100
    assert recorded.stats["complete_share"] >= 0.98, recorded.stats["reasons"]
    assert recorded.samples("[unknown]") <= 0.02 * recorded.samples()


@pytest.mark.full
def test_the_hottest_functions_agree_with_excimer(profiler, packages, tmp_path):
    """Excimer samples at the next call or jump, and sees no internal function."""
    output = tmp_path / "excimer.txt"
    recorded = profiler.record_after_go(start_parser(profiler, packages, "debian", 40, output))
    ours, theirs = Counter(), Counter()
    for stack in recorded.stacks:
        for leaf in [each for each in recorded.source(stack) if each.file.endswith(".php")][-1:]:
            ours[leaf.name] += stack.samples
    for line in output.read_text().splitlines():
        frames, _, count = line.rpartition(" ")
        theirs[frames.rpartition(";")[2]] += int(count)
    gaps = {
        name: abs(count / theirs.total() - ours[name] / ours.total())
        for name, count in theirs.most_common(10)
    }
    assert max(gaps.values()) < 0.05, gaps
