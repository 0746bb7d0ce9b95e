import time

from ebpfprof.session.poll_interval import PollInterval


def sleeps(interval, reads, is_idle=True, has_read_memory=False):
    for _ in range(reads):
        interval.after_read(is_idle, has_read_memory)
        yield interval.sleep_s


def test_only_an_idle_target_is_read_seldom(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    interval = PollInterval(may_idle=True)
    assert max(sleeps(interval, 50, is_idle=False)) == 0.2
    assert max(sleeps(interval, 50)) == 1
    assert list(sleeps(interval, 1, is_idle=False)) == [0.2]
    assert list(sleeps(interval, 1, has_read_memory=True)) == [0.025]
    monkeypatch.setattr(time, "monotonic", lambda: 20)
    assert max(sleeps(interval, 50, has_read_memory=True)) == 0.1
    interval.restart_warm_up()
    assert list(sleeps(interval, 1, has_read_memory=True)) == [0.025]
    assert max(sleeps(PollInterval(may_idle=False), 50)) == 0.2


def test_a_long_sleep_ends_at_a_sideband_record_or_a_ready_descriptor():
    interval = PollInterval(may_idle=True)
    assert max(sleeps(interval, 50)) == 1

    def slept(at_most_s, records=(), ready=()):
        waits = []
        found = interval.sleep(
            at_most_s, lambda wait: waits.append(wait) or ready, lambda: len(waits) in records
        )
        assert max(waits) <= 0.2
        return round(sum(waits), 3), found

    assert slept(60) == (1, set())
    assert slept(0.5) == (0.5, set())
    assert slept(0) == (0, set())
    assert slept(60, records=[2]) == (0.4, set())
    assert slept(60, ready=[(7, 1)]) == (0.2, {7})
