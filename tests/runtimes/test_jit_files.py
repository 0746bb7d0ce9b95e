"""Parsing of perf maps and jitdumps that the tests build, and of the names in them."""

import os
from struct import pack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.capture.files import MountNamespaces
from ebpfprof.events import NO_FILE, FilePiece
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.dotnet import perf_map as dotnet
from ebpfprof.runtimes.jit import code_table, formats
from ebpfprof.runtimes.jit.dialect import Dialect
from ebpfprof.runtimes.jit.formats import JitDump, PerfMap, source_line
from ebpfprof.runtimes.jit.live_files import LiveJitFiles
from ebpfprof.runtimes.v8 import perf_maps as v8

SECOND = 1_000_000_000
HEADER = pack("<4sII20xQ", b"DTiJ", 1, 40, 0)


class GrowingFile:
    """A file's content and its parser. Each lookup is one second after the last."""

    def __init__(self, kind, content=b""):
        self.content, self.now, self.written_at = content, 100 * SECOND, 0
        self.context = RuntimeContext(None, None, True, self)
        self.parser = kind(self.context, 1, "file")

    def read(self, pid, path, offset, size):
        data = self.content[offset : offset + size]
        return FilePiece(self.now, len(self.content), data, self.written_at)

    def code_at(self, address, time=None):
        self.now += SECOND
        return self.parser.find(address, time or self.now)

    def name_at(self, address, time=None):
        code = self.code_at(address, time)
        return code and code.name


def record(kind, time, body):
    return pack("<IIQ", kind, 16 + len(body), time) + body


def load(start, size, name, time=1):
    return record(0, time, pack("<8xQQQ8x", start, start, size) + name + b"\0" + b"\x90" * size)


def move(source, target, size, time):
    return record(1, time, pack("<8xQQQQ8x", target, source, target, size))


def lines(start, *rows):
    rows = [pack("<Qi4x", start + offset, line) + file + b"\0" for offset, line, file in rows]
    return record(2, 1, pack("<QQ", start, len(rows)) + b"".join(rows))


@pytest.mark.parametrize(
    "line",
    [
        b"1a00 20 a name\n",
        b"0x1A00 0X20 a name\r\n",
        b"\xef\xbb\xbf0000000000001a00\t00000020\ta name  \n",
        b"# a comment\n\n1a00 zz bad\n1a00 0 empty\n  1a00  20  a name\n",
    ],
)
def test_variants_of_map_lines(line):
    file = GrowingFile(PerfMap, line)
    found = [file.name_at(address) for address in (0x19FF, 0x1A00, 0x1A1F, 0x1A20)]
    assert found == [None, b"a name", b"a name", None]


def test_an_unterminated_last_line_is_parsed_after_exit():
    file = GrowingFile(PerfMap, b"1000 10 last")
    assert file.name_at(0x1000) is None
    file.parser.finish()
    assert file.name_at(0x1000) == b"last"


def test_a_rewritten_map_is_read_again():
    file = GrowingFile(PerfMap, b"1000 10 an old and long name\n")
    assert file.name_at(0x1000)
    file.content = b"1000 10 new\n"
    assert file.name_at(0x1000) == b"new"


@pytest.mark.parametrize(("idle", "name"), [(SECOND // 100, b"old"), (SECOND // 2, b"new")])
def test_recently_sampled_code_keeps_its_name_until_the_maps_mtime(idle, name):
    file = GrowingFile(PerfMap, b"1000 10 old\n")
    assert file.name_at(0x1000) == b"old"
    sampled = file.now + idle
    file.content, file.written_at = file.content + b"1000 10 new\n", sampled + 10
    assert file.name_at(0x1000, sampled) == name
    assert file.name_at(0x1000, sampled + 20) == b"new"


@pytest.mark.parametrize(
    ("added", "name_before_write"),
    [
        (b"1000 10 new\n", b"old"),
        (b"1000 10 new\n2000 10 other\n", b"[unknown]"),
        (b"1000 10 brief\n1000 10 new\n", b"[unknown]"),
    ],
)
def test_a_reused_address_gets_the_right_name_or_none(added, name_before_write):
    file = GrowingFile(PerfMap, b"1000 10 old\n")
    assert file.name_at(0x1000) == b"old"
    first_read = file.now
    file.content, file.written_at = file.content + added, first_read + SECOND // 10
    assert file.name_at(0x1000, first_read + SECOND // 100) == name_before_write
    assert file.name_at(0x1000, file.written_at + SECOND // 100) == b"new"


def test_only_the_end_of_a_huge_map_is_read():
    file = GrowingFile(PerfMap, b"1000 10 first\n" + bytes(2 * formats.MAX_MAP_BACKLOG_BYTES))
    file.content += b"\n2000 10 last\n"
    assert [file.name_at(0x1000), file.name_at(0x2000)] == [None, b"last"]
    assert file.context.warnings() == ["Only the last 64 MiB of a perf map were read."]


def test_a_dump_names_code_by_the_samples_time():
    history = load(0x1000, 16, b"a", 10) + load(0x1008, 16, b"b", 20) + move(0x1008, 0x3000, 16, 30)
    file = GrowingFile(JitDump, HEADER + history)
    assert [file.name_at(0x1008, time) for time in (15, 25, 35)] == [b"a", b"b", None]
    assert file.name_at(0x3000, 35) == b"b"


def test_a_lookup_holds_until_the_code_is_replaced_or_the_file_is_read_again():
    content = HEADER + load(0x1000, 16, b"old", 10) + load(0x1000, 16, b"new", 20)
    dump = GrowingFile(JitDump, content)
    assert (dump.name_at(0x1000, 15), dump.parser.found_until()) == (b"old", 19)
    assert (dump.name_at(0x1000, 20), dump.parser.found_until()) == (b"new", dump.parser.read_at)


def test_a_dump_has_lines_and_instructions():
    rows = lines(0x1000, (0, 7, b"x.js"), (4, 9, b"\xff"))
    file = GrowingFile(JitDump, HEADER + rows + load(0x1000, 8, b"f"))
    code = file.code_at(0x1000)
    assert [source_line(code, offset) for offset in (3, 4)] == [("x.js", 7), ("x.js", 9)]
    assert file.parser.instructions(code, 6, 100) == b"\x90\x90"


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (bytes(64), "it is not a jitdump"),
        (pack("<4sII20xQ", b"DTiJ", 9, 40, 0), "it has version 9, which needs a newer ebpfprof"),
        (HEADER + bytes(16), "a record is damaged"),
    ],
)
def test_a_bad_dump_gives_one_warning(content, reason):
    file = GrowingFile(JitDump, content + load(0x1000, 8, b"f"))
    assert file.name_at(0x1000) is file.name_at(0x1000) is None
    assert file.context.warnings() == [f"file is read no further: {reason}."]


functions = st.lists(st.tuples(st.integers(1, 60), st.integers(1, 20)), min_size=1, max_size=12)


def records_of(kind, ranges):
    for number, (start, size) in enumerate(ranges):
        name = b"function %d" % number
        yield load(start, size, name) if kind is JitDump else b"%x %x %s\n" % (start, size, name)


@pytest.mark.parametrize("kind", [PerfMap, JitDump])
@settings(max_examples=60)
@given(ranges=functions, step=st.integers(1, 90))
def test_a_partly_written_file_gives_its_complete_records(kind, ranges, step):
    whole, ends = HEADER if kind is JitDump else b"", []
    for each in records_of(kind, ranges):
        whole += each
        ends.append(len(whole))
    file = GrowingFile(kind)
    for size in range(0, len(whole) + step, step):
        file.content, truth = whole[:size], {}
        for number, (start, length) in enumerate(ranges[: sum(end <= size for end in ends)]):
            truth |= dict.fromkeys(range(start, start + length), b"function %d" % number)
        assert all(file.name_at(address) == truth.get(address) for address in range(0, 82, 3))


@pytest.mark.parametrize("kind", [PerfMap, JitDump])
@settings(max_examples=150)
@given(ranges=functions, damage=st.lists(st.tuples(st.integers(0, 999), st.binary(max_size=9))))
def test_a_damaged_file_gives_only_its_own_content(kind, ranges, damage):
    content = bytearray(b"".join(records_of(kind, ranges)))
    if kind is JitDump:
        content[:0] = HEADER + lines(ranges[0][0], (0, 1, b"x"))
        content += move(ranges[0][0], 70, 4, 2)
    for position, noise in damage:
        content[position % len(content) : position % len(content) + len(noise)] = noise
    file = GrowingFile(kind, bytes(content))
    for address in range(82):
        if code := file.code_at(address):
            assert code.start <= address < code.end
            assert code.name in content
            source = source_line(code, address - code.start)[0]
            assert "\\x" in source or source.encode() in content  # invalid UTF-8 is escaped
            assert file.parser.instructions(code, 0, 99) in content


@pytest.fixture
def live():
    warnings = []
    files = LiveJitFiles(MountNamespaces(), warnings.append)
    yield lambda path: (files.read(os.getpid(), str(path), 0, 99), warnings)
    files.close()


def test_a_file_is_found_by_the_inner_pid(live, tmp_path):
    (tmp_path / f"perf-{os.getpid()}.map").write_text("content")
    assert live(tmp_path / "perf-{pid}.map")[0].data == b"content"


@pytest.mark.parametrize(
    "make",
    [
        os.symlink,
        os.link,
        lambda other, path: os.mkfifo(path),
        lambda other, path: (other.rename(path), os.utime(path, (1, 1))),
    ],
    ids=["symbolic link", "hard link", "pipe", "an earlier process's"],
)
def test_what_the_process_has_not_written_is_not_read(live, tmp_path, make):
    (tmp_path / "other").write_text("secret")
    make(tmp_path / "other", tmp_path / "map")
    assert live(tmp_path / "map")[0][1:3] == (NO_FILE, b"")


def test_a_map_that_has_been_deleted_is_read_through_its_writer(live, tmp_path):
    with (tmp_path / "map").open("wb", buffering=0) as file:
        file.write(b"content")
        os.unlink(file.name)
        assert live(file.name)[0].data == b"content"


@pytest.mark.parametrize(
    ("listed", "name", "file", "line"),
    [
        ("LazyCompile:~f /a/b.js:3", "f", "/a/b.js", 3),
        ("JS:*'get size /a b/c.js:3:14", "get size", "/a b/c.js", 3),
        ("JS:o+main file:///a%20b.mjs:21:14", "main", "/a b.mjs", 21),
        ("JS:^ node:internal/main:1:1", "(anonymous)", "node:internal/main", 1),
        ("JS:~f [eval]:2:5", "f", "[eval]", 2),
        ("JS:add-3-turbofan", "add", "", 0),
        ("RegExp.< src: 'a+' flags: 'g'", "RegExp: a+", "", 0),
        ("BytecodeHandler:Add.Wide", "Builtins_AddWideHandler", "", 0),
    ],
)
def test_v8_names(listed, name, file, line):
    function = v8.parse_function(listed)
    assert (function.name, function.file, function.start_line) == (name, file, line)


@pytest.mark.parametrize(
    ("listed", "name"),
    [
        ("instance void [A] S.Box`1[System.Int32]::Add(!0)[Optimized]", "S.Box`1.Add"),
        (
            "int32[] [A] S.Outer+Inner::<Main>b__0(string[])[QuickJitted]",
            "S.Outer+Inner.<Main>b__0",
        ),
        ("int64 [A] dynamicClass::IL_STUB_PInvoke(int64)[Optimized]", "IL_STUB_PInvoke"),
        ("stub<12> AllocateTemporaryEntryPoints<PRECODE_FIXUP>", "[stub PRECODE_FIXUP]"),
    ],
)
def test_dotnet_names(listed, name):
    assert dotnet.parse_function(listed).name == name


def test_a_dumps_unwind_table_is_used():
    """The code is all nops, so only the table can give these rules."""
    cie = pack("<IB3sBBBBB", 0, 1, b"zR", 1, 0x78, 16, 1, 0x1B) + bytes([0x0C, 7, 8, 0x90, 1, 0, 0])
    program = bytes([0x44, 0x0E, 40])  # after 4 bytes, the CFA is SP + 40
    fde = pack("<IiIB", 8 + len(cie), -48, 16, 0) + program
    table = b"".join(pack("<I", len(entry)) + entry for entry in (cie, fde, b""))
    unwinding = record(4, 1, pack("<QQQ", len(table) + 20, 20, 0) + table + bytes(20))
    code = GrowingFile(JitDump, HEADER + unwinding + load(0x1000, 16, b"f")).code_at(0x1000)
    rules = [Dialect().rule(X86_64, code, pc, True, lambda *_: b"") for pc in (0x1003, 0x1004)]
    assert [(rule.method, rule.size) for rule in rules] == [("dwarf", 8), ("dwarf", 40)]


def test_long_names_use_bounded_memory():
    starts, name = range(0x1000, 0x2000, 16), b"n" * (code_table.MAX_KEPT_BYTES // 100)
    codes = code_table.CodeTable()
    for start in starts:
        codes.add(code_table.JitCode(start, 16, name))
    kept = [start for start in starts if codes.find(start, 1)]
    assert 50 <= len(kept) <= 100
    assert kept == list(starts[-len(kept) :])
