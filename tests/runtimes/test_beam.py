"""Real Erlang VMs, on chains of Erlang and C that are known by construction."""

import os
import random
import re
import shutil
from functools import cache
from pathlib import Path

import pytest

from ebpfprof.binary.elf import Elf
from ebpfprof.events import gather_singly
from ebpfprof.runtimes.beam import arm64, x86_64
from ebpfprof.runtimes.beam.modules import Modules, VmData
from ebpfprof.runtimes.context import RuntimeContext

from support.beam import CASES, SOURCE, assert_exact, own_frames
from support.jits import in_container, record_all_threads, replayed, spawn_jit
from support.profiler import Profiler, process_cpu_ms, wait_until
from support.profiles import THREAD
from support.runtimes import conda, matrix
from support.tools import compile_program, run, tool

pytestmark = pytest.mark.live

RELEASES = ["debian", "26", "27", "28", "29", "29-stripped"]
each_release = pytest.mark.parametrize("release", matrix(*RELEASES, default=["debian", "29"]))


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """Returns the command that runs chain.erl, and the folder to run it in."""

    @cache
    def install(release):
        folder, version = tmp_path_factory.mktemp("erlang"), release.partition("-")[0]
        root = Path("/usr") if release == "debian" else conda(f"erlang={version}")
        erl = tool(str(root / "bin" / "erl"))
        include = f"-I{root}/lib/erlang/usr/include"
        compile_program("beam/chain.c", folder / "chain.so", "-shared", "-fPIC", include)
        run(root / "bin" / "erlc", "-o", folder, SOURCE)
        if release.endswith("stripped"):
            [programs] = root.glob("lib/erlang/erts-*/bin")
            shutil.copytree(programs, folder / "bin")
            run("strip", folder / "bin" / "beam.smp")
            places = f"ROOTDIR={root}/lib/erlang", f"BINDIR={folder}/bin"
            return ("env", *places, "EMU=beam", "PROGNAME=erl", folder / "bin" / "erlexec"), folder
        return (erl,), folder

    return install


def chain_command(installed, release, *cases, flags=()):
    erl, folder = installed(release)
    arguments = "+S", "1", *flags, "-noshell", "-run", "chain", "main", *cases
    return "env", "-C", folder, *erl, *arguments


@pytest.fixture(scope="session")
def recording(tmp_path_factory, installed):
    @cache
    def record(release):
        with Profiler(tmp_path_factory.mktemp("beam"), "libbpf") as profiler:
            target = profiler.spawn_ready(*chain_command(installed, release, *CASES))
            return record_cpu_time(profiler, target.pid, 1500, "--raw", "raw")

    return record


def record_cpu_time(profiler, pid, ms, *options):
    process = profiler.start_recording("--pid", pid, *options)
    goal = process_cpu_ms(pid) + ms
    wait_until(lambda: process_cpu_ms(pid) >= goal)
    process.terminate()
    return profiler.finish(process)


@pytest.mark.parametrize("release", matrix(*RELEASES[:-1], default=["debian", "29"]))
def test_chains_are_exact(recording, release):
    recorded = recording(release)
    assert_exact(recorded)
    seen = {name for stack in recorded.stacks for name in own_frames(stack)}
    assert {"calls_large", "garbage_build_loop", "builtins_hash", "throws_middle_inner"} <= seen
    assert any("garbage_collect" in "".join(s.user) for s in recorded.through("chain:garbage/1"))


@each_release
def test_native_frames_lie_under_and_over_erlang(recording, release):
    stacks = recording(release).ending_in("native_leaf")
    chains = {stack.user for stack in stacks if "process_main" in stack.user}
    [chain] = chains
    assert chain[:2] == THREAD
    assert chain[4:8] == ("process_main", "chain:run/1", "chain:nif/0", "chain:nif_caller/0")
    assert chain[9:] == ("native_spin", "native_leaf")


@pytest.mark.parametrize("release", matrix(*RELEASES[:-1], default=["debian", "29"]))
def test_a_dirty_scheduler_shows_the_process_that_it_serves(recording, release):
    stacks = recording(release).ending_in("native_leaf")
    [chain] = {stack.user for stack in stacks if "process_main" not in stack.user}
    assert chain[4:] == (
        *("erts_dirty_process_main", "chain:run/1", "chain:dirty/0", "chain:dirty_caller/0"),
        *("erts_call_dirty_nif", "native_spin", "native_leaf"),
    )


@pytest.mark.full
def test_without_symbols_a_dirty_scheduler_has_a_reason(recording):
    stacks = recording("29-stripped").ending_in("native_leaf")
    outcomes = {stack.labels["unwind"] for stack in stacks if "process_main" not in stack.user}
    assert outcomes == {"runtime-unsupported"}


@each_release
def test_a_deep_stack_is_whole(recording, release):
    stacks = recording(release).ending_in("chain:deep_loop/1")
    assert {stack.user.count("chain:deep/1") for stack in stacks} == {3001}


@each_release
def test_files_and_lines(recording, release):
    recorded, lines = recording(release), SOURCE.read_text().splitlines()
    found = {
        (frame.name, Path(frame.file).name, lines[frame.line - 1].strip())
        for stack in recorded.through("chain:nif_caller/0")
        for frame in recorded.source(stack)
        if frame.name in ("chain:run/1", "chain:nif/0")
    }
    assert found == {
        ("chain:run/1", "chain.erl", "nif -> nif();"),
        ("chain:nif/0", "chain.erl", "nif() -> nif_caller() + 1."),
    }


def test_a_replay_needs_no_process(recording):
    recorded = recording("debian")
    assert replayed(recorded.path.parent).chains() == recorded.chains()


def test_a_stack_over_the_limit_says_so(profiler, installed):
    target = profiler.spawn_ready(*chain_command(installed, "debian", "deep"))
    recorded = record_cpu_time(profiler, target.pid, 100, "--stack-limit", "20K")
    stacks = recorded.ending_in("chain:deep_loop/1")
    assert {(stack.labels["unwind"], stack.user[1]) for stack in stacks} == {
        ("copy-limit", "chain:deep/1")
    }


@pytest.mark.parametrize("release", matrix("debian", "29", default=["debian"]))
def test_with_frame_pointers_and_a_perf_map(profiler, installed, release):
    command = chain_command(installed, release, *CASES[:4], flags=("+JPperf", "true"))
    assert_exact(record_cpu_time(profiler, spawn_jit(profiler, *command).pid, 700))


def test_reloaded_code_has_its_new_name_or_none(profiler, installed, tmp_path):
    (erl,), folder = installed("debian")
    for letter in "ab":
        text = "-module(plugin). -export([F/1]). F(0) -> 0; F(N) -> F(N - 1).".replace("F", letter)
        (tmp_path / "plugin.erl").write_text(text)
        run(Path(erl).with_name("erlc"), "plugin.erl", cwd=tmp_path)
        shutil.move(tmp_path / "plugin.beam", folder / f"{letter}.beam")
    target = profiler.spawn_ready(*chain_command(installed, "debian", "reload"))
    recorded = record_cpu_time(profiler, target.pid, 1500)
    for letter in "ab":
        stacks = recorded.through(f"plugin:{letter}/1")
        assert {own_frames(stack)[-1] for stack in stacks} == {f"reload_{letter}"}


def test_blocked_schedulers(profiler, installed):
    target = profiler.spawn_ready(*chain_command(installed, "debian", "dirty_nap", "nap"))
    waits = Path(f"/proc/{target.pid}/task")
    wait_until(lambda: sum("nanosleep" in t.read_text() for t in waits.glob("*/wchan")) == 2)
    recorded = profiler.record("--pid", target.pid, "--mode", "offcpu", "-d", "0.2")
    assert {tuple(own_frames(stack)) for stack in recorded.through("native_nap")} == {
        ("run", "nap"),
        ("run", "dirty_nap"),
    }
    assert {stack.labels["unwind"] for stack in recorded.stacks} == {"complete"}


def test_heap_and_trace(profiler, tracer, installed):
    target = profiler.spawn_ready(*chain_command(installed, "debian", "allocate"))
    heap = record_cpu_time(profiler, target.pid, 50, "--mode", "heap")
    calls = record_cpu_time(tracer, target.pid, 50, "--func", "native_allocate")
    for recorded in (heap, calls):
        stacks = recorded.through("native_allocate")
        assert {tuple(own_frames(stack)) for stack in stacks} == {("run", "allocate")}


def test_in_a_container_with_the_agent(profiler, installed, stored_by_agent):
    _, folder = installed("debian")
    command = chain_command(installed, "debian", "calls", "nif")
    container = profiler.spawn_ready(*in_container(folder, *command))
    [pid] = Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text().split()
    stacks = stored_by_agent(int(pid), windows=2).ending_in("native_leaf")
    assert {tuple(own_frames(stack)) for stack in stacks} == {("run", "nif", "nif_caller")}


@pytest.mark.full
def test_with_bcc(tmp_path, installed):
    with Profiler(tmp_path, "bcc") as profiler:
        target = profiler.spawn_ready(*chain_command(installed, "debian", *CASES))
        assert_exact(record_all_threads(profiler, target.pid, 1000))


def assert_complete_and_named(recorded):
    whole = [s for s in recorded.stacks if s.labels["unwind"] in ("complete", "kernel-only")]
    assert sum(stack.samples for stack in whole) >= 0.98 * recorded.samples(), recorded.stats


@pytest.mark.parametrize("release", matrix(*RELEASES[1:-1], default=["29"]))
def test_the_compiler(profiler, release):
    home = conda(f"erlang={release}")
    [source] = home.glob("lib/erlang/lib/stdlib-*/src/maps.erl")
    once = f'{{ok, _, _}} = compile:file("{source}", [binary])'
    script = f'io:format("ready~n"), (fun F() -> {once}, F() end)().'
    target = profiler.spawn_ready(home / "bin" / "erl", "+S", "1", "-noshell", "-eval", script)
    recorded = record_cpu_time(profiler, target.pid, 800)
    assert_complete_and_named(recorded)
    assert recorded.samples("compile:fold_comp/4") > 100


class DamagedMemory:
    """A real VM's memory, in which some words are replaced."""

    def __init__(self, file, seed):
        self._file, self._random = file, random.Random(seed)
        self._rate = self._random.choice([0, 0.02, 0.2]) if seed else 0

    def read(self, pid, address, size):
        try:
            data = bytearray(os.pread(self._file.fileno(), size, address))
        except OSError:
            return b""
        while size >= 8 and len(data) == size and self._random.random() < self._rate:
            at = self._random.randrange(min(size, 256) // 8) * 8
            words = [0, 3, 0x4B, address, address + 1, 2**64 - 1, self._random.getrandbits(64)]
            data[at : at + 8] = self._random.choice(words).to_bytes(8, "little")
        return bytes(data) if len(data) == size else b""

    def gather(self, pid, spans):
        return gather_singly(self, pid, spans)


def test_damaged_memory_raises_nothing(profiler, installed):
    pid = profiler.spawn_ready(*chain_command(installed, "debian", "nap")).pid
    maps = Path(f"/proc/{pid}/maps").read_text()
    bias, code = (int(re.search(rf"(\w+)-.*{x}", maps)[1], 16) for x in ("beam.smp", "r-xs"))
    named = []
    with open(f"/proc/{pid}/exe", "rb") as program, open(f"/proc/{pid}/mem", "rb") as file:
        data = VmData(Elf(program.fileno()))
        for seed in range(30):
            context = RuntimeContext(DamagedMemory(file, seed), None, with_lines=True)
            modules, lines = Modules(context, pid, bias, data), []
            for address in range(code + seed, code + (400 << 10), 8 << 10):
                if module := modules.module_at(address):
                    lines.append(module.line_at(address, with_lines=True))
                for machine in (x86_64.MACHINE, arm64.MACHINE):
                    machine.frame_sizes(context.read(pid, address, 255))
            modules.check_for_changes()
            x86_64.MACHINE.find_process_main(context.read(pid, code, 1 << 16), code)
            named.append(len([line for line in lines if line]))
    assert named[0] > 30
    assert min(named) < named[0]


@pytest.mark.full
def test_elixir(profiler):
    script = """
        defmodule Shop.Cart do
          def total(n), do: Enum.reduce(1..n, 0, fn item, sum -> sum + price(item) end) + 1
          def price(item), do: rem(item, 7)
          def loop, do: (total(100_000); loop())
        end
        IO.puts("ready"); Shop.Cart.loop()
    """
    home = conda("elixir")
    target = profiler.spawn_ready("env", f"PATH={home}/bin:/usr/bin", "elixir", "-e", script)
    recorded = record_cpu_time(profiler, target.pid, 500)
    assert_complete_and_named(recorded)
    callers = {
        stack.user[stack.user.index("Shop.Cart.loop/0") :][:2]
        for stack in recorded.through("Shop.Cart.price/1")
    }
    assert callers == {("Shop.Cart.loop/0", "Shop.Cart.total/1")}


@pytest.mark.full
def test_a_vm_without_the_jit_is_unsupported(profiler):
    loop = 'io:format("ready~n"), (fun F() -> F() end)().'
    target = profiler.spawn_ready(conda("erlang=23") / "bin" / "erl", "-noshell", "-eval", loop)
    recorded = record_cpu_time(profiler, target.pid, 200)
    assert "it runs Erlang/OTP 23 without the JIT" in recorded.stderr
    assert recorded.samples("[incomplete: runtime-unsupported]") > 100
