"""Real interpreters, on chains of Python and C that are known by construction."""

import re
import shutil
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
import versus_py_spy as spy

from ebpfprof.runtimes.cpython import layouts

from support.containers import container
from support.debian import debian
from support.garbage import assert_survives_garbage
from support.jits import replayed
from support.profiler import EBPFPROF, Profiler, process_state, wait_until
from support.reuse import assert_reuse_is_exact
from support.runtimes import conda, matrix
from support.tools import CROSS_GCC, PROGRAMS, run

pytestmark = pytest.mark.live

SCRIPT = PROGRAMS / "pychain.py"
DEBIAN_PYTHON = "/usr/bin/python3.11"  # stripped, with the interpreter linked into the program
NEWEST = "python=3.15"
PACKAGES = [f"python=3.{minor}" for minor in range(8, 16)]
PACKAGES += ["python-freethreading=3.13", "python-freethreading=3.14", "debian"]
CASES = ["calls", "generators", "coroutines", "threads", "forked", "deep", "idle_threads"]
CASES += ["fleeting", "too_deep", "fleeting_giant", "alike_paths"]


def python_of(package):
    return DEBIAN_PYTHON if package == "debian" else conda(package) / "bin" / "python3"


def minor_of(package):
    return 11 if package == "debian" else int(package.rpartition(".")[2])


def each_package(minors=range(8, 16)):
    """The default three cover the three ways in which frames are linked."""
    packages = [package for package in PACKAGES if minor_of(package) in minors]
    default = ["python=3.8", "debian", NEWEST]
    return pytest.mark.parametrize("package", matrix(*packages, default=default))


@pytest.fixture(scope="session")
def library(build):
    return build("pychain.c", "-shared", "-fPIC")


@pytest.fixture(scope="session")
def recording(tmp_path_factory, library):
    """One recording of all the cases for each interpreter."""

    @cache
    def record(package):
        with Profiler(tmp_path_factory.mktemp("python"), "libbpf") as profiler:
            target = waiting(profiler, python_of(package), library, *CASES)
            return profiler.record_after_go(target, "--raw", "raw")

    return record


def waiting(profiler, python, library, *cases):
    return profiler.spawn_ready(python, SCRIPT, library, 0.15, "block", *cases)


def chain_of(recorded, stack):
    """The program's own frames, root first."""
    frames = recorded.source(stack)
    return [f.name for f in frames if f.file == str(SCRIPT) or f.name.startswith("native_")]


def chains(recorded, through, leaf="native_spin"):
    counts = Counter()
    for stack in recorded.ending_in(leaf):
        if through in (chain := chain_of(recorded, stack)):
            counts[stack.labels.get("unwind", "complete"), *chain] += stack.samples
    return counts


def assert_only(recorded, *chain, at_least=50):
    found = chains(recorded, chain[1], chain[-1])
    assert set(found) == {("complete", *chain)}
    assert found.total() >= at_least


def line_with(text):
    [number] = [n for n, line in enumerate(SCRIPT.read_text().splitlines(), 1) if text in line]
    return number


@each_package()
class TestEachVersion:
    def test_chains_are_exact(self, recording, package):
        recorded, end = recording(package), ("spin", "native_spin")
        named = ["calls.<locals>.called_back", "Shape.__init__", "Shape.größe"]
        if minor_of(package) < 11:
            named = [name.rpartition(".")[2] for name in named]
        assert_only(recorded, "<module>", "calls", "native_relay", *named, *end)
        assert_only(recorded, "<module>", "generators", "delegate", "produce", *end)
        assert_only(recorded, "<module>", "coroutines", "task", "leaf", *end)
        assert_only(recorded, "<module>", "forked", *end)
        assert_only(recorded, "<module>", "idle_threads", *end)
        for thread in ("first_thread", "second_thread"):
            assert set(chains(recorded, thread)) == {("complete", thread, *end)}
        assert ("complete", "<module>", *["deep"] * 151, *end) in chains(recorded, "<module>")

    def test_nearly_all_samples_have_python_frames(self, recording, package):
        recorded = recording(package)
        spinning = recorded.ending_in("native_spin")
        lacking = [s for s in spinning if "_PyEval_EvalFrameDefault" in s.user]
        assert not [stack for stack in lacking if stack.labels["unwind"] == "complete"]
        late = sum(s.samples for s in lacking if s.labels["unwind"] != "too-deep")
        assert late <= 0.01 * sum(stack.samples for stack in spinning)

    def test_lines_are_those_of_the_calls(self, recording, package):
        recorded = recording(package)
        stack = next(s for s in recorded.ending_in("native_spin") if "produce" in s.user)
        found = [(f.line, f.start_line) for f in recorded.source(stack) if f.file == str(SCRIPT)]
        assert found == [
            (line_with("globals()[case]"), 1),
            (line_with("list(delegate())"), line_with("def generators")),
            (line_with("yield from produce"), line_with("def delegate")),
            (line_with("yield spin()"), line_with("def produce")),
            (line_with("  native.native_spin()"), line_with("def spin")),
        ]

    def test_freed_code_keeps_its_own_name(self, recording, package):
        recorded, seen = recording(package), set()
        for stack in recorded.through("fleeting"):
            if stack.user[-1] == "native_spin":
                module, made = [f for f in recorded.source(stack) if f.file.startswith("made")]
                number = int(made.name.removeprefix("f"))
                assert (module.name, module.file, made.file) == (
                    "<module>",
                    *[f"made{number}€.py"] * 2,
                )
                assert ("native_relay" in stack.user) == (number % 2 == 1)
                seen.add(number)
        assert len(seen) >= 5

    def test_freed_code_keeps_its_own_path(self, recording, package):
        recorded, seen = recording(package), set()
        for stack in recorded.through("alike_paths"):
            if stack.user[-1] == "native_spin":
                [path] = [f.file for f in recorded.source(stack) if f.file.endswith("__init__.py")]
                assert path.partition("/")[0] in stack.user
                seen.add(path)
        assert len(seen) == 6

    def test_freed_code_with_a_long_line_table_keeps_its_name(self, recording, package):
        recorded = recording(package)
        stacks = [s for s in recorded.through("fleeting_giant") if s.user[-1] == "native_spin"]
        assert stacks
        assert all("giant.py" in {frame.file for frame in recorded.source(s)} for s in stacks)

    def test_reused_frames_are_those_of_a_full_walk(self, recording, package):
        assert_reuse_is_exact(recording(package).path.parent / "raw")

    def test_a_replay_is_the_same(self, recording, package):
        recorded = recording(package)
        assert replayed(recorded.path.parent).chains() == recorded.chains()

    def test_threads_that_were_already_blocked(self, profiler, library, package):
        target = profiler.spawn_ready(python_of(package), SCRIPT, library, 0, "waits")
        tasks = Path(f"/proc/{target.pid}/task")
        wait_until(lambda: all("pipe" in (t / "wchan").read_text() for t in tasks.iterdir()))
        recorded = profiler.record("--mode", "offcpu", "--pid", target.pid, "-d", "0.2")
        assert {tuple(chain_of(recorded, stack)) for stack in recorded.stacks} == {
            ("<module>", "waits", "block", "native_block"),
            ("blocked_thread", "native_block"),
        }

    def test_threads_have_their_own_names_and_a_label_for_the_gil(self, profiler, library, package):
        target = profiler.spawn_ready(python_of(package), SCRIPT, library, 0, "contends")
        recorded = profiler.record(
            "--mode", "wall", "--pid", target.pid, "-d", "0.5", "--raw", "raw"
        )
        assert_survives_garbage(profiler.folder / "raw", range(4))
        states = {}
        for stack in recorded.stacks:
            states.setdefault(stack.labels["thread"], set()).add(stack.labels.get("gil"))
        [main] = [name for name in states if name.startswith("python")] or [None]
        if "freethreading" in package:
            assert set().union(*states.values()) == {None}
        else:
            assert states.pop(main) == {None}
            assert states.keys() == {"a worker with a long name", "wörker"}
            assert all(found >= {"holding", "waiting"} for found in states.values()), states


@pytest.mark.parametrize("suite", matrix("bookworm", "trixie", default=["bookworm"]))
def test_a_32_bit_interpreter(profiler, build, suite):
    name = {"bookworm": "python3.11", "trixie": "python3.13"}[suite]
    root = debian(suite, "i386", f"{name}-minimal", f"lib{name}-stdlib")
    folders = [root / prefix / "i386-linux-gnu" for prefix in ("lib", "usr/lib")]
    loader = next(path for folder in folders if (path := folder / "ld-linux.so.2").exists())
    python = [loader, "--library-path", ":".join(map(str, folders)), root / "usr/bin" / name]
    library = build("pychain.c", "-shared", "-fPIC", compiler=CROSS_GCC["i386"])
    target = profiler.spawn_ready(*python, SCRIPT, library, 0.2, "block", "calls")
    named = ["calls.<locals>.called_back", "Shape.__init__", "Shape.größe", "spin", "native_spin"]
    assert_only(profiler.record_after_go(target), "<module>", "calls", "native_relay", *named)


@each_package(range(11, 16))
def test_a_stack_past_the_limit_keeps_its_inner_frames_and_is_marked(recording, package):
    deepest = [s for s in recording(package).ending_in("native_spin") if s.user.count("deep") > 999]
    assert {stack.user[:2] for stack in deepest} == {("[incomplete: too-deep]", "deep")}


@each_package(range(8, 13))
def test_fixed_layouts_match_the_headers(package, tmp_path):
    include = run(python_of(package), "-c", "import sysconfig as s; print(s.get_path('include'))")
    folders = [f"-I{include.strip()}", f"-I{include.strip()}/internal"]
    run("gcc", *folders, PROGRAMS / "pylayout.c", "-o", tmp_path / "layout")
    from_headers = {
        name: int(n) for name, n in map(str.split, run(tmp_path / "layout").splitlines())
    }
    layout = layouts.fixed_layout(minor_of(package), 0, 8)
    ours = layout._asdict() | layout.offsets._asdict()
    assert from_headers == {name: ours[name] for name in from_headers}


def test_a_tail_call_handler_counts_as_its_python_frame(profiler, library, tmp_path):
    """No package has such a build, so a function that the evaluator calls gets a handler's name."""
    original = python_of("python=3.14")

    def callees_of_spin(*python):
        target = profiler.spawn_ready(*python, SCRIPT, library, 0.1, "block", "generators")
        stacks = profiler.record_after_go(target).ending_in("native_spin")
        return {stack.user[stack.user.index("spin") + 1 :] for stack in stacks}

    [(first, *others)] = callees_of_spin(original)
    symbols = [line.split()[-1] for line in run("nm", original).splitlines()]
    renames = [f"--redefine-sym={s}=_TAIL_CALL_{s}" for s in symbols if s.split(".")[0] == first]
    run("objcopy", *renames, original, tmp_path / "python3")
    home = [f"PYTHONHOME={original.parents[1]}", f"LD_LIBRARY_PATH={original.parents[1]}/lib"]
    assert callees_of_spin("env", *home, tmp_path / "python3") == {tuple(others)}


def test_forked_siblings_keep_their_own_names(profiler):
    """Each child compiles another class, whose objects get the same addresses."""
    program = """if True:
        import os, time
        body = ":\\n def run(self):\\n  while time.process_time() < 0.1: pass"
        sources = ["class One" + body, "class Two" + body]
        for n in (0, 1) * 4:
            if not os.fork():
                names = {"time": time}
                exec(sources[n], names)
                names[("One", "Two")[n]]().run()
                os._exit(0)
            os.wait()
    """
    names = {}
    for stack in profiler.record("--", DEBIAN_PYTHON, "-c", program).stacks:
        for name in stack.user:
            if name.endswith(".run"):
                names[stack.labels["pid"]] = name
    assert Counter(names.values()) == {"One.run": 4, "Two.run": 4}


def test_a_library_that_is_loaded_again_at_another_address(profiler, build):
    recorded = profiler.record_after_go(profiler.spawn_ready(build("pyreload.c")))
    assert recorded.samples("first") > 50
    assert recorded.samples("second") > 50


def test_a_shared_library_under_another_name_and_bcc(tmp_path, library):
    (tmp_path / "main.c").write_text(
        "int Py_BytesMain(int, char **); int main(int n, char **v) { return Py_BytesMain(n, v); }"
    )
    run("gcc", tmp_path / "main.c", "-o", tmp_path / "server", "-l:libpython3.11.so.1.0")
    with Profiler(tmp_path, "bcc") as profiler:
        target = waiting(profiler, tmp_path / "server", library, "generators", "generators")
        recorded = profiler.record_after_go(target)
    assert_only(recorded, "<module>", "generators", "delegate", "produce", "spin", "native_spin")


def test_allocations_and_traced_calls(profiler, tracer, library):
    chain = ["<module>", "allocate", "native_allocate"]
    command = ["--", DEBIAN_PYTHON, SCRIPT, library, 0.3, "calls", "allocate"]
    for recorded in (
        profiler.record("--mode", "heap", *command),
        tracer.record("--func", "pychain:native_allocate", *command),
    ):
        stacks = recorded.through("native_allocate")
        assert stacks
        assert all(chain_of(recorded, stack) == chain for stack in stacks)


def test_in_a_container_from_a_capture_alone(profiler, library, tmp_path):
    home = python_of("python=3.14").parents[1]
    root = tmp_path / "image"
    shutil.copytree(
        home, root / "opt", symlinks=True, copy_function=shutil.copy, ignore=unneeded_files
    )
    for name in run("ldd", home / "bin" / "python3").split():
        if name.startswith("/lib"):
            (root / name[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(name, root / name[1:])
    shutil.copy("/lib/x86_64-linux-gnu/librt.so.1", root / "lib/x86_64-linux-gnu")
    (root / SCRIPT.relative_to("/")).parent.mkdir(parents=True)
    shutil.copy(SCRIPT, root / SCRIPT.relative_to("/"))
    shutil.copy(library, root / "pychain.so")
    inside = ["/opt/bin/python3", SCRIPT, "/pychain.so", 0.4, "calls", "generators"]
    run(EBPFPROF, "-F", 999, "--raw", tmp_path / "raw", "--", *container(root, tmp_path, *inside))
    recorded = replayed(tmp_path, "--sysroot", root)
    assert_only(recorded, "<module>", "generators", "delegate", "produce", "spin", "native_spin")


def unneeded_files(folder, names):
    large = ("include", "share", "site-packages", "__pycache__", "idlelib", "ensurepip")
    return [name for name in names if name in large or re.match("lib(icu|python|tc?l|tk)", name)]


def test_the_agent_stores_python_frames(profiler, library, stored_by_agent):
    target = profiler.spawn(DEBIAN_PYTHON, SCRIPT, library, 600, "generators")
    recorded = stored_by_agent(target.pid, windows=3)
    assert process_state(target.pid) == "R"
    chain = ("<module>", "generators", "delegate", "produce", "spin", "native_spin")
    assert_only(recorded, *chain, at_least=3)
    assert "[python]" in {recorded.strings[each.filename] for each in recorded.message.mapping}


def test_an_unknown_version_gives_native_frames_and_one_warning(profiler, library, tmp_path):
    content = Path(DEBIAN_PYTHON).read_bytes()
    version = int(run(DEBIAN_PYTHON, "-c", "import sys; print(sys.hexversion)")).to_bytes(
        8, "little"
    )
    assert version in content
    future = tmp_path / "python3"
    future.write_bytes(content.replace(version, (0x036300F0).to_bytes(8, "little")))
    future.chmod(0o755)
    recorded = profiler.record("--", future, SCRIPT, library, 0.2, "generators", "forked")
    assert recorded.stderr.count("shows native frames only: it is Python 3.99") == 1
    for stack in recorded.ending_in("native_spin"):
        assert stack.user[0] == "[incomplete: runtime-unsupported]"
        assert "_PyEval_EvalFrameDefault" in stack.user
    assert recorded.samples("native_spin") > 100
    assert not recorded.through("generators")


def test_mypy_is_complete_and_named(profiler):
    target = profiler.spawn_ready(sys.executable, PROGRAMS / "pytypes.py", 2)
    recorded = profiler.record_after_go(target)
    assert recorded.samples("build") > 1000
    assert recorded.stats["complete_share"] >= 0.98, recorded.stats["ended_in"]
    assert spy.named_shares(recorded.path)["[python]"] >= 0.98


@pytest.mark.full
def test_the_hottest_functions_agree_with_py_spy(profiler, tmp_path):
    """py-spy samples by wall time, so on a busy machine only a steady workload is comparable."""
    target = profiler.spawn_ready(DEBIAN_PYTHON, PROGRAMS / "pywork.py")
    spying = profiler.spawn(*spy.spy_command(target.pid, 250, tmp_path / "spy.txt"))
    assert b"Sampling process" in spying.stdout.readline()
    recorded = profiler.record_after_go(target)
    spying.wait()
    ours, theirs = spy.our_leaves(recorded.path), spy.py_spy_leaves(tmp_path / "spy.txt")
    gaps = spy.gaps(ours, theirs)
    assert all(gap <= 5 * error + 0.03 for gap, error in gaps.values()), gaps
