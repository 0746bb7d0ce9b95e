"""A roll-up has a finished segment's samples with its windows summed. Queries can do without."""

from collections.abc import Iterable, Iterator

from ebpfprof.store import atomic, batches, rows
from ebpfprof.store.batches import Batch, Times
from ebpfprof.store.layout import Segment

_MAX_ROWS_IN_MEMORY = 34_000


def roll_up(segment: Segment, folder: str) -> None:
    with open(segment.path(folder), "rb") as file:
        atomic.write(segment.rollup_path(folder), _packed(_summed(batches.read(file))))


def _summed(windows: Iterable[Batch]) -> Iterator[Batch]:
    sums, definitions, times = rows.Sums(), bytearray(), None
    for window in windows:
        sums.add(window.rows)
        definitions += window.definitions
        times = window.times.joined(times)
        if len(sums) >= _MAX_ROWS_IN_MEMORY:
            yield Batch(times, bytes(definitions), sums.take())
            definitions, times = bytearray(), None
    if times:
        yield Batch(times, bytes(definitions), sums.take())


def _packed(summed: Iterable[Batch]) -> Iterator[bytes]:
    earlier: Times | None = None
    for batch in summed:
        yield batches.pack(batch, earlier)
        earlier = batch.times.joined(earlier)
        del batch  # or it would be held while the next is summed
