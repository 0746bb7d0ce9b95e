"""Naming a stripped host's profile afterwards."""

import re
import shutil

import pytest
from elftools.elf.elffile import ELFFile

from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.cli import query
from ebpfprof.process.images import Images
from ebpfprof.profile.model import Function, Location, Mapping, Sample
from ebpfprof.profile.readers.common import nameless
from ebpfprof.profile.readers.load import load
from ebpfprof.profile.stacks import lines_of

from support.debug_forms import BUILD_ID, ID_PATH, compiled, separate
from support.naming import frames_in, locate
from support.reports import save
from support.servers import mock_server
from support.synthetic import FilesByPath, mapped
from support.tools import symbols_of
from support.windows import NOON, SECOND, store, window

LAYOUTS = {
    "pie": (),
    "fixed": ("-no-pie",),
    "lld": ("-fuse-ld=lld",),
    "large pages": ("-Wl,-z,max-page-size=65536,-z,noseparate-code",),
}


def profile_of(locations):
    samples = [Sample([location], (1, SECOND), ()) for location in locations]
    return window(NOON, *samples).profile._replace(mappings=[locations[0].mapping])


class Stripped:
    """Profiles of every address in `leaf`, whose program is gone from its path."""

    def __init__(self, folder, flags):
        program = compiled(folder / "host", *flags)
        start, size = symbols_of(program)["leaf"]
        addresses = range(start, start + size)
        self.truth = frames_in(program, addresses)
        self.copies, self.debug = folder / "copies", folder / "debug"
        self.copies.mkdir()
        shutil.copy(program, self.copies / "any-name")
        separate(program, self.debug / ID_PATH)
        images = Images(FilesByPath(), DebugSearch())
        ours = locate(images.image_for(mapped(0, 1, program), 1), list(addresses), with_lines=True)
        images.close()
        self.ours = save(folder / "ours.pb.gz", profile_of(ours))
        self.bare = save(folder / "bare.pb.gz", profile_of(self._as_loaded(program, addresses)))
        program.unlink()

    @staticmethod
    def _as_loaded(program, addresses, bias=0x55AB12345000):
        """As other profilers give them: run-time addresses, and no names."""
        with open(program, "rb") as file:
            [code] = [s for s in ELFFile(file).iter_segments("PT_LOAD") if s["p_flags"] & 1]
        start, end = code["p_vaddr"] + bias, code["p_vaddr"] + code["p_memsz"] + bias
        pages = (start & -4096, end + -end % 4096, code["p_offset"] & -4096)
        mapping = Mapping(str(program), *pages, BUILD_ID)
        return [Location(nameless(mapping), mapping, address + bias) for address in addresses]


def frames_of(path):
    return [
        [(at.function.name, at.function.file, at.number, at.function.start_line) for at in lines]
        for lines in (lines_of(sample.stack[0]) for sample in load(path).samples)
    ]


@pytest.fixture(scope="module")
def stripped(tmp_path_factory):
    return Stripped(tmp_path_factory.mktemp("stripped"), ())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_names_lines_and_inlined_frames(report, tmp_path, layout):
    host = Stripped(tmp_path, LAYOUTS[layout])
    assert "innermost" in [frames[0][0] for frames in host.truth]
    assert "program+0x" in report(host.ours)
    for profile in (host.ours, host.bare):
        for folder in (host.debug, host.copies):
            report(profile, "--debug-dir", folder, "-o", "named.pb.gz")
            assert frames_of("named.pb.gz") == host.truth


def test_a_query_names_functions_but_no_lines(stripped, tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels, stored = (("service", "web"),), load(str(stripped.ours))
    samples = [Sample(each.stack, each.values, labels) for each in stored.samples]
    store(tmp_path / "store", [window(NOON, *samples)])
    words = ["--store", "store", "--since", "2026-01-01T12:00Z", "--debug-dir", str(stripped.debug)]
    assert query.main([*words, "-o", "named.pb.gz"]) == 0
    assert frames_of("named.pb.gz") == [[("leaf", "inlined.c", 0, 0)]]
    assert query.main([*words, "--by", "service", "--focus", "^leaf$"]) == 0
    assert re.search(r"100.0%.* web", capfd.readouterr().out)


def test_debuginfod(report, stripped, tmp_path, monkeypatch):
    def answer(request):
        assert request.path == f"/buildid/{BUILD_ID}/debuginfo"
        request.reply((stripped.debug / ID_PATH).read_bytes())

    with mock_server(answer) as server:
        monkeypatch.setenv("DEBUGINFOD_URLS", server.url)
        monkeypatch.setenv("DEBUGINFOD_CACHE_PATH", str(tmp_path / "cache"))
        report(stripped.ours, "-o", "named.pb.gz")
    assert frames_of("named.pb.gz") == stripped.truth


def test_another_build_is_never_used(report, stripped, tmp_path):
    other = compiled(tmp_path / "other", build_id="0x1234")
    (tmp_path / "other" / ID_PATH).parent.mkdir(parents=True)
    shutil.copy(other, tmp_path / "other" / ID_PATH)
    for profile in (stripped.ours, stripped.bare):
        assert report(profile, "--debug-dir", "other") == report(profile)
        report(profile, "--debug-dir", "other")
        assert "is of another build" in report.stderr


def test_a_build_id_is_not_used_as_a_path(report, stripped, tmp_path, monkeypatch):
    mapping = Mapping("/gone", 0, 4096, 0, "../escape")
    save(tmp_path / "odd", profile_of([Location(nameless(mapping), mapping, 16)]))
    with mock_server(lambda request: request.reply(b"", 404)) as server:
        monkeypatch.setenv("DEBUGINFOD_URLS", server.url)
        monkeypatch.setenv("DEBUGINFOD_CACHE_PATH", str(tmp_path / "cache"))
        assert "[gone]" in report("odd")
    assert [path.name for path in tmp_path.iterdir()] == ["odd"]


def test_mangled_names_are_demangled(report, tmp_path):
    symbol = "_ZN6shapes4areaEi"
    mapping = Mapping("/gone", 0, 4096, 0, "")
    save(tmp_path / "mangled", profile_of([Location(Function(symbol, symbol), mapping, 16)]))
    assert report.top("mangled")[1] == [("shapes::area", SECOND, SECOND)]
