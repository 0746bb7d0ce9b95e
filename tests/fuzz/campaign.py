"""Runs one target's inputs in a child process, with limits on CPU time and memory."""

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
_PARSE_BUDGET_SECONDS = 0.3  # the product's limit is above ours, so its clock is made to run fast
_SPARE_DESCRIPTORS = 8  # that a library may open once


class TooSlow(BaseException):
    """Not an Exception, so that the product's handlers do not catch it."""


@dataclass
class Findings:
    inputs: int = 0
    deep: int = 0  # inputs whose outcome contains the evidence of depth
    faults: dict = field(default_factory=dict)  # the first seed and its report, by cause
    slowest: tuple = (0, 0)  # seconds, seed
    peak_bytes: int = 0


def campaign(target, evidence, seeds, seconds=None):
    """Calls `target` with a random generator for each seed. It returns the outcome."""
    current_seed = memoryview(mmap.mmap(-1, 8)).cast("q")  # survives if the child is killed
    reading, writing = os.pipe()
    sys.stdout.flush()
    child = os.fork()
    if not child:
        try:
            with open(writing, "wb") as pipe:
                pickle.dump(_run(target, evidence, seeds, seconds or math.inf, current_seed), pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        result = pipe.read()
    _, status, usage = os.wait4(child, 0)
    if result:
        findings = pickle.loads(result)
    else:
        cause = signal.Signals(os.WTERMSIG(status)).name if status else "an error in the fuzzer"
        findings = Findings(
            current_seed[0] + 1 - seeds.start, faults={"": (current_seed[0], f"Died of {cause}")}
        )
    findings.peak_bytes = usage.ru_maxrss << 10
    return findings


def _run(target, evidence, seeds, seconds, current_seed):
    _set_limits()
    findings, descriptors = Findings(), _open_descriptors()
    for seed in seeds:
        current_seed[0], started = seed, time.process_time()
        if started > seconds:
            break
        _set_timers(MAX_CPU_SECONDS)
        try:
            findings.deep += evidence in str(target(random.Random(seed)))
        except (Exception, TooSlow) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            report = "".join(traceback.format_exception(error, limit=-4))
            findings.faults.setdefault((type(error), frame.filename, frame.name), (seed, report))
        findings.inputs += 1
        findings.slowest = max(findings.slowest, (time.process_time() - started, seed))
    _set_timers(0)
    gc.collect()
    if not findings.faults and _open_descriptors() > descriptors + _SPARE_DESCRIPTORS:
        findings.faults["leak"] = seeds.start, "From this seed on, descriptors were left open"
    return findings


def _set_limits():
    resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, _interrupt)
    speed_up = parse_budget.MAX_CPU_SECONDS / _PARSE_BUDGET_SECONDS
    os.times = lambda: os.times_result((0, 0, speed_up * time.process_time(), 0, 0))
    # `entries.command` reads the product's output back from descriptor 1.
    output = os.memfd_create("output")
    os.dup2(output, 1)
    os.dup2(output, 2)


def _interrupt(number, frame):
    raise TooSlow(f"one input takes over {MAX_CPU_SECONDS} s")


def _set_timers(seconds):
    """The first timer gives a traceback. Compiled code runs no handler, so the second kills."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_VIRTUAL, 2 * seconds)


def _open_descriptors():
    return len(os.listdir("/proc/self/fd"))
