"""The cache on disk never changes a result, and trusts only what its own user has written."""

import os
import shutil
import stat
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from ebpfprof.binary.cache import MAX_ENTRIES, CacheKey, DiskCache
from ebpfprof.binary.debug_files import DebugSearch, default_search
from ebpfprof.process.images import Images
from ebpfprof.symbolize.symbolizer import Symbolizer

from support.confinement import after_mounting
from support.debug_forms import BUILD_ID, embed_symbols
from support.naming import frames_in
from support.profiler import EBPFPROF, Profiler, wait_until
from support.synthetic import FilesByPath, mapped
from support.tools import run, symbols_of

FUNCTIONS = 100
NOBODY = 65534
KEY = CacheKey("ab-00000000", b"inputs")


def compiled(folder, word):
    """Has enough mangled names, and large enough sections, for the cache to keep them."""
    members = "".join(f"int member_number_{n};" for n in range(25_000))
    inlined = "[[gnu::always_inline]] inline void"
    functions = "".join(
        f"{inlined} {word}_{n}() {{ sink = {n}; }}\nvoid outer_{word}_{n}() {{ {word}_{n}(); }}\n"
        for n in range(FUNCTIONS)
    )
    main = f"int main() {{ for (int n = 0; n < 50000000; n++) outer_{word}_0(); }}"
    source = f"struct Large {{ {members} }} large; volatile int sink;\n{functions}{main}"
    flags = ("-g", "-gz", f"-Wl,--build-id=0x{BUILD_ID}", "-x", "c++", "-")
    run("g++", *flags, "-o", folder / word, input=source, cwd=folder)
    return settled(folder / word)


def settled(path):
    """A file is not cached while another write could leave its ctime as it is."""
    changed = path.stat().st_ctime_ns
    wait_until(lambda: time.time_ns() - changed > (5 * 10**7 if changed % 10**9 else 2 * 10**9))
    return path


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("cached"), "first")


@pytest.fixture(scope="module")
def addresses(program):
    functions = [place for name, place in symbols_of(program).items() if "outer_" in name]
    return sorted(start + size // 2 for start, size in functions)


@pytest.fixture(scope="module")
def truth(program, addresses):
    frames = frames_in(program, addresses, DebugSearch())
    assert [frame[0] for frame in frames[7]] == ["first_7", "outer_first_7"]
    return frames


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EBPFPROF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/debug-info"


def through_cache(path, addresses):
    return frames_in(path, addresses, default_search(log=pytest.fail))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def backdate(folder):
    """Makes visible which entries the next run uses."""
    for path in folder.iterdir():
        os.utime(path, (1, 1))


def in_new_process(program, addresses, *prefix):
    script = (
        "from support.naming import frames_in;"
        "from ebpfprof.binary.debug_files import default_search;"
        f"print(frames_in({str(program)!r}, {addresses}, default_search()))"
    )
    command = [*prefix, sys.executable, "-c", script]
    return subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE)


def printed_by(process):
    output = process.communicate()[0]
    assert process.returncode == 0
    return output.decode().strip()


def test_a_warm_run_reads_the_entries_and_gives_the_same_frames(program, addresses, truth, folder):
    assert through_cache(program, addresses) == truth
    assert len(contents(folder)) == 3  # .debug_info, .debug_str and the demangled names
    backdate(folder)
    links = {path: path.with_name(f"link to {path.name}") for path in folder.iterdir()}
    for path, link in links.items():
        link.hardlink_to(path)
    assert through_cache(program, addresses) == truth
    assert all(path.samefile(link) and path.stat().st_mtime > 1 for path, link in links.items())


def test_only_the_owner_has_access(program, addresses, folder):
    umask = os.umask(0)
    try:
        through_cache(program, addresses)
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, folder.parent)} == {0o700}
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


def test_a_run_that_needs_more_than_is_stored_reads_the_file(program, addresses, truth, folder):
    for part in (slice(-70, None), slice(70), slice(None)):
        assert through_cache(program, addresses[part]) == truth[part]


def test_mini_debug_info_is_kept(program, addresses, tmp_path, folder):
    embed_symbols(stripped := Path(shutil.copy(program, tmp_path)))
    cold = through_cache(settled(stripped), addresses[:8])
    assert cold[7] == [("outer_first_7", "", 0, 0)]
    backdate(folder)
    assert through_cache(stripped, addresses[:8]) == cold
    [entry] = folder.iterdir()
    assert entry.stat().st_mtime > 1


def test_the_names_of_a_file_without_a_build_id_are_kept(program, addresses, tmp_path, folder):
    run("objcopy", "-g", "-R", ".note.gnu.build-id", program, plain := tmp_path / "plain")
    cold = through_cache(settled(plain), addresses)
    [entry] = folder.iterdir()
    assert b"\0outer_first_7\0" in entry.read_bytes()
    assert through_cache(plain, addresses) == cold


DAMAGES = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[:-5],
    "halved": lambda data: data[len(data) // 2 :],
    "zeros": lambda data: bytes(len(data)),
    "content": lambda data: data.replace(b"first", b"wrong").replace(b"\1", b"\2", 1),
    "footer": lambda data: data[:-12] + b"\xff" * 12,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_replaced(program, addresses, truth, folder, damage):
    through_cache(program, addresses)
    sizes = {name: len(data) for name, data in contents(folder).items()}
    for name, data in contents(folder).items():
        (folder / name).write_bytes(DAMAGES[damage](data))
    assert through_cache(program, addresses) == truth
    assert {name: len(data) for name, data in contents(folder).items()} == sizes
    assert b"wrong" not in b"".join(contents(folder).values())


def test_a_file_that_claims_another_build_id_gets_its_own_names(
    program, addresses, truth, tmp_path, folder
):
    impostor = compiled(tmp_path, "other")
    assert through_cache(impostor, addresses)[7][0][0] == "other_7"
    assert through_cache(program, addresses) == truth
    assert through_cache(impostor, addresses) == frames_in(impostor, addresses, DebugSearch())

    before = impostor.stat()
    impostor.write_bytes(program.read_bytes())
    os.utime(impostor, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert through_cache(settled(impostor), addresses) == truth


def test_several_profilers_share_a_folder(program, addresses, truth, folder):
    processes = [in_new_process(program, addresses) for _ in range(3)]
    assert [printed_by(process) for process in processes] == [str(truth)] * 3
    assert len(contents(folder)) == 3
    assert through_cache(program, addresses) == truth


def test_two_writers_of_one_entry_do_not_mix(tmp_path):
    cache = DiskCache(tmp_path)
    first, second = cache.create(KEY, 4), DiskCache(tmp_path).create(KEY, 4)
    for entry, piece in ((first, b"aa"), (second, b"bb")) * 2:
        entry.append(piece)
    assert cache.load(KEY) is None
    first.close(publish=True)
    with closing(cache.open(KEY)) as reader:
        second.close(publish=True)
        assert (reader.read(0, 4), cache.load(KEY)) == (b"aaaa", b"bbbb")


@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
def test_the_folder_can_be_deleted_during_a_run(program, addresses, truth, folder, is_warm):
    if is_warm:
        through_cache(program, addresses)
    with (
        closing(Images(FilesByPath(), default_search(log=pytest.fail))) as images,
        closing(Symbolizer(images.image_for(mapped(0, 1, program), 1), True)) as symbolizer,
    ):
        symbolizer.symbolize(addresses[-1:])
        shutil.rmtree(folder.parent)
        frames = symbolizer.symbolize(addresses).frames
    names = [[line.function.name for line in frames[address]] for address in addresses]
    assert names == [[frame[0] for frame in chain] for chain in truth]


@pytest.mark.live
@pytest.mark.parametrize("options", ["ro", "size=64k", "nr_inodes=2"])
def test_a_read_only_or_full_disk_changes_nothing(program, addresses, truth, folder, options):
    folder.parent.mkdir()
    prefix = after_mounting(f"-t tmpfs -o {options} none {folder.parent}")
    assert printed_by(in_new_process(program, addresses, *prefix)) == str(truth)


def test_an_entry_whose_write_fails_is_removed(tmp_path):
    script = (
        "import sys; from ebpfprof.binary.cache import CacheKey, DiskCache;"
        f"DiskCache(sys.argv[1]).store({KEY}, bytes(2000))"
    )
    run("prlimit", "--fsize=1000", sys.executable, "-BPc", script, tmp_path)
    assert contents(tmp_path / "debug-info") == {}


def key_number(number):
    return CacheKey(f"ab-{number:08x}", b"%d" % number)


def test_the_least_recently_used_entries_are_evicted(tmp_path):
    limit, content = 1 << 20, bytes(100_000)
    cache, folder = DiskCache(tmp_path, limit=limit), tmp_path / "debug-info"
    cache.store(KEY, b"in use")
    (folder / f"{KEY.name}.{'0' * 16}").write_bytes(content)  # as a killed profiler leaves it
    (folder / "notes").write_text("not an entry")
    for number in range(1, 30):
        for path in folder.iterdir():
            os.utime(path, (1, path.stat().st_mtime - 10))
        assert cache.load(KEY) == b"in use"
        cache.store(key_number(number), content)
        assert sum(map(len, contents(folder).values())) <= limit
    kept = set(contents(folder)) - {KEY.name}
    assert len(kept) > 5
    assert kept == {"notes", *(key_number(n).name for n in range(31 - len(kept), 30))}
    cache.store(key_number(30), bytes(limit // 2 + 1))
    assert cache.load(key_number(30)) is None


def test_the_number_of_entries_is_limited(tmp_path):
    cache = DiskCache(tmp_path)
    for number in range(MAX_ENTRIES + 200):
        cache.store(key_number(number), b"small")
    assert MAX_ENTRIES // 2 < len(contents(tmp_path / "debug-info")) <= MAX_ENTRIES


def replace_by_link(path):
    path.symlink_to(path.rename(path.parents[1] / "elsewhere"))


def replace_by_fifo(path):
    path.unlink()
    os.mkfifo(path, 0o600)


def give_away(path):
    os.chown(path, NOBODY, NOBODY, follow_symlinks=False)


def open_to_all(path):
    path.chmod(0o777)


@pytest.mark.parametrize(
    "change",
    [
        replace_by_link,
        replace_by_fifo,
        open_to_all,
        pytest.param(give_away, marks=pytest.mark.live),
    ],
)
def test_an_entry_that_another_user_could_have_written_is_replaced(tmp_path, change):
    cache = DiskCache(tmp_path)
    cache.store(KEY, b"theirs")
    change(tmp_path / "debug-info" / KEY.name)
    assert cache.load(KEY) is None
    cache.store(KEY, b"ours")
    assert cache.load(KEY) == b"ours"
    assert all(path.read_bytes().startswith(b"theirs") for path in tmp_path.glob("elsewhere"))


def test_an_entry_with_other_inputs_is_not_read(tmp_path):
    cache = DiskCache(tmp_path)
    cache.store(KEY, b"content")
    assert cache.load(KEY._replace(inputs=b"another version")) is None


def link_in_shared_folder(folder):
    replace_by_link(folder)
    open_to_all(folder.parent)


def foreign_link(folder):
    replace_by_link(folder)
    give_away(folder)


def foreign_parent(folder):
    give_away(folder.parent)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (open_to_all, "other users have access to it"),
        (link_in_shared_folder, "debug-info is a symbolic link that cannot be trusted"),
        pytest.param(give_away, "debug-info belongs to another user", marks=pytest.mark.live),
        pytest.param(foreign_link, "debug-info belongs to another user", marks=pytest.mark.live),
        pytest.param(foreign_parent, "cache belongs to another user", marks=pytest.mark.live),
    ],
)
def test_a_folder_that_another_user_controls_is_not_used(
    program, addresses, truth, folder, change, cause
):
    through_cache(program, addresses)
    backdate(folder)
    change(folder)
    warnings = []
    assert frames_in(program, addresses, default_search(log=warnings.append)) == truth
    [warning] = warnings
    assert f"The cache {folder} is not used ({cause})" in warning
    assert {path.stat().st_mtime for path in folder.iterdir()} == {1}


def test_the_users_own_link_is_followed(program, addresses, folder, tmp_path):
    (tmp_path / "disk").mkdir()
    folder.parent.symlink_to("disk")
    through_cache(program, addresses)
    assert contents(tmp_path / "disk/debug-info")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, [".cache/ebpfprof/debug-info"]),
        ({"XDG_CACHE_HOME": "{}/xdg"}, ["xdg/ebpfprof/debug-info"]),
        ({"EBPFPROF_CACHE": "off"}, []),
    ],
)
def test_the_environment_chooses_the_folder(
    program, addresses, tmp_path, monkeypatch, variables, expected
):
    monkeypatch.chdir(tmp_path)
    for name in ("EBPFPROF_CACHE", "XDG_CACHE_HOME", "SUDO_UID"):
        monkeypatch.delenv(name, raising=False)
    for name, value in (variables | {"HOME": "{}"}).items():
        monkeypatch.setenv(name, value.format(tmp_path))
    through_cache(program, addresses)
    assert list(tmp_path.rglob("debug-info")) == [tmp_path / path for path in expected]


@pytest.mark.live
def test_sudo_uses_roots_home_and_not_the_callers(program, addresses, truth, tmp_path):
    theirs, roots = tmp_path / "theirs", tmp_path / "roots"
    theirs.mkdir()
    roots.mkdir()
    passwords = tmp_path / "passwd"
    passwords.write_text(f"root:x:0:0::{roots}:/bin/sh\n")
    as_sudo = (f"SUDO_UID={NOBODY}", f"SUDO_GID={NOBODY}", "EBPFPROF_CACHE=")
    kept = (f"HOME={theirs}", f"XDG_CACHE_HOME={theirs}")
    prefix = (*after_mounting(f"--bind {passwords} /etc/passwd"), "env", *as_sudo, *kept)
    assert printed_by(in_new_process(program, addresses, *prefix)) == str(truth)
    assert contents(theirs) == {}
    assert contents(roots / ".cache/ebpfprof/debug-info")


@pytest.mark.live
def test_a_replay_is_the_same_cold_warm_and_without_the_cache(program, tmp_path, folder):
    raw, output = tmp_path / "capture.raw", tmp_path / "out.folded"
    with Profiler(tmp_path) as profiler:
        profiler.record("--raw", raw, "--", program, env=os.environ | {"EBPFPROF_CACHE": "off"})
    outputs = []
    for cache in ("off", folder.parent, folder.parent):
        run("env", f"EBPFPROF_CACHE={cache}", EBPFPROF, "replay", raw, "-o", output)
        outputs.append(output.read_text())
    assert "main;outer_first_0;first_0 " in outputs[0]
    assert outputs[0] == outputs[1] == outputs[2]
    assert any(name.startswith(BUILD_ID) for name in contents(folder))
