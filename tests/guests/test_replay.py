"""A capture made on one CPU gives the same profile on another."""

from collections import Counter

from guests.visit import REPLAYED_GUEST


def contents(recorded):
    return Counter(
        (
            stack.user + stack.kernel,
            tuple((recorded.file_of(at), at.address) for at in stack.locations),
            (stack.samples, stack.weight),
            frozenset(stack.labels.items()),
        )
        for stack in recorded.stacks
    )


def test_guests_capture_replays_on_the_host(visit):
    live = visit(REPLAYED_GUEST).recording("libbpf")
    assert live.samples() > 500
    assert contents(visit(REPLAYED_GUEST).replayed("libbpf")) == contents(live)
