"""`--all`, `--cgroup` and kernel settings, where every process is the test's own."""

import json
from collections import Counter

import pytest
from guests.boot import labelled
from guests.cases import BUILDS, assert_chain, expected_chain
from guests.machines import each_guest_with

every_guest = each_guest_with("raw")


def assert_sampled(guest, recorded, name):
    chain = expected_chain(BUILDS[guest]["libbpf"][0], "chain")
    return assert_chain(labelled(recorded, "comm", name), chain)


@every_guest
def test_kernel_threads_are_sampled_and_the_idle_task_is_not(boot, guest):
    recorded = boot(guest).replayed("raw")
    in_threads = [stack for stack in recorded.stacks if "kthread" in stack.kernel]
    assert {(s.user, s.labels["unwind"]) for s in in_threads} == {((), "kernel-only")}
    assert not any("executable" in stack.labels for stack in in_threads)
    assert all(stack.labels["pid"] and "do_idle" not in stack.kernel for stack in recorded.stacks)


@every_guest
def test_a_cpu_that_comes_back_online_is_sampled(boot, guest):
    assert_sampled(guest, boot(guest).replayed("raw"), "on-cpu1")


@every_guest
def test_labels_of_a_service(boot, guest):
    stacks = assert_sampled(guest, boot(guest).replayed("raw"), "in-service")
    assert {(s.labels["cgroup"], s.labels["systemd_unit"]) for s in stacks} == {
        ("/system.slice/busy.service", "busy.service")
    }


@every_guest
def test_modules_have_names(boot, guest):
    recorded = labelled(boot(guest).replayed("raw"), "comm", "reads-share")
    assert any("p9_client_rpc" in stack.kernel for stack in recorded.stacks)
    strings, functions = recorded.strings, recorded.message.function
    files = {strings[function.name]: strings[function.filename] for function in functions}
    assert (files["p9_client_rpc"], files["do_sys_openat2"]) == ("[9pnet]", "")


@each_guest_with("confined")
@pytest.mark.parametrize("target", ["namespace", "cgroup"])
def test_outsiders_are_dropped_in_the_kernel(boot, guest, target):
    recorded = boot(guest).replayed(target)
    assert_sampled(guest, recorded, "insider")
    assert_sampled(guest, recorded, "nested")
    assert len(boot(guest).read("outsider.out").splitlines()) > 5, "it was busy"

    names = Counter(stack.labels["comm"] for stack in recorded.stacks)
    assert set(names) <= {"insider", "nested", "sh", "sleep", "unshare", "ebpfprof"}
    assert recorded.stats["samples_taken"] == recorded.samples(), "BPF took no others"


@each_guest_with("doctor")
@pytest.mark.parametrize(
    ("check", "verdict", "cure"),
    [
        ("perf-events", "fatal", "kernel.perf_event_paranoid=2"),
        ("lockdown", "fatal", "lockdown=integrity"),
        ("kernel-symbols", "limited", "kernel.kptr_restrict=1"),
    ],
)
def test_doctor_detects_strict_settings(boot, guest, check, verdict, cure):
    document = json.loads(boot(guest).read("doctor.json"))
    [finding] = [each for each in document["findings"] if each["check"] == check]
    assert (document["exit_status"], finding["verdict"]) == (1, verdict)
    assert cure in finding["cure"]
