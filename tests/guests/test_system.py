"""`--all` and `--cgroup`, where every process is the test's own."""

from collections import Counter

import pytest
from guests.builds import BUILDS
from guests.chains import true_chain
from guests.machines import MACHINES
from guests.test_stacks import assert_chain
from guests.visit import CONFINED_GUESTS, labelled

every_guest = pytest.mark.parametrize("guest", MACHINES)


def assert_spun(guest, recorded, name):
    chain = true_chain(BUILDS[guest]["libbpf"][0], "chain")
    return assert_chain(labelled(recorded, "comm", name), chain)


@every_guest
def test_kernel_threads_are_in_and_idle_is_out(visit, guest):
    recorded = visit(guest).replayed("raw")
    in_threads = [stack for stack in recorded.stacks if "kthread" in stack.kernel]
    assert {(s.user, s.labels["unwind"]) for s in in_threads} == {((), "kernel-only")}
    assert not any("executable" in stack.labels for stack in in_threads)
    assert all(stack.labels["pid"] and "do_idle" not in stack.kernel for stack in recorded.stacks)


@every_guest
def test_a_cpu_that_comes_back_is_sampled(visit, guest):
    assert_spun(guest, visit(guest).replayed("raw"), "on-cpu1")


@every_guest
def test_labels_of_a_service(visit, guest):
    stacks = assert_spun(guest, visit(guest).replayed("raw"), "in-service")
    assert {(s.labels["cgroup"], s.labels["systemd_unit"]) for s in stacks} == {
        ("/system.slice/busy.service", "busy.service")
    }


@every_guest
def test_modules_have_names(visit, guest):
    recorded = labelled(visit(guest).replayed("raw"), "comm", "reads-share")
    assert any("p9_client_rpc" in stack.kernel for stack in recorded.stacks)
    strings, functions = recorded.strings, recorded.message.function
    files = {strings[function.name]: strings[function.filename] for function in functions}
    assert (files["p9_client_rpc"], files["do_sys_openat2"]) == ("[9pnet]", "")


@pytest.mark.parametrize("guest", CONFINED_GUESTS)
@pytest.mark.parametrize("target", ["namespace", "cgroup"])
def test_outsiders_are_dropped_in_the_kernel(visit, guest, target):
    recorded = visit(guest).replayed(target)
    assert_spun(guest, recorded, "insider")
    assert_spun(guest, recorded, "nested")
    assert len(visit(guest).read("outsider.out").splitlines()) > 5, "it was busy"

    names = Counter(stack.labels["comm"] for stack in recorded.stacks)
    assert set(names) <= {"insider", "nested", "sh", "sleep", "unshare", "ebpfprof"}
    assert recorded.stats["samples_taken"] == recorded.samples(), "BPF took no others"
