"""Runs one target's inputs in a child, under caps on CPU time and memory."""

import gc
import math
import mmap
import os
import pickle
import random
import resource
import signal
import sys
import time
import traceback
from dataclasses import dataclass, field

from ebpfprof.binary import parse_budget

MAX_CPU_SECONDS = 10  # for one input
MAX_BYTES = 1 << 30  # of address space
_NAMING_SECONDS = 0.3  # the product's limit is above ours, so its clock is made to run fast
_SPARE_DESCRIPTORS = 8  # that a library may open once


class TooSlow(BaseException):
    """No handler of the product's is to catch it."""


@dataclass
class Findings:
    inputs: int = 0
    deep: int = 0  # those whose outcome has the sign
    faults: dict = field(default_factory=dict)  # the first seed and its report, by kind
    slowest: tuple = (0, 0)  # seconds, seed
    peak_bytes: int = 0


def campaign(attempt, sign, seeds, seconds=None):
    """`attempt` takes a random generator, and returns its outcome."""
    at_hand = memoryview(mmap.mmap(-1, 8)).cast("q")  # outlives a child that is killed
    reading, writing = os.pipe()
    sys.stdout.flush()
    child = os.fork()
    if not child:
        try:
            with open(writing, "wb") as pipe:
                pickle.dump(_run(attempt, sign, seeds, seconds or math.inf, at_hand), pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    _, status, usage = os.wait4(child, 0)
    if answer:
        found = pickle.loads(answer)
    else:
        cause = signal.Signals(os.WTERMSIG(status)).name if status else "an error of the driver's"
        found = Findings(
            at_hand[0] + 1 - seeds.start, faults={"": (at_hand[0], f"Died of {cause}")}
        )
    found.peak_bytes = usage.ru_maxrss << 10
    return found


def _run(attempt, sign, seeds, seconds, at_hand):
    _confine()
    found, descriptors = Findings(), _open_descriptors()
    for seed in seeds:
        at_hand[0], started = seed, time.process_time()
        if started > seconds:
            break
        _set_timers(MAX_CPU_SECONDS)
        try:
            found.deep += sign in str(attempt(random.Random(seed)))
        except (Exception, TooSlow) as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            report = "".join(traceback.format_exception(error, limit=-4))
            found.faults.setdefault((type(error), place.filename, place.name), (seed, report))
        found.inputs += 1
        found.slowest = max(found.slowest, (time.process_time() - started, seed))
    _set_timers(0)
    gc.collect()
    if not found.faults and _open_descriptors() > descriptors + _SPARE_DESCRIPTORS:
        found.faults["leak"] = seeds.start, "From this seed on, descriptors were left open"
    return found


def _confine():
    resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, _interrupt)
    haste = parse_budget.MAX_CPU_SECONDS / _NAMING_SECONDS
    parse_budget.process_time = lambda: haste * time.process_time()
    # What the product says goes where `entries.command` can read it.
    said = os.memfd_create("said")
    os.dup2(said, 1)
    os.dup2(said, 2)


def _interrupt(number, frame):
    raise TooSlow(f"one input takes over {MAX_CPU_SECONDS} s")


def _set_timers(seconds):
    """The first gives a traceback. Compiled code runs no handler, so the second kills."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_VIRTUAL, 2 * seconds)


def _open_descriptors():
    return len(os.listdir("/proc/self/fd"))
