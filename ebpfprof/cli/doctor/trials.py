"""Real recordings of a child, held against what it is known to do."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from ebpfprof.capture.options import PERF_EVENTS, CaptureOptions
from ebpfprof.capture.targets import RunningProcesses
from ebpfprof.cli.doctor.checks import TroubleError
from ebpfprof.cli.doctor.patient import CALLS, COUNTED, INNER, OUTER, Patient, new_patient
from ebpfprof.errors import ProfilerError
from ebpfprof.linux import procfs
from ebpfprof.pipeline.mode import Mode
from ebpfprof.pipeline.options import UnwindOptions
from ebpfprof.profile.model import Profile, Sample
from ebpfprof.session.recording import Session
from ebpfprof.unwind.outcome import ADVICE, Outcome

if TYPE_CHECKING:
    from ebpfprof.uprobes.planning.calls import CallPlanner

_HERTZ = 499
_PATIENCE_S = 60
_WAIT_S = 0.05
_REINSTALL = "reinstall ebpfprof; if that does not help, report it with this output"


def sample() -> str:
    profile = _record(CaptureOptions(), Patient.spin)
    inside = [each for each in profile.samples if INNER in _names(each)]
    if not profile.samples:
        raise TroubleError(
            "a busy child gave no sample", "use a kernel with high-resolution timers"
        )
    if not inside:
        raise TroubleError(f"no stack of the child holds {INNER}, where it spun", _REINSTALL)
    outcomes = Counter(_outcome(each) for each in inside for _ in range(each.taken))
    whole = [each for each in inside if _outcome(each) is Outcome.COMPLETE]
    if any(OUTER not in _names(each)[_names(each).index(INNER) :] for each in whole):
        raise TroubleError(f"a stack of the child lacks {OUTER}, which it was in", _REINSTALL)
    complete = outcomes.pop(Outcome.COMPLETE, 0)
    if outcomes.total() * 10 > complete:
        [(reason, count)] = outcomes.most_common(1)
        raise TroubleError(
            f"{count} of the child's {complete + outcomes.total()} stacks end with {reason}",
            ADVICE[reason],
            cost="stacks may be incomplete",
        )
    return f"{complete} whole stacks of a child run through {OUTER} to {INNER}, as they should"


def waits() -> str:
    profile = _record(CaptureOptions(mode="offcpu"), lambda _: None, _WAIT_S)
    if not any(OUTER in _names(each) for each in profile.samples):
        raise TroubleError(
            "the stack of a sleeping child could not be read",
            "grant CAP_SYS_PTRACE, and keep the sysctl kernel.yama.ptrace_scope below 3",
        )
    return f"a sleeping child was found waiting in {OUTER}"


def uprobes() -> str:
    from ebpfprof.modes.trace.mode import Trace  # noqa: PLC0415 - only this check needs these
    from ebpfprof.modes.trace.results import Filters  # noqa: PLC0415
    from ebpfprof.uprobes.planning import calls, patterns  # noqa: PLC0415

    planner = calls.CallPlanner(calls.Selection([patterns.parse(f"c:{COUNTED}")]), lambda _: None)
    trace = Trace(planner.tables, Filters(), None)
    try:
        profile = _record(CaptureOptions(mode="trace"), Patient.call, mode=trace, planner=planner)
    except ProfilerError as error:
        trouble = TroubleError.of(error)
        if "sudo" in trouble.cure:
            trouble.cure += ", or grant CAP_SYS_ADMIN"
        raise trouble from None
    for traced in planner.traced:
        if traced.refusal:
            raise TroubleError(
                f"the C library's {COUNTED} takes no probe ({traced.refusal})",
                "trace your own functions; trace --list tells which of them can be",
                cost="--mode heap, and tracing that library, may not work",
            )
    if (counted := sum(each.values[0] for each in profile.samples)) != CALLS:
        raise TroubleError(f"probes counted {counted} of a child's {CALLS} calls", _REINSTALL)
    return f"probes counted a child's {CALLS} calls of {COUNTED}"


def counters() -> str:
    cure = "give the virtual machine a PMU, or keep to the default --event cpu-clock"
    try:
        profile = _record(CaptureOptions(PERF_EVENTS["cycles"]), Patient.spin)
    except ProfilerError as error:
        raise TroubleError(TroubleError.of(error).cause, cure) from None
    if not profile.samples:
        raise TroubleError("the counter for cycles opens, but gives no sample", cure)
    return f"the counter for cycles gave {sum(each.taken for each in profile.samples)} samples"


def _record(
    options: CaptureOptions,
    task: Callable[[Patient], None],
    seconds: float = _PATIENCE_S,
    mode: Mode | None = None,
    planner: "CallPlanner | None" = None,
) -> Profile:
    hertz = min(_HERTZ, procfs.kernel_setting("perf_event_max_sample_rate"))
    options, unwind = options._replace(frequency=hertz), UnwindOptions(with_lines=False)
    with (
        new_patient() as patient,
        closing(RunningProcesses([patient.pid])) as target,
        Session(target, options, unwind, mode, planner) as session,
    ):
        session.start()
        task(patient)
        result = session.run(seconds).result
    assert result is not None
    return result.profile


def _names(sample: Sample) -> list[str]:
    return [location.function.name for location in sample.stack]


def _outcome(sample: Sample) -> Outcome:
    return Outcome(str(dict(sample.labels)["unwind"]))
