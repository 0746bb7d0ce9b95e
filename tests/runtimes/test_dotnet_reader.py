"""The reader of CoreCLR's memory, on an ASP.NET service that also lists its code in a jitdump."""

import os
import random
import struct
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.symbols import find_symbols
from ebpfprof.capture.files import MountNamespaces
from ebpfprof.capture.memory import LiveMemory
from ebpfprof.events import NO_FILE
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.dotnet.collectible import CollectibleCode
from ebpfprof.runtimes.dotnet.layout import DAC_TABLE_SYMBOL, DESCRIPTOR_SYMBOL, Build
from ebpfprof.runtimes.dotnet.perf_map import parse_function
from ebpfprof.runtimes.dotnet.process import ProcessReader
from ebpfprof.runtimes.generated_names import stable_name
from ebpfprof.runtimes.jit.live_files import LiveJitFiles

from support.dotnet import SOURCES, WITH_MAPS, Dotnet
from support.jits import assert_complete_and_named, files_of, record_all_threads
from support.profiler import Profiler
from support.runtimes import matrix

pytestmark = pytest.mark.live

CONTEXT = RuntimeContext(LiveMemory(print), None, True)


class Listed(NamedTuple):
    start: int
    end: int
    name: str


class Service:
    def __init__(self, profiler, version):
        self._profiler, self._command = profiler, Dotnet(version).service(profiler.folder)
        server = profiler.spawn(*WITH_MAPS, *self._command)
        self.pid, self._address = server.pid, server.stdout.readline().decode().strip()
        self.read = partial(CONTEXT.read, self.pid)
        self.start_load().kill()
        self.methods = list(_methods_in(files_of(self.pid)[1].read_bytes()))
        for path in files_of(self.pid):
            path.unlink(missing_ok=True)
        maps = Path(f"/proc/{self.pid}/maps").read_text().splitlines()
        first = next(line.split() for line in maps if line.endswith("/libcoreclr.so"))
        with open(first[-1], "rb") as file:
            found = find_symbols(Elf(file.fileno()), [DESCRIPTOR_SYMBOL, DAC_TABLE_SYMBOL])
        bias = int(first[0].partition("-")[0], 16)
        addresses = {name: bias + address for name, (address, _) in found.items()}
        symbols = addresses.get(DESCRIPTOR_SYMBOL, 0), addresses[DAC_TABLE_SYMBOL]
        self._build = Build(int(version), *symbols)

    def start_load(self):
        client = self._profiler.spawn(*self._command, self._address)
        assert client.stdout.readline()
        return client

    def reader(self, read, alter_file=bytes):
        def read_file(path, _):
            is_ours = Path(path) == self._command[1].with_suffix(".pdb")
            return alter_file(Path(path).read_bytes()) if is_ours else b""

        return ProcessReader(read, CONTEXT.clock, self._build, read_file)


def _methods_in(dump):
    at = 40
    while at + 56 < len(dump):
        kind, size, start, code_size = struct.unpack_from("<II24xQQ", dump, at)
        name = dump[at + 56 : at + size].partition(b"\0")[0].decode(errors="replace")
        if kind == 0 and code_size and "::" in name and not name.startswith("stub"):
            yield Listed(start, start + code_size, stable_name(parse_function(name).name))
        at += size


@pytest.fixture(scope="module", params=matrix("8", "9", "10", default=["10"]))
def service(request, tmp_path_factory):
    with Profiler(tmp_path_factory.mktemp("service"), "libbpf") as profiler:
        yield Service(profiler, request.param)


def test_each_method_has_the_name_that_the_runtime_lists(service):
    reader, kinds, lines = service.reader(service.read), Counter(), set()
    for listed in service.methods:
        for address in (listed.start, listed.end - 1):
            section = reader.section_at(address)
            found = reader.compilation_at(section, address)
            if section.is_collectible and listed.name.startswith("InvokeStub_"):
                continue  # reflection frees these
            assert found.method.function.name == listed.name
            kinds[bool(section.module), section.is_collectible] += 1
        if found and found.method.function.file:
            lines |= {found.method.line_at(at).number for at in range(found.start, found.end)}
    assert min(kinds[True, False], kinds[False, False]) > 500
    assert kinds[False, True]
    text = (SOURCES / "service" / "Service.cs").read_text().splitlines()
    for statement in ("static object Total(", "app.MapPost(", "await app.StartAsync("):
        assert [number for number in lines if statement in text[number - 1]]


@pytest.mark.full
def test_its_stacks_are_complete_and_named(profiler, service):
    client = service.start_load()
    recorded = record_all_threads(profiler, service.pid, 2000, "-F", 299)
    client.kill()
    assert_complete_and_named(recorded)
    assert recorded.through("Service.Total")


def test_garbage_in_memory_raises_no_other_error(service):
    dice, outcomes = random.Random(0), Counter()
    own = [each for each in service.methods if each.name.startswith(("Service", "Regex", "lambda"))]

    def alter(data, rate=1.0):
        data = bytearray(data)
        if data and dice.random() < rate:
            for _ in range(dice.choice((1, 1, 4, 1 + len(data) // 50))):
                data[dice.randrange(len(data))] = dice.choice(
                    (0, 1, 0x7F, 0xFF, *dice.randbytes(2))
                )
        return bytes(data)

    for _ in range(150):
        rate, reads = dice.choice((0.01, 0.05, 0.2)), []

        def read(address, size, rate=rate, reads=reads):
            reads.append(size)
            return alter(service.read(address, size), rate)

        with suppress(BadFileError):
            reader = service.reader(read, alter)
            collectible = CollectibleCode(CONTEXT, reader)
            for listed in dice.sample(service.methods, 4) + dice.sample(own, 4):
                outcomes[look_up(reader, collectible, read, dice.randrange(*listed[:2]))] += 1
        assert len(reads) < 50_000
    assert set(outcomes) == {"named", "unnamed", "none", "error"}


def look_up(reader, collectible, read, address):
    try:
        section = reader.section_at(address)
        if section and section.is_collectible and section.nibble_map:
            collectible.read_at(section, address)
        found = reader.compilation_at(section, address) if section else None
        if found is None:
            return "none"
        for is_interrupted in (True, False):
            found.site_at(CONTEXT, read, address, is_interrupted)
    except BadFileError:
        return "error"
    return "named" if found.method.is_named else "unnamed"


def test_a_pdb_is_read_only_if_it_is_one_and_its_process_may_read_it(profiler, tmp_path):
    target = profiler.spawn("sleep", "600", user=65534)
    files, sizes = LiveJitFiles(MountNamespaces(), print), {}
    for name, content, mode, owner in [
        ("public", b"BSJB", 0o644, 0),
        ("own", b"BSJB", 0o600, 65534),
        ("private", b"BSJB", 0o600, 0),
        ("other", b"text", 0o644, 0),
    ]:
        path = tmp_path / f"{name}.pdb"
        path.write_bytes(content)
        path.chmod(mode)
        os.chown(path, owner, 0)
        sizes[name] = files.read(target.pid, str(path), 0, 4).size
    files.close()
    assert sizes == {"public": 4, "own": 4, "private": NO_FILE, "other": NO_FILE}
