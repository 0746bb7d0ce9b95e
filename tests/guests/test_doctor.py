"""`ebpfprof doctor` under the kernel settings of programs/doctor.sh."""

import json

from guests.visit import DOCTORED_GUEST


def findings(visit, name):
    document = json.loads(visit(DOCTORED_GUEST).read(f"{name}.json"))
    assert document["exit_status"] == 1
    return {finding["check"]: finding for finding in document["findings"]}


def test_strict_sysctls_are_named_and_their_cures_work(visit):
    before, after = findings(visit, "paranoid"), findings(visit, "lockdown")
    assert before["perf-events"]["verdict"] == "fatal"
    assert "kernel.perf_event_paranoid=2" in before["perf-events"]["cure"]
    assert before["kernel-symbols"]["verdict"] == "limited"
    assert "kernel.kptr_restrict=1" in before["kernel-symbols"]["cure"]
    assert after["perf-events"]["verdict"] == after["kernel-symbols"]["verdict"] == "ok"


def test_lockdown_is_found_by_trying(visit):
    found = findings(visit, "lockdown")
    assert [name for name in found if found[name]["verdict"] == "fatal"] == ["lockdown"]
    assert "lockdown=integrity" in found["lockdown"]["cure"]
