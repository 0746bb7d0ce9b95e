import time

from ebpfprof.session.poll_interval import PollInterval


def sleeps(pace, reads, is_calm=True, is_learning=False):
    for _ in range(reads):
        pace.after_read(is_calm, is_learning)
        yield pace.sleep_s


def test_only_a_calm_target_is_read_seldom(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    pace = PollInterval(may_doze=True)
    assert max(sleeps(pace, 50, is_calm=False)) == 0.2
    assert max(sleeps(pace, 50)) == 1
    assert list(sleeps(pace, 1, is_calm=False)) == [0.2]
    assert list(sleeps(pace, 1, is_learning=True)) == [0.025]
    monkeypatch.setattr(time, "monotonic", lambda: 20)
    assert max(sleeps(pace, 50, is_learning=True)) == 0.1
    pace.unsettle()
    assert list(sleeps(pace, 1, is_learning=True)) == [0.025]
    assert max(sleeps(PollInterval(may_doze=False), 50)) == 0.2


def test_a_doze_ends_at_news_or_a_descriptor():
    pace = PollInterval(may_doze=True)
    assert max(sleeps(pace, 50)) == 1

    def slept(at_most_s, news=(), ready=()):
        naps = []
        found = pace.sleep(
            at_most_s, lambda nap: naps.append(nap) or ready, lambda: len(naps) in news
        )
        assert max(naps) <= 0.2
        return round(sum(naps), 3), found

    assert slept(60) == (1, set())
    assert slept(0.5) == (0.5, set())
    assert slept(0) == (0, set())
    assert slept(60, news=[2]) == (0.4, set())
    assert slept(60, ready=[(7, 1)]) == (0.2, {7})
