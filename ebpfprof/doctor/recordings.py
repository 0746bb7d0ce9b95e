"""Checks that record a test process, and compare the profile with its known behaviour."""

import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ebpfprof.capture.options import PERF_EVENTS, CaptureOptions
from ebpfprof.capture.targets import RunningProcesses
from ebpfprof.doctor.checks import CheckFailedError
from ebpfprof.errors import ProfilerError
from ebpfprof.linux import procfs
from ebpfprof.pipeline.mode import Mode
from ebpfprof.pipeline.options import UnwindOptions
from ebpfprof.profile.model import Profile, Sample
from ebpfprof.session.recording import RecordingSession
from ebpfprof.unwind.outcome import ADVICE, Outcome

_FREQUENCY = 499
_TIMEOUT_S = 60
_WAIT_S = 0.05
_REINSTALL = "reinstall ebpfprof; if that does not help, report it with this output"


# The test process is written in Python, since the host may have no compiler. Every C library has
# these functions. The frames of libffi and the interpreter are between _OUTER and _INNER.
_OUTER, _INNER = "bsearch", "lfind"
_COUNTED, _CALLS = "getppid", 7
# Its tasks: to use CPU time in _INNER, to call _COUNTED _CALLS times, and to go on waiting.
_SPIN, _CALL, _WAIT = b"s", b"c", b""

_PROGRAM = f"""
import ctypes, os, time
libc, size = ctypes.CDLL(None), ctypes.c_size_t

@ctypes.CFUNCTYPE(ctypes.c_int)
def compare():
    os.write(1, b"!")
    task = os.read(0, 1)
    end = time.process_time() + 0.1
    while task == {_SPIN!r} and time.process_time() < end:  # labs(1) never means "equal"
        libc.{_INNER}(size(1), size(1), ctypes.byref(size(1 << 20)), size(0), libc.labs)
    for _ in range({_CALLS} * (task == {_CALL!r})):
        libc.{_COUNTED}()
    os._exit(0)

libc.{_OUTER}(size(1), size(1), size(1), size(0), compare)
"""


@contextmanager
def _start_child() -> Iterator["subprocess.Popen[bytes]"]:
    """The child waits in `_OUTER` for one task, or for EOF, and then exits."""
    command, pipe = [sys.executable, "-I", "-S", "-c", _PROGRAM], subprocess.PIPE
    with subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe) as child:
        assert child.stdout is not None
        if not child.stdout.read(1):
            last_line = child.communicate()[1].decode(errors="backslashreplace").splitlines()[-1:]
            raise CheckFailedError(
                f"the child to be profiled did not start ({''.join(last_line) or 'no message'})",
                "allow ctypes callbacks, or try: ebpfprof -- ls -R /usr",
                cost="it is not known whether this works",
            )
        yield child


def sample() -> str:
    profile = _record(CaptureOptions(), _SPIN)
    inside = [each for each in profile.samples if _INNER in _names(each)]
    if not profile.samples:
        raise CheckFailedError(
            "a busy child gave no sample", "use a kernel with high-resolution timers"
        )
    if not inside:
        raise CheckFailedError(
            f"no stack of the child contains {_INNER}, where it was busy", _REINSTALL
        )
    outcomes = Counter(_outcome(each) for each in inside for _ in range(each.taken))
    complete_samples = [each for each in inside if _outcome(each) is Outcome.COMPLETE]
    if any(_OUTER not in _names(each)[_names(each).index(_INNER) :] for each in complete_samples):
        raise CheckFailedError(f"a stack of the child lacks {_OUTER}, which it was in", _REINSTALL)
    complete = outcomes.pop(Outcome.COMPLETE, 0)
    if outcomes.total() * 10 > complete:
        [(reason, count)] = outcomes.most_common(1)
        raise CheckFailedError(
            f"{count} of the child's {complete + outcomes.total()} stacks end with {reason}",
            ADVICE[reason],
            cost="stacks may be incomplete",
        )
    return f"{complete} complete stacks of a test process contain {_OUTER} and {_INNER}"


def waits() -> str:
    profile = _record(CaptureOptions(mode="offcpu"), _WAIT, _WAIT_S)
    if not any(_OUTER in _names(each) for each in profile.samples):
        raise CheckFailedError(
            "the stack of a sleeping child could not be read",
            "grant CAP_SYS_PTRACE, and keep the sysctl kernel.yama.ptrace_scope below 3",
        )
    return f"a sleeping child was found waiting in {_OUTER}"


def uprobes() -> str:
    from ebpfprof.modes.trace.calls import CallFilters  # noqa: PLC0415
    from ebpfprof.modes.trace.mode import TraceMode  # noqa: PLC0415 - only this check needs these
    from ebpfprof.uprobes.planning import calls, patterns  # noqa: PLC0415

    planner = calls.CallPlanner(
        calls.TraceSelection([patterns.parse_pattern(f"c:{_COUNTED}")]), lambda _: None
    )
    trace = TraceMode(planner, CallFilters(), None)
    try:
        profile = _record(CaptureOptions(mode="trace"), _CALL, mode=trace)
    except ProfilerError as error:
        failure = CheckFailedError.from_message(error)
        if "sudo" in failure.cure:
            failure.cure += ", or grant CAP_SYS_ADMIN"
        raise failure from None
    for traced in planner.traced:
        if traced.refusal:
            raise CheckFailedError(
                f"the C library's {_COUNTED} cannot be probed ({traced.refusal})",
                "trace your own functions; trace --list shows which can be traced",
                cost="--mode heap, and tracing that library, may not work",
            )
    if (counted := sum(each.values[0] for each in profile.samples)) != _CALLS:
        raise CheckFailedError(f"probes counted {counted} of a child's {_CALLS} calls", _REINSTALL)
    return f"probes counted a child's {_CALLS} calls of {_COUNTED}"


def counters() -> str:
    cure = "give the virtual machine a PMU, or keep to the default --event cpu-clock"
    try:
        profile = _record(CaptureOptions(PERF_EVENTS["cycles"]), _SPIN)
    except ProfilerError as error:
        raise CheckFailedError(CheckFailedError.from_message(error).cause, cure) from None
    if not profile.samples:
        raise CheckFailedError("the counter for cycles opens, but gives no sample", cure)
    return f"the counter for cycles gave {sum(each.taken for each in profile.samples)} samples"


def _record(
    options: CaptureOptions, task: bytes, seconds: float = _TIMEOUT_S, mode: Mode | None = None
) -> Profile:
    frequency = min(_FREQUENCY, procfs.kernel_setting("perf_event_max_sample_rate"))
    options, unwind = options._replace(frequency=frequency), UnwindOptions(with_lines=False)
    with (
        _start_child() as child,
        closing(RunningProcesses([child.pid])) as target,
        RecordingSession(target, options, unwind, mode) as session,
    ):
        session.start()
        assert child.stdin is not None
        child.stdin.write(task)
        result = session.run(seconds).result
    assert result is not None
    return result.profile


def _names(sample: Sample) -> list[str]:
    return [location.function.name for location in sample.stack]


def _outcome(sample: Sample) -> Outcome:
    return Outcome(str(dict(sample.labels)["unwind"]))
