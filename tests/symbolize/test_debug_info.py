"""Lines and inlined frames in real recordings, from every form of debug info."""

import os
import shutil
import signal
import sys
import threading
from collections import Counter
from contextlib import contextmanager

import pytest

from support import debug_forms
from support.agents import RunningAgent
from support.debug_forms import BUILD_ID, FORMS, ID_PATH, OUTER_FRAMES, TRUTH, compiled
from support.profiler import Profiler, read_descriptors, wait_until
from support.profiles import MAIN, Recorded
from support.servers import mock_server
from support.tools import run, symbols_of, tool

pytestmark = pytest.mark.live

CHAIN = (*MAIN[:-1], *OUTER_FRAMES)


@pytest.fixture
def profiler(tmp_path):
    """Symbolizing does not depend on the BPF loader."""
    with Profiler(tmp_path, "libbpf") as profiler:
        yield profiler


def most_common(recorded, view):
    """The value of most samples. The others are in the dynamic loader, or before the loop."""
    counts = Counter()
    for stack in recorded.stacks:
        counts[view(stack)] += stack.samples
    return counts.most_common(1)[0][0]


def source_from_main(recorded):
    return most_common(recorded, lambda stack: recorded.source(stack)[len(MAIN) - 1 :])


def real_frames(recorded):
    return most_common(recorded, lambda stack: stack.user)


def flags_of_program(recorded):
    mapping = recorded.message.mapping[0]
    return mapping.has_filenames, mapping.has_line_numbers, mapping.has_inline_frames


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_true_frames(profiler, tmp_path, form):
    FORMS[form](tmp_path / "built", tmp_path / "debug")
    (tmp_path / "debug").mkdir(exist_ok=True)
    recorded = profiler.record("--debug-dir", tmp_path / "debug", "--", tmp_path / "built/program")
    assert source_from_main(recorded) == TRUTH
    assert real_frames(recorded) == CHAIN
    assert flags_of_program(recorded) == (True, True, True)


def test_folded_stacks_and_the_summary_have_inlined_frames(profiler, tmp_path):
    recorded = profiler.record("-o", tmp_path / "out.folded", "--", compiled(tmp_path))
    assert ";".join(frame.name for frame in TRUTH) + " " in (tmp_path / "out.folded").read_text()
    assert recorded.stderr.partition("self  function\n")[2].split()[1:3] == ["innermost", "program"]


def test_no_inline_gives_names_alone(profiler, tmp_path):
    recorded = profiler.record("--no-inline", "--", compiled(tmp_path))
    frames = source_from_main(recorded)
    assert [(frame.name, frame.line) for frame in frames] == [(name, 0) for name in OUTER_FRAMES]
    assert flags_of_program(recorded) == (False, False, False)


def test_debug_frame_in_zstd(profiler, tmp_path):
    program = compiled(tmp_path, "-fno-asynchronous-unwind-tables")
    run("llvm-objcopy", "--strip-debug", "--keep-section=.debug_frame", program)
    run("objcopy", "--compress-debug-sections=zstd", program)
    assert "ZSTD" in run("readelf", "-t", program)
    assert real_frames(profiler.record("--unwind", "dwarf", "--", program)) == CHAIN


def test_mini_debug_info_adds_to_the_exported_symbols(profiler, tmp_path):
    program = compiled(tmp_path, "-Wl,--export-dynamic-symbol=outer")
    debug_forms.embed_symbols(program, "outer")
    assert real_frames(profiler.record("--", program)) == CHAIN


@pytest.mark.parametrize("hashes", ["gnu", "sysv"])
def test_without_section_headers_the_exported_names_remain(profiler, tmp_path, hashes):
    program = compiled(tmp_path, "-rdynamic", f"-Wl,--hash-style={hashes}")
    leaf = f"program+{symbols_of(program)['leaf'][0]:#x}"
    debug_forms.drop_section_headers(program)
    assert real_frames(profiler.record("--", program)) == (*CHAIN[:-1], leaf)


@pytest.mark.parametrize("build_id", ["sha1", "none"])
def test_a_stale_debug_file_is_refused(profiler, tmp_path, build_id):
    program = compiled(tmp_path, build_id=build_id)
    leaf = f"program+{symbols_of(program)['leaf'][0]:#x}"
    debug_forms.link(program, tmp_path / "program.debug")
    debug_forms.separate(
        compiled(tmp_path / "later", "-O1", build_id=build_id), tmp_path / "program.debug"
    )
    recorded = profiler.record("--", program)
    assert source_from_main(recorded)[-1] == (leaf, "", 0, 0)
    assert recorded.stderr.count("program.debug is from another build") == 1


def test_a_truncated_library_loses_only_its_own_names(profiler, build, tmp_path):
    plugin = shutil.copy(
        build("plugin.c", "-g", "-shared", "-fPIC", "-DNAME=hidden"), tmp_path / "a.so"
    )
    script = '"$0" plugins "$1" && truncate -s 100 "$1" && "$2"'
    recorded = profiler.record(
        "--", "sh", "-c", script, build("family.c"), plugin, build("inlined.c", "-g")
    )
    # If we opened it before the truncation, frames have only its name, and no address.
    leaves = [stack for stack in recorded.stacks if "".join(stack.user[-1:]).startswith("a.so")]
    assert sum(stack.samples for stack in leaves) > 30
    assert "hidden" not in recorded.strings
    assert TRUTH in {recorded.source(stack)[len(MAIN) - 1 :] for stack in recorded.stacks}


def test_a_container_has_its_own_debug_files(profiler, tmp_path):
    root = tmp_path / "root"
    program = compiled(root, "-static")
    debug_forms.separate(program, root / "store/program.debug")
    (root / "usr/lib/debug" / ID_PATH).parent.mkdir(parents=True)
    (root / "usr/lib/debug" / ID_PATH).symlink_to("/store/program.debug")
    target = profiler.spawn_ready("chroot", root, "/program", "wait")
    recorded = profiler.record_after_go(target)
    assert source_from_main(recorded)[-len(TRUTH) :] == TRUTH


# elfutils' server listens on every address, so it gets a network that has only loopback.
LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
print("ready", flush=True)
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_elfutils_debuginfod(profiler, tmp_path):
    program = compiled(tmp_path / "built")
    debug_forms.share(program, tmp_path / "served/all.sup", "-M", "/nowhere/all.sup")
    debug_forms.separate(program, tmp_path / "served/program.debug")
    serve = (tool("debuginfod"), "--database=:memory:", "--port=8002", "-F", tmp_path / "served")
    server = profiler.spawn_ready("unshare", "--net", sys.executable, "-c", LOOPBACK_UP, *serve)
    inside = ("nsenter", f"--net=/proc/{server.pid}/ns/net")
    settings = os.environ | {"DEBUGINFOD_URLS": "http://127.0.0.1:8002"}
    theirs = settings | {"DEBUGINFOD_CACHE_PATH": str(tmp_path / "theirs")}
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/cache_miss_s").write_text("0")

    def is_served(path):
        find = profiler.spawn(*inside, tool("debuginfod-find"), "debuginfo", path, env=theirs)
        return find.wait() == 0

    wait_until(lambda: is_served(program) and is_served(tmp_path / "served/all.sup"))
    ours = settings | {"DEBUGINFOD_CACHE_PATH": str(tmp_path / "ours")}
    recorded = profiler.record("--", program, prefix=inside, env=ours)
    assert source_from_main(recorded) == TRUTH
    assert (
        recorded.stderr.count("Debug info for program from http://127.0.0.1:8002: 0.0 MB, done")
        == 2
    )

    # With the server gone, each client finds its file in the other's cache.
    server.kill()
    nowhere = ("unshare", "--net")
    assert source_from_main(profiler.record("--", program, prefix=nowhere, env=theirs)) == TRUTH
    found = run(*nowhere, "debuginfod-find", "debuginfo", BUILD_ID, env=ours)
    assert found == f"{tmp_path}/ours/{BUILD_ID}/debuginfo\n"


def test_ctrl_c_gives_up_a_download_and_keeps_the_profile(profiler, tmp_path):
    program = compiled(tmp_path)
    run("strip", "--strip-debug", program)
    with mock_server(lambda request: request.over.wait()) as server:
        settings = {"DEBUGINFOD_URLS": server.url, "DEBUGINFOD_CACHE_PATH": str(tmp_path / "cache")}
        process = profiler.start("--", program, env=os.environ | settings)
        wait_until(lambda: server.asked)
        process.send_signal(signal.SIGINT)
        recorded = profiler.finish(process)
    assert real_frames(recorded) == CHAIN
    assert len(server.asked) == recorded.stderr.count("without further downloads") == 1


@contextmanager
def delayed_debug_file(folder):
    """Yields a stripped program, an environment, and a server that answers once `go` is set."""
    program = compiled(folder / "built")
    content = debug_forms.separate(program, folder / "served.debug").read_bytes()

    def answer(request):
        if BUILD_ID not in request.path:
            return request.reply(b"", 404)
        while not (server.go.wait(0.02) or request.over.is_set()):
            pass
        return request.reply(content)

    with mock_server(answer) as server:
        server.go = threading.Event()
        server.is_asked = lambda: any(BUILD_ID in path for path in server.asked)
        settings = {"DEBUGINFOD_URLS": server.url, "DEBUGINFOD_CACHE_PATH": str(folder / "cache")}
        yield program, settings, server


def test_no_file_of_the_target_is_open_during_a_download(profiler, tmp_path):
    with delayed_debug_file(tmp_path) as (program, settings, server):
        process = profiler.start("--", program, env=os.environ | settings)
        wait_until(server.is_asked)
        assert str(program) not in read_descriptors(process.pid, "fd")
        program.unlink()
        server.go.set()
        assert source_from_main(profiler.finish(process)) == TRUTH


def test_the_agent_continues_during_a_download(profiler, tmp_path):
    with delayed_debug_file(tmp_path) as (program, settings, server):
        shell = profiler.spawn("sh", "-c", f"while {program}; do :; done")
        options = ("-F", 499, "--interval", "200ms", "--cpu-budget", "200%", "--listen", "0")
        agent = RunningAgent(
            profiler, *options, "--inline", "--pid", shell.pid, environment=settings
        )
        wait_until(server.is_asked)
        agent.await_windows(3)
        server.go.set()
        agent.await_log("Debug info for program from")
        wait_until((tmp_path / "cache" / BUILD_ID / "debuginfo").exists)

        def has_only_true_frames():
            (tmp_path / "pulled").write_bytes(agent.get("/debug/pprof/profile?seconds=0.5")[1])
            pulled = Recorded(tmp_path / "pulled")
            is_named = not any(text.startswith("program+0x") for text in pulled.strings)
            return is_named and pulled.stacks and source_from_main(pulled) == TRUTH

        wait_until(has_only_true_frames)
        agent.stop()
