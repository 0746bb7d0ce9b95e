"""`ebpfprof doctor`, on this host as it is, and with things taken away."""

import errno
import json
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

import ebpfprof
from ebpfprof.doctor.checks import CHECKS
from ebpfprof.session.statistics import is_compiled

from support.confinement import NOBODY, after_mounting, with_only, without_call
from support.profiler import EBPFPROF, TIMEOUT_S
from support.tools import system_library

pytestmark = pytest.mark.live

OBJECT = Path(ebpfprof.__file__).parent / "capture/bpf_files/x86_64/profiler.o"


def doctor(*arguments, prefix=(), status=0):
    command = [*prefix, EBPFPROF, "doctor", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S, check=False)
    assert (done.returncode, done.stderr) == (status, ""), done.stdout
    return done.stdout


def findings(*checks, **options):
    found = json.loads(doctor("--json", *checks, **options))["findings"]
    for finding in found:
        assert bool(finding["cure"]) == (finding["verdict"] in ("limited", "fatal")), finding
        assert bool(finding["cost"]) == (finding["verdict"] == "limited"), finding
    return {finding["check"]: finding for finding in found}


def with_verdict(verdict, found):
    return {name for name, finding in found.items() if finding["verdict"] == verdict}


def test_a_healthy_host():
    text = doctor()
    verdicts = {name: verdict for verdict, name in re.findall(r"(?m)^(ok|limited) +(\S+)", text)}
    assert list(verdicts) == list(CHECKS)
    assert {name for name in verdicts if verdicts[name] != "ok"} <= {"counters", "compiled"}, text
    assert (verdicts["compiled"] == "ok") == is_compiled()
    if not list(Path("/sys/bus/event_source/devices").glob("cpu*")):
        assert verdicts["counters"] == "limited"
    assert "complete stacks of a test process contain bsearch and lfind" in text
    assert text.splitlines()[-1].startswith("ebpfprof can record here")


def test_a_user_without_privileges_gets_every_check_that_can_run():
    found = findings(prefix=with_only("dac_read_search", user=NOBODY), status=1)
    assert with_verdict("fatal", found) == {"privileges"}
    assert "sudo" in found["privileges"]["cure"]
    assert {"kernel", "btf", "capstone", "pprof"} <= with_verdict("ok", found)
    assert {"kernel-symbols", "other-users", "deleted-files"} <= with_verdict("limited", found)
    assert found["sample"]["found"] == "needs privileges"
    assert found["libbpf"]["found"].startswith("it is installed")


def test_two_capabilities_record_but_lack_features():
    found = findings("sample", "kernel-symbols", prefix=with_only("bpf", "perfmon"), status=3)
    assert with_verdict("limited", found) == {"kernel-symbols"}
    assert found["sample"]["verdict"] == "ok"
    assert "CAP_SYSLOG" in found["kernel-symbols"]["cure"]


@pytest.mark.parametrize(
    ("prefix", "cause", "words"),
    [
        (("setarch", "--uname-2.6"), "kernel", "5.10"),
        (("unshare", "--pid", "--fork"), "proc", "mount -t proc"),
        (("unshare", "--user", "--map-root-user"), "privileges", "rootless"),
        (without_call("bpf"), "bpf", "seccomp"),
    ],
    ids=["kernel", "proc", "user-namespace", "seccomp"],
)
def test_only_the_root_cause_is_fatal(prefix, cause, words):
    found = findings("sample", prefix=prefix, status=1)
    assert (with_verdict("fatal", found), with_verdict("limited", found)) == ({cause}, set())
    assert words in found[cause]["cure"]
    assert found["sample"]["found"] == f"needs {cause}"


def test_a_missing_part_limits_only_its_feature():
    folders = ["/sys/kernel/btf", "/sys/bus/event_source/devices"]
    files = [OBJECT.with_name("switches.o")]
    files += [find_spec("pycxxfilt").origin]
    files += [Path(find_spec("capstone").origin).parent / "lib" / "libcapstone.so"]
    mounts = [f"-t tmpfs none {each}" for each in folders] + [
        f"--bind /dev/null {f}" for f in files
    ]
    found = findings(prefix=after_mounting(*mounts))
    lacking = with_verdict("limited", found) - {"counters", "compiled"}
    assert lacking == {"btf", "uprobes", "waits", "capstone", "demangler"}
    assert "CONFIG_UPROBE_EVENTS" in found["uprobes"]["cure"]
    assert "pip install" in found["capstone"]["cure"]
    assert found["sample"]["verdict"] == "ok"


def test_one_loader_is_enough_and_none_is_fatal():
    found = findings("sample", prefix=after_mounting(f"--bind /dev/null {OBJECT}"))
    assert with_verdict("limited", found) == {"libbpf"}
    assert found["libbpf"]["cure"] == "reinstall ebpfprof"

    # Debian's bcc is linked against libbpf, so this takes away both.
    prefix = after_mounting(f"--bind /dev/null {system_library('libbpf.so.1')}")
    text = doctor("sample", prefix=prefix, status=1)
    assert re.search(r"FATAL +libbpf .*\n +cure: install libbpf1", text)
    assert re.search(r"FATAL +bcc .*\n +cure: install .* python3-bpfcc", text)
    assert "cannot record here" in text


@pytest.mark.parametrize("error", [errno.ENOSYS, pytest.param(errno.EPERM, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("call", "verdict"),
    [
        ("openat2", "fatal"),
        ("pidfd_open", "fatal"),
        ("memfd_create", "fatal"),
        ("signalfd4", "fatal"),
        ("process_vm_readv", "limited"),
        ("open_by_handle_at", "limited"),
    ],
)
def test_a_call_that_a_sandbox_refuses(call, verdict, error):
    status = 1 if verdict == "fatal" else 3
    found = findings("system-calls", prefix=without_call(call, error), status=status)
    assert with_verdict(verdict, found) == {"system-calls"}
    assert f"allow {call} " in found["system-calls"]["cure"]


@pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)
def test_a_recording_reports_refused_calls(profiler, build):
    command = ("--", build("chain.c"), 20)
    for call in ("openat2", "pidfd_open", "memfd_create", "signalfd4"):
        assert call in profiler.refusal(*command, prefix=without_call(call, errno.ENOSYS))
    for call in ("process_vm_readv", "open_by_handle_at"):
        recorded = profiler.record(*command, prefix=without_call(call, errno.ENOSYS))
        assert f"{call} is refused" in recorded.stderr


def test_no_temporary_folder():
    read_only = [f"--bind -o ro {folder} {folder}" for folder in ("/tmp", "/var/tmp")]
    prefix = ("env", "-u", "TMPDIR", *after_mounting(*read_only))
    assert "TMPDIR" in findings("temporary", prefix=prefix, status=3)["temporary"]["cure"]
