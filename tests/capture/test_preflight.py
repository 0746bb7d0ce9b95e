"""Hosts with few privileges, old kernels and missing loaders."""

import errno
import os
import resource
import shutil
import tempfile
from pathlib import Path

import pytest

import ebpfprof
from ebpfprof.capture.preflight import explain_refusal

from support.confinement import NOBODY, after_mounting, with_only
from support.profiler import Profiler
from support.profiles import MAIN, THREAD
from support.tools import system_library

pytestmark = pytest.mark.live

CHAIN = (*MAIN, "outer", "middle", "leaf")


def test_two_capabilities_suffice_for_a_launched_command(profiler, build):
    prefix = with_only("bpf", "perfmon")
    recorded = profiler.record("--", build("frames.c"), "system-call", prefix=prefix)
    stacks = recorded.assert_chain(*MAIN, "reads_zeros", "read")
    assert {name for stack in stacks for name in stack.kernel} == {"[kernel]"}
    assert "CAP_SYSLOG" in recorded.stderr


def test_the_documented_capabilities_replace_root(profiler, build):
    target = profiler.spawn_ready(build("chain.c"), 60_000)
    prefix = with_only("bpf", "perfmon", "syslog", "sys_ptrace", "dac_read_search", user=NOBODY)
    with tempfile.TemporaryDirectory() as folder, Profiler(Path(folder), profiler.loader) as nobody:
        os.chmod(folder, 0o777)
        nobody.record_spinning(target.pid, prefix=prefix).assert_chain(*CHAIN)
        assert nobody.output.stat().st_uid == 65534

        program = shutil.copy(build("frames.c"), folder)
        recorded = nobody.record("--", program, "system-call", prefix=prefix)
        assert any("read_zero" in stack.kernel for stack in recorded.stacks)


@pytest.mark.parametrize(
    ("held", "named"),
    [((), "CAP_BPF and CAP_PERFMON:"), (("bpf",), "CAP_PERFMON:"), (("perfmon",), "CAP_BPF:")],
)
def test_missing_capability_is_named(profiler, held, named):
    message = profiler.refusal("--", "touch", "ran", prefix=with_only(*held))
    assert f"recording needs {named}" in message
    assert "sudo" in message


def test_root_of_a_user_namespace(profiler):
    prefix = ("unshare", "--user", "--map-root-user")
    assert "user namespaces" in profiler.refusal("--", "touch", "ran", prefix=prefix)


def test_an_old_kernel_is_refused(profiler):
    message = profiler.refusal("--", "touch", "ran", prefix=("setarch", "--uname-2.6"))
    assert "too old: ebpfprof needs 5.10" in message


@pytest.mark.parametrize("inside", [(), ("unshare", "--pid", "--fork", "--mount-proc")], ids=len)
def test_kernel_without_btf(profiler, build, inside):
    prefix = (*inside, *after_mounting("-t tmpfs none /sys/kernel/btf"))
    recorded = profiler.record("--", build("family.c"), "main-exits", prefix=prefix)
    recorded.assert_chain(*THREAD, "worker", "in_thread")
    assert recorded.stats["stack_bytes"] / recorded.samples() < 16384, "the stack's top was known"


def test_proc_of_another_pid_namespace_is_refused(profiler):
    prefix = ("unshare", "--pid", "--fork")
    assert "mount -t proc" in profiler.refusal("--", "touch", "ran", prefix=prefix)


def test_a_time_namespace_that_shifts_the_clock(profiler):
    prefix = ("unshare", "--time", "--fork", "--monotonic", "1000")
    assert "time namespace" in profiler.refusal("--", "touch", "ran", prefix=prefix)


def test_command_that_the_kernel_will_not_run(profiler):
    script = profiler.folder / "script"
    script.write_text("#!/no/such/interpreter\n")
    script.chmod(0o755)
    assert "check its #! line" in profiler.refusal("--", script, status=127)


def test_auto_prefers_libbpf_and_falls_back_to_bcc(tmp_path, build):
    objects = Path(ebpfprof.__file__).parent / "capture/bpf_files/x86_64/profiler.o"
    no_object = f"--bind /dev/null {objects}"
    no_libbpf = f"--bind /dev/null {system_library('libbpf.so.1')}"
    no_headers = ["-t tmpfs none /usr/include", "-t tmpfs none /usr/src"]
    with Profiler(tmp_path) as profiler:
        assert "Loader: libbpf" in profiler.record("-v", "--", build("chain.c")).stderr

        prefix = after_mounting(no_object, *no_headers)
        recorded = profiler.record("-v", "--", build("chain.c"), prefix=prefix)
        recorded.assert_chain(*CHAIN)
        assert "Loader: bcc" in recorded.stderr

        # Debian's bcc is linked against libbpf, so this takes away both.
        message = profiler.refusal("--", "touch", "ran", prefix=after_mounting(no_libbpf))
        assert "install libbpf1" in message
        assert "python3-bpfcc" in message


@pytest.mark.parametrize(("release", "remedy"), [("5.10.0", "SYS_RESOURCE"), ("5.11", "IPC_LOCK")])
def test_the_remedy_for_a_low_limit_on_locked_memory(monkeypatch, release, remedy):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "", release, "", "x86_64")))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    assert remedy in str(explain_refusal(OSError(errno.EPERM, "not permitted")))
