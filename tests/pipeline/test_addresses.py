"""No output but a raw capture undoes address randomisation."""

import gzip
import re
import zlib
from contextlib import suppress
from pathlib import Path

import pytest

import ebpfprof

from support.agents import RunningAgent
from support.profiler import EBPFPROF
from support.profiles import KERNEL, Recorded
from support.push_servers import Otlp, Parca, Pyroscope
from support.tools import go_pprof, run

pytestmark = [pytest.mark.live, pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)]


@pytest.fixture
def command(build):
    script = f"{build('lifetimes.c')} bpf multiplies; {build('lifetimes.c')} seccomp; exec $0"
    return ["sh", "-c", script, str(build("randomised.c"))]


def kernel_symbols():
    rows = map(str.split, Path("/proc/kallsyms").read_text().splitlines())
    return {row[2]: int(row[0], 16) for row in rows}


def true_ranges(folder):
    """The target's mappings, and all of the kernel's memory from its first symbol on."""
    spans = re.findall(r"(?m)^(\w+)-(\w+)", (folder / "maps").read_text())
    assert len(spans) > 10
    first = min(address for address in kernel_symbols().values() if address >> 63)
    return [range(int(start, 16), int(end, 16) + 1) for start, end in spans] + [
        range(first - (1 << 32), 1 << 64)
    ]


def numbers_in(data):
    """Everything that could be an address: in text, or as a varint that starts at any byte."""
    with suppress(OSError, EOFError):
        data = gzip.decompress(data)
    for packed in re.finditer(rb"\x1f\x8b\x08", data):  # a request holds a packed profile
        with suppress(zlib.error):
            yield from numbers_in(zlib.decompressobj(31).decompress(data[packed.start() :]))
    yield from (int(digits, 16) for digits in re.findall(rb"[0-9a-f]{12,16}", data))
    yield from map(int, re.findall(rb"\d{14,20}", data))
    for varint in re.findall(rb"[\x80-\xff]{6,9}[\0-\x7f]", data):
        yield sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint))


def assert_no_true_address(folder, outputs):
    ranges = true_ranges(folder)
    for name, data in outputs.items():
        assert data, name
        leaked = {f"{number:#x}" for number in numbers_in(data) if any(number in r for r in ranges)}
        assert not leaked, name


def locations_named(recorded, name):
    functions, strings = recorded.message.function, recorded.strings
    return [
        location
        for location in recorded.message.location
        if re.fullmatch(name, strings[functions[location.line[-1].function_id - 1].name])
    ]


def test_a_recording_and_what_is_made_of_it(profiler, command, tmp_path):
    recorded = profiler.record("--raw", "raw", "--", *command)
    outputs = {path.name: path.read_bytes() for path in (recorded.path, profiler.stats)}
    for name in ("again.pb.gz", "page.html", "picture.svg", "stacks.folded"):
        run(EBPFPROF, "replay", tmp_path / "raw", "-o", tmp_path / name)
        outputs[name] = (tmp_path / name).read_bytes()
    outputs["summary"] = recorded.stderr.encode()
    outputs["pprof"] = go_pprof("-raw", recorded.path).encode()
    frames = [frame for stack in ebpfprof.load(recorded.path).stacks() for frame in stack.frames]
    outputs["API"] = repr(frames).encode()
    assert_no_true_address(tmp_path, outputs)

    assert "[vdso]" in map(recorded.file_of, recorded.message.location)
    assert locations_named(recorded, r"\[unknown\]")
    for name in (r"\[anonymous\]", "not-elf", r"\[kernel\]", "bpf_prog_.*_multiplies"):
        addresses = [location.address for location in locations_named(recorded, name)]
        assert len(set(addresses)) == len(addresses) >= 2, name

    # The kernel's image keeps its layout, and nothing else keeps its distance from it.
    symbols = kernel_symbols()
    [start] = [
        m.memory_start for m in recorded.message.mapping if recorded.strings[m.filename] == KERNEL
    ]
    for location in locations_named(recorded, "do_syscall_64"):
        assert 0 <= location.address - start - (symbols["do_syscall_64"] - symbols["_stext"]) < 4096
    for location in locations_named(recorded, r"bpf_prog_.*_multiplies|\[kernel\]"):
        assert location.address - start > 1 << 31


def test_an_agents_store_and_pushes(profiler, command, tmp_path):
    servers = [profiler.enter_context(kind()) for kind in (Pyroscope, Parca, Otlp)]
    pushes = [word for server in servers for word in ("--push", server.url)]
    options = ("-F", 999, "--interval", "1h", "--cpu-budget", "200%", "--store", "store")
    agent = RunningAgent(profiler, *options, *pushes, "--", *command)
    agent.finish()
    run(EBPFPROF, "query", "--store", tmp_path / "store", "-o", tmp_path / "asked.pb.gz")
    assert locations_named(Recorded(tmp_path / "asked.pb.gz"), r"\[anonymous\]")
    outputs = {path: path.read_bytes() for path in tmp_path.rglob("*.pb.gz")}
    outputs |= {server.kind: server.requests[0].body for server in servers}
    assert_no_true_address(tmp_path, outputs | {"log": agent.log().encode()})
