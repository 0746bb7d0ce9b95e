import time

from ebpfprof.capture.pace import Pace


def sleeps(pace, reads, is_calm=True, is_learning=False):
    for _ in range(reads):
        pace.after_read(is_calm, is_learning)
        yield pace.sleep_s


def test_only_a_calm_target_is_read_seldom(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    pace = Pace(may_doze=True)
    assert max(sleeps(pace, 50, is_calm=False)) == 0.2
    assert not pace.is_dozing
    assert max(sleeps(pace, 50)) == 1
    assert pace.is_dozing
    assert list(sleeps(pace, 1, is_calm=False)) == [0.2]
    assert list(sleeps(pace, 1, is_learning=True)) == [0.025]
    monkeypatch.setattr(time, "monotonic", lambda: 20)
    assert max(sleeps(pace, 50, is_learning=True)) == 0.1
    pace.unsettle()
    assert list(sleeps(pace, 1, is_learning=True)) == [0.025]
    assert max(sleeps(Pace(may_doze=False), 50)) == 0.2
