"""Windows to push, made by hand."""

import functools
import os
import time

from ebpfprof.profile.model import Function, Location, Mapping, Profile, Sample, ValueType
from ebpfprof.store.window import ProfileWindow

PERIOD_NS = 52_631_578
PROGRAM = Mapping("/usr/bin/program", 0x1000, 0x9000, 0, "b1d0")
_CPU, _OFF_CPU = ValueType("cpu", "nanoseconds"), ValueType("off_cpu", "nanoseconds")


@functools.cache
def frame(name):
    return Location(Function(name, name, "program.c", 1), PROGRAM, 0x1000 + len(name), 7)


def sample(*stack, count=1, service="web", **labels):
    """The stack is leaf first, of names or locations."""
    locations = [frame(item) if isinstance(item, str) else item for item in stack]
    return Sample(locations, (count, count * PERIOD_NS), (("service", service), *labels.items()))


def window(*samples, kind="cpu", age_s=0, **labels):
    types = (ValueType("samples", "count"), _CPU) if kind == "cpu" else (_OFF_CPU,)
    profile = Profile(
        sample_types=types,
        default_type=len(types) - 1,
        period_type=types[-1],
        period=PERIOD_NS if kind == "cpu" else 1,
        time_ns=time.time_ns() - age_s * 10**9,
        duration_ns=10**10,
        mappings=[PROGRAM],
        samples=[Sample(s.stack, s.values[-len(types) :], s.labels) for s in samples],
    )
    return ProfileWindow(os.urandom(16).hex(), kind, {"host": "node1", **labels}, profile)


def named(name):
    """A window that makes one batch, and is identified by its leaf."""
    return window(sample(name, "main"))
