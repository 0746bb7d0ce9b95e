"""Hand-made windows, and stores of them."""

import os

from ebpfprof.profile.model import Function, Location, Mapping, Profile, Sample, ValueType
from ebpfprof.store.reader import StoreSource
from ebpfprof.store.window import ProfileWindow, WindowSelection
from ebpfprof.store.writer import Retention, StoreWriter

SECOND = 10**9
HOUR = 3600
DAY = 24 * HOUR
NOON = 1_767_268_800  # 2026-01-01T12:00:00Z
AMPLE = Retention(30 * DAY, 1 << 30)
TYPES = (ValueType("samples", "count"), ValueType("cpu", "nanoseconds"))
PROGRAM = Mapping("/usr/bin/program", 0x1000, 0x9000, 0, "ab12", is_linked=True)


def location(name):
    return Location(Function(name, name, "program.c", 1), PROGRAM, 0x1000 + len(name), 7)


def sample(stack, seconds, service="web", **labels):
    """The stack is folded, root first."""
    frames = [location(name) for name in reversed(stack.split(";"))]
    return Sample(frames, (1, round(seconds * SECOND)), (("service", service), *labels.items()))


def window(start_s, *samples, kind="cpu"):
    samples = list(samples or [sample("main;work", 1)])
    profile = Profile(TYPES, 1, TYPES[1], 1000, start_s * SECOND, 10 * SECOND, [PROGRAM], samples)
    return ProfileWindow(os.urandom(16).hex(), kind, {"host": "alpha"}, profile)


def store(folder, windows, retention=AMPLE):
    writer = StoreWriter(str(folder), retention)
    for each in windows:
        writer.submit(each)
        writer.flush()
    writer.close()
    return writer.counts()


def selection(since_s=0, until_s=1 << 33, *matchers, kind="cpu"):
    return WindowSelection(kind, since_s * SECOND, until_s * SECOND, matchers)


def seconds_by_stack(profile):
    seconds = {}
    for each in profile.samples:
        stack = ";".join(frame.function.name for frame in reversed(each.stack))
        seconds[stack] = seconds.get(stack, 0) + each.values[profile.default_type] / SECOND
    return seconds


def stored(folder, *bounds, **options):
    return seconds_by_stack(StoreSource(str(folder)).merged(selection(*bounds, **options)))
