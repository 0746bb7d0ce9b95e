"""Real interpreters, on chains of Perl and C that are known by construction."""

import shutil
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from ebpfprof.binary.elf import Elf
from ebpfprof.runtimes.perl import builds, contexts, subs

from support.garbage import assert_survives_garbage
from support.jits import replayed
from support.profiler import Profiler, wait_until
from support.reuse import assert_reuse_is_exact
from support.runtimes import conda, matrix
from support.tools import PROGRAMS, run, tool

pytestmark = pytest.mark.live

SCRIPT = PROGRAMS / "perlchain.pl"
TOP = "(top level)"
END = ("main::spin", "native_spin")
CALLS = (TOP, "main::calls", "native_relay", "main::called_back", "Shop::Cart::total", *END)
CHAINS = {
    "calls": CALLS,
    "overloads": (TOP, "main::overloads", "Shop::Cart::add", *END),
    "closures": (TOP, "main::closures", "main::__ANON__", *END),
    "sorts": (TOP, "main::sorts", "(sort block)", "main::compare", *END),
    "compiles": (TOP, "main::compiles", TOP, "main::BEGIN", *END),
    "deep": (TOP, *["main::deep"] * 152, *END),
    "forked": (TOP, "main::forked", *END),
    "threaded": ("main::in_thread", *END),
}

each_package = pytest.mark.parametrize(
    "package", matrix("debian", "perl=5.32", "perl=5.44", default=["debian", "perl=5.44"])
)


def perl_of(package):
    return Path(tool("perl")) if package == "debian" else conda(package) / "bin" / "perl"


@cache
def core_of(package):
    """The folder with the headers."""
    folders = run(perl_of(package), "-e", 'print join "\n", @INC').splitlines()
    return next(core for folder in folders if (core := Path(folder, "CORE")).is_dir())


def compiled(package, source, output, *flags):
    shutil.copy("/usr/include/locale.h", output.with_name("xlocale.h"))  # 5.32 includes it
    includes = [f"-I{core_of(package)}", f"-I{output.parent}"]
    large = ["-D_GNU_SOURCE", "-D_FILE_OFFSET_BITS=64"]
    run("gcc", "-O1", "-w", *large, *includes, *flags, PROGRAMS / source, "-o", output)
    return output


@pytest.fixture(scope="session")
def command(tmp_path_factory):
    @cache
    def for_package(package):
        library = tmp_path_factory.mktemp("perl") / "perlchain.so"
        return (
            perl_of(package),
            SCRIPT,
            compiled(package, "perlchain.c", library, "-shared", "-fPIC"),
        )

    return for_package


@pytest.fixture(scope="session")
def recording(tmp_path_factory, command):
    @cache
    def record(package):
        with Profiler(tmp_path_factory.mktemp("perl"), "libbpf") as profiler:
            target = profiler.spawn_ready(*command(package), 0.12, "block", *CHAINS, "fleeting")
            return profiler.record_after_go(target, "--raw", "raw")

    return record


def chain_of(recorded, stack):
    """Perl's frames and the program's native ones, root first."""
    frames = recorded.source(stack)
    is_perl = (".pl", ")")
    return tuple(f.name for f in frames if f.file.endswith(is_perl) or f.name.startswith("native_"))


def chains(recorded):
    counts = Counter()
    for stack in recorded.ending_in("native_spin"):
        counts[stack.labels.get("unwind", "complete"), *chain_of(recorded, stack)] += stack.samples
    return counts


def line_with(text):
    [number] = [n for n, line in enumerate(SCRIPT.read_text().splitlines(), 1) if text in line]
    return number


@each_package
class TestEachVersion:
    def test_chains_are_exact(self, recording, package):
        found = {c: n for c, n in chains(recording(package)).items() if "main::fleeting" not in c}
        assert set(found) == {("complete", *chain) for chain in CHAINS.values()}
        assert min(found.values()) >= 20

    def test_no_run_loop_is_left(self, recording, package):
        for stack in recording(package).ending_in("native_spin"):
            assert "Perl_runops_standard" not in stack.user

    def test_native_frames_lie_between_the_subs(self, recording, package):
        user = recording(package).through("Shop::Cart::add")[0].user
        assert user.index("main::overloads") < user.index("Perl_amagic_call")
        assert user.index("Perl_amagic_call") < user.index("Shop::Cart::add")

    def test_lines_are_those_of_the_calls(self, recording, package):
        recorded = recording(package)
        stack = next(s for s in recorded.ending_in("native_spin") if "main::calls" in s.user)
        texts = ("# each case", "sub calls", "sub called_back", "# in a block", "# the leaf")
        lines = [f.line for f in recorded.source(stack) if f.file == str(SCRIPT)]
        assert lines == [line_with(text) for text in texts]

    def test_a_freed_sub_keeps_its_own_name(self, recording, package):
        recorded, seen = recording(package), set()
        for stack in recorded.through("main::fleeting"):
            if stack.user[-1] == "native_spin":
                top, made = [f for f in recorded.source(stack) if f.file.startswith("made")]
                number = int(made.name.removeprefix("main::f"))
                assert (top.name, top.file, made.file) == (TOP, *[f"made{number}.pl"] * 2)
                assert ("native_relay" in stack.user) == (number % 2 == 1)
                seen.add(number)
        assert len(seen) >= 5

    def test_a_replay_is_the_same(self, recording, package):
        recorded = recording(package)
        assert replayed(recorded.path.parent).chains() == recorded.chains()

    def test_threads_that_were_already_blocked(self, profiler, command, package):
        target = profiler.spawn_ready(*command(package), 0, "waits")
        tasks = Path(f"/proc/{target.pid}/task")
        wait_until(lambda: sum("pipe" in (t / "wchan").read_text() for t in tasks.iterdir()) == 2)
        recorded = profiler.record(
            "--mode", "offcpu", "--pid", target.pid, "-d", "0.2", "--raw", "raw"
        )
        assert_survives_garbage(profiler.folder / "raw", range(10))
        assert {chain_of(recorded, stack) for stack in recorded.stacks} == {
            (TOP, "main::waits", "main::block"),
            ("main::blocked", "main::block"),
        }

    def test_the_layout_matches_the_headers(self, package, tmp_path):
        printed = run(compiled(package, "perllayout.c", tmp_path / "layout")).splitlines()
        from_headers = {name: int(n) for name, n in map(str.split, printed)}
        library = core_of(package) / "libperl.so"
        with open(library if library.exists() else perl_of(package), "rb") as file:
            ours = vars(subs) | vars(contexts) | builds.find_layout(Elf(file.fileno()))._asdict()
        assert from_headers == {name: ours[name] for name in from_headers}


def test_reused_frames_are_those_of_a_full_walk(recording):
    assert_reuse_is_exact(recording("debian").path.parent / "raw")


def test_a_line_directive_within_a_sub(profiler):
    script = "sub page {\n#line 500 page.tt\n$n++ while (times)[0] < 0.2 }\npage()"
    recorded = profiler.record("--", "perl", "-e", script)
    pages = [f for s in recorded.stacks for f in recorded.source(s) if f.name == "main::page"]
    assert {(frame.file, frame.line) for frame in pages} == {("page.tt", 500)}


def test_new_threads_have_frames_at_once(profiler):
    """Some are sampled before they have an interpreter."""
    script = (
        "use threads; sub work { $n++ for 1 .. 5e4 } threads->create(\\&work)->join for 1 .. 300"
    )
    recorded = profiler.record("-F", 4999, "--", "perl", "-e", script)
    stacks = [s for s in recorded.stacks if s.labels["tid"] != s.labels["pid"]]
    unnamed = sum(s.samples for s in stacks if s.labels["unwind"] == "unknown-function")
    assert unnamed <= 0.02 * recorded.samples("main::work") > 0


def test_garbage_raises_nothing(recording):
    assert_survives_garbage(recording("debian").path.parent / "raw", range(4), events=1500)


def test_allocations_and_traced_calls(profiler, tracer, command):
    arguments = ["--", *command("debian"), 0, "allocate"]
    for recorded in (
        profiler.record("--mode", "heap", *arguments),
        tracer.record("--func", "perlchain:native_allocate", *arguments),
    ):
        found = {chain_of(recorded, stack) for stack in recorded.through("native_allocate")}
        assert found == {(TOP, "main::allocate", "native_allocate")}


def test_the_agent_stores_subs(profiler, command, stored_by_agent):
    target = profiler.spawn_ready(*command("debian"), 600, "calls")
    assert set(chains(stored_by_agent(target.pid, windows=2))) == {("complete", *CALLS)}


def test_pod2text_is_complete_and_named(profiler):
    manual = run("perl", "-MConfig", "-e", "print $Config{privlib}") + "/Math/BigInt.pm"
    recorded = profiler.record("--", "pod2text", *[manual, "/dev/null"] * 5)
    assert recorded.stats["complete_share"] >= 0.98, recorded.stats["ended_in"]
    assert recorded.samples("Pod::Simple::parse_file") > 50


@pytest.mark.full
def test_the_hottest_subs_agree_with_a_timer_in_perl(profiler):
    """Perl has no sampling profiler of its own, so a signal handler calls `caller`."""
    script = """
        use Config; use Pod::Text; use Time::HiRes qw(setitimer ITIMER_PROF);
        my %own; $SIG{PROF} = sub { $own{(caller 2)[3]}++ };
        setitimer(ITIMER_PROF, 0.004, 0.004);
        while ((times)[0] < 10) {
            Pod::Text->new->parse_from_file($_, "/dev/null") for glob "$Config{privlib}/Math/*.pm";
        }
        setitimer(ITIMER_PROF, 0);
        print "$_ $own{$_}\\n" for keys %own;
    """
    recorded = profiler.record("--", "perl", "-e", script)
    lines = [line.rpartition(" ") for line in recorded.stdout.decode().splitlines()]
    theirs, ours = Counter({name: int(count) for name, _, count in lines}), Counter()
    for stack in recorded.stacks:
        ours[next((name for name in reversed(stack.user) if "::" in name), "")] += stack.samples
    print(ours.most_common(10), theirs.most_common(10))
    for name, count in theirs.most_common(10):
        assert ours[name] / ours.total() == pytest.approx(count / theirs.total(), abs=0.04), name
