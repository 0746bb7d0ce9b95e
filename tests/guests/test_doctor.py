"""`ebpfprof doctor` under the kernel settings of programs/doctor.sh."""

import json

import pytest
from guests.visit import DOCTORED_GUEST


@pytest.mark.parametrize(
    ("check", "verdict", "cure"),
    [
        ("perf-events", "fatal", "kernel.perf_event_paranoid=2"),
        ("lockdown", "fatal", "lockdown=integrity"),
        ("kernel-symbols", "limited", "kernel.kptr_restrict=1"),
    ],
)
def test_strict_settings_are_found_by_trying(visit, check, verdict, cure):
    document = json.loads(visit(DOCTORED_GUEST).read("doctor.json"))
    [finding] = [each for each in document["findings"] if each["check"] == check]
    assert (document["exit_status"], finding["verdict"]) == (1, verdict)
    assert cure in finding["cure"]
