"""The counts of losses, on their way through files and the store."""

import gzip
import time
from itertools import count
from types import SimpleNamespace

from ebpfprof.agent.status import ProfileSum
from ebpfprof.events import Exited, Sample, Thread
from ebpfprof.profile import pprof
from ebpfprof.profile.losses import Losses
from ebpfprof.profile.merge import merge
from ebpfprof.profile.readers.pprof_reader import decode
from ebpfprof.session.feeder import BatchFeeder
from ebpfprof.store.reader import StoreSource

from support.windows import HOUR, NOON, selection, store, stored, window

SOME = Losses(samples=1, events=20, records=300, throttles=4000)
TWICE = Losses(2, 40, 600, 8000)


def lossy_window(start_s):
    whole = window(start_s)
    return whole._replace(profile=whole.profile._replace(losses=SOME))


def test_a_file_keeps_them_and_a_merge_adds_them():
    profile = lossy_window(NOON).profile._replace(comments=("another",))
    read = decode(gzip.decompress(b"".join(pprof.encode(profile))))
    assert (read.losses, read.comments) == (SOME, ("another",))
    assert merge([read, read]).losses == TWICE


def test_a_window_adds_those_of_its_cuts():
    gathering = ProfileSum()
    for cut in (lossy_window(NOON), window(NOON), lossy_window(NOON)):
        gathering.add(cut.profile)
    assert gathering.profile().losses == TWICE


def test_the_store_gives_those_of_the_chosen_windows(tmp_path):
    store(
        tmp_path,
        [lossy_window(NOON), window(NOON + 10), lossy_window(NOON + 20), window(NOON + HOUR)],
    )
    assert list((tmp_path / "rollups" / "cpu").iterdir())
    source = StoreSource(str(tmp_path))
    assert source.merged(selection()).losses == TWICE
    assert source.merged(selection(NOON + 10)).losses == SOME
    assert source.merged(selection(NOON + 10, NOON + 20)).losses == Losses()
    assert stored(tmp_path) == {"main;work": 4}
    for segment in (tmp_path / "cpu").glob("2*"):
        assert decode(gzip.decompress(segment.read_bytes())).samples


def test_samples_that_are_given_up_keep_their_weight(monkeypatch):
    monkeypatch.setattr(time, "monotonic", count(step=2).__next__)
    thread = Thread(1, 1, "a", "a")
    parts = {"kernel_stack": bytes(8), "machine": 0, "registers": b"", "stack": []}
    events = [Sample(time=5, weight=7, thread=thread, **parts), Exited(6, 1, 1)]
    fed = []
    backlog = BatchFeeder(lambda: iter(events), fed.extend)
    assert backlog.finish(SimpleNamespace(take=lambda: True)) == 1
    assert (fed[0].lost, fed[0].weight, fed[0].thread, fed[1]) == (1, 7, thread, events[1])
