"""The mode `heap`, on probe events in any order, as losses and damaged captures produce them."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import ProbeEvent
from ebpfprof.modes.heap.mode import HeapMode
from ebpfprof.uprobes import specs

from support.synthetic import weights_by_details

PAGE = 4096


def by_state(events):
    heap = HeapMode(CaptureOptions(mode="heap", sample_bytes=1))
    for time, (kind, detail, value, token) in enumerate(events):
        heap.on_probe_event(ProbeEvent(time, 1, 1, kind, detail, value, token))
    heap.flush(0, 1)
    rows = [(state, size) for (_, _, state), size in weights_by_details(heap)]
    assert all(size >= 0 for _, size in rows)
    return sum((Counter({state: size}) for state, size in rows), Counter())


def allocated_and_held(events):
    sizes = by_state(events)
    return sizes.total(), sizes["held"]


def test_a_block_that_cannot_be_followed_is_set_apart():
    allocation = (specs.EVENT_ALLOC, 0, 10, 10)
    events = [
        allocation,
        (specs.EVENT_ALLOC_ABANDONED, 0, 0, 0),
        allocation,
        (specs.EVENT_ALLOC_RETURN, 0, PAGE, 0),
    ]
    assert by_state(events) == {"not-followed": 20}


def test_only_blocks_from_before_a_loss_are_set_apart():
    before = [(specs.EVENT_ALLOC, 0, 10, 10), (specs.EVENT_ALLOC_RETURN, 1, PAGE, 0)]
    after = [(specs.EVENT_ALLOC, 0, 20, 20), (specs.EVENT_ALLOC_RETURN, 1, 2 * PAGE, 0)]
    loss = (specs.EVENT_FREES_MISSED, 0, 1, 0)
    assert by_state([*before, *after, loss]) == {"free-may-be-missed": 10, "held": 20}


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 20), st.integers(1, 8)), max_size=30))
def test_mappings_against_a_set_of_pages(steps):
    events, pages, total = [], set(), 0
    for maps, first, count in steps:
        start, size, span = first * PAGE, count * PAGE, set(range(first, first + count))
        if maps:
            events.append((specs.EVENT_ALLOC, specs.ALLOC_IS_MAPPING, size, size))
            events.append((specs.EVENT_ALLOC_RETURN, 1, start, 0))
            pages, total = pages | span, total + size
        else:
            events.append((specs.EVENT_UNMAP, 0, start, size - 1))
            pages -= span
    assert allocated_and_held(events) == (total, len(pages) * PAGE)


NUMBERS = st.sampled_from([0, 1, 100, PAGE, 3 * PAGE, -1, 1 << 43, (1 << 63) - 1, -1 << 63])


@given(st.lists(st.tuples(st.integers(3, 10), st.integers(0, 7), NUMBERS, NUMBERS), max_size=40))
def test_no_events_count_more_than_was_allocated(events):
    allocated, held = allocated_and_held(events)
    allocation = sum(max(token, 0) for kind, _, _, token in events if kind == specs.EVENT_ALLOC)
    assert 0 <= held <= allocated <= allocation


def test_sums_stay_within_a_machine_word():
    block = [(specs.EVENT_ALLOC, 0, 1, (1 << 44) - 1), (specs.EVENT_ALLOC_RETURN, 1, PAGE, 0)]
    assert allocated_and_held(block * 20) == (20 * ((1 << 44) - 1), (1 << 44) - 1)
