"""The summary that is printed when a recording ends."""

import os
from collections import Counter
from collections.abc import Iterator

from ebpfprof.arch.instructions import has_capstone
from ebpfprof.capture.metadata import CaptureMetadata, StopReason
from ebpfprof.modes.registry import MODES
from ebpfprof.pipeline.kernel_locations import UNNAMED_KERNEL
from ebpfprof.profile.model import KERNEL_PATH, Profile, label_runs
from ebpfprof.report.outcomes import UnwindOutcomes
from ebpfprof.report.summary import FunctionKey, program_weights, self_weights
from ebpfprof.report.unique_names import with_unique_names
from ebpfprof.session.statistics import NOT_CAPTURED_FRAME, loss_warnings
from ebpfprof.unwind.outcome import ADVICE, GAPS, Outcome

_BUSIEST = 5
_HOTTEST = 10
_COMMONEST = 3
_NAME_WIDTH = 56
_NOT_CAUSED_BY_A_FUNCTION = (Outcome.FILE_STALLED, Outcome.MAPPINGS_LOST, Outcome.INTERNAL_ERROR)


def summary(metadata: CaptureMetadata, unwinding: UnwindOutcomes | None) -> Iterator[str]:
    """`unwinding` is None if the capture was only saved."""
    table = MODES[metadata.options.mode].table
    if unwinding and table == "allocations":
        yield from _heap_summary(metadata, unwinding)
        return
    seconds, counts, has_waits = metadata.duration_ns / 1e9, metadata.counts, table == "waits"
    if samples := unwinding.outcomes.total() if unwinding else _samples_captured(metadata):
        lost = f"{counts.lost:,}" if counts.lost else "none"
        yield f"{counted(samples, 'sample')} in {seconds:.1f} s, {lost} lost."
    else:
        yield f"No samples in {seconds:.2f} s: {_why_no_samples(metadata)}."
    if unwinding and (profile := unwinding.profile).samples:
        yield from _busiest(profile)
        yield ""
        yield from _longest_waits(profile) if has_waits else _hottest(profile, metadata)
        yield from ("", *completeness(unwinding, has_waits), *_methods(unwinding))
    yield from loss_warnings(counts, has_waits)


def _heap_summary(metadata: CaptureMetadata, unwinding: UnwindOutcomes) -> Iterator[str]:
    from ebpfprof.report import heap  # noqa: PLC0415 - only this mode needs these
    from ebpfprof.report.amounts import size_text  # noqa: PLC0415

    seconds, samples = metadata.duration_ns / 1e9, unwinding.outcomes.total()
    if samples:
        yield f"{counted(samples, 'sample')} in {seconds:.1f} s."
        yield from (heap.totals(unwinding.profile), *heap.set_apart(unwinding.profile))
        yield from ("", "   allocated        held  caller")
        for place, *sizes in heap.callers(with_unique_names(unwinding.profile)):
            cells = "".join(f"{size_text(size):>12}" for size in sizes)
            yield f"{cells}  {place.function}  {os.path.basename(place.file)}".rstrip()
        yield from ("", *completeness(unwinding))
        yield "pprof shows what is held; -sample_index=alloc_space shows what was allocated."
    elif (mean := metadata.options.sample_bytes) > 1:
        yield (
            f"No samples in {seconds:.2f} s: one is taken for each {size_text(mean)} "
            "allocated; record longer, or lower --sample-bytes."
        )
    else:
        yield f"No allocations in {seconds:.2f} s."
    yield from loss_warnings(metadata.counts)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def pauses(metadata: CaptureMetadata) -> Iterator[str]:
    if metadata.pauses:
        times = "once" if metadata.pauses == 1 else f"{metadata.pauses:,} times"
        yield f"Paused {times}, for {metadata.paused_ns / 1e9:.1f} s, which no figure includes."


def _samples_captured(metadata: CaptureMetadata) -> int:
    from_outside = metadata.diagnostics.figures.get("stacks_from_outside")
    by_bpf = metadata.counts.taken - metadata.counts.lost
    return by_bpf + (from_outside if isinstance(from_outside, int) else 0)


def _busiest(profile: Profile) -> Iterator[str]:
    weights = program_weights(profile)
    if len(weights) > 1 and weights.total():
        busiest = weights.most_common(_BUSIEST)
        width = min(max(len(program.name) for program, _ in busiest), _NAME_WIDTH)
        yield from ("", "   share  program")
        for (name, owner), weight in busiest:
            yield f"  {weight / weights.total():6.1%}  {name[:width]:{width}}  {owner}".rstrip()


def _hottest(profile: Profile, metadata: CaptureMetadata) -> Iterator[str]:
    weights = +self_weights(profile)
    hottest = weights.most_common(_HOTTEST)
    width = min(max((len(place.function) for place, _ in hottest), default=0), _NAME_WIDTH)
    yield "    self  function"
    for place, weight in hottest:
        name = _fitted(place.function, width)
        yield f"  {weight / weights.total():6.1%}  {name}  {_file(place)}".rstrip()
    if weights[FunctionKey(UNNAMED_KERNEL.name, KERNEL_PATH)] * 2 > sum(
        weight for place, weight in weights.items() if place.file == KERNEL_PATH
    ):
        if metadata.stopped_by is StopReason.CUT:
            yield "A capture that is cut short lacks the names of kernel functions."
        else:
            yield "Naming kernel functions takes CAP_SYSLOG, and kernel.kptr_restrict below 2."


def _longest_waits(profile: Profile) -> Iterator[str]:
    from ebpfprof.report.waits import wait_weights  # noqa: PLC0415 - only these modes need it

    weights = +wait_weights(with_unique_names(profile))
    total, longest = weights.total(), weights.most_common(_HOTTEST)
    names = [" > ".join(filter(None, (wait.place.function, wait.call))) for wait, _ in longest]
    width = min(max(map(len, names), default=0), _NAME_WIDTH)
    yield "   share    seconds  state     function"
    for name, (wait, time) in zip(names, longest, strict=True):
        figures = f"{time / total:6.1%}  {time / 1e9:9.3f}  {wait.state:8}"
        yield f"  {figures}  {_fitted(name, width)}  {_file(wait.place)}".rstrip()
    states: Counter[str] = Counter()
    for wait, time in weights.items():
        states[wait.state] += time
    shares = [f"{state} {_percent(time / total)}" for state, time in states.most_common()]
    yield f"The threads' times add up to {total / 1e9:,.3f} s: {', '.join(shares)}."
    unseen = sum(
        time for wait, time in weights.items() if wait.place.function == NOT_CAPTURED_FRAME
    )
    if unseen > total / 100:
        yield f"{_percent(unseen / total)} of that time has no stack: raise -F."


def _fitted(name: str, width: int) -> str:
    return name.ljust(width) if len(name) <= width else name[: width - 3] + "..."


def _file(place: FunctionKey) -> str:
    return "[kernel]" if place.file == KERNEL_PATH else os.path.basename(place.file)


def completeness(unwinding: UnwindOutcomes, has_waits: bool = False) -> Iterator[str]:
    share = unwinding.complete_share()
    if share is None:
        if unwinding.outcomes.total():
            yield "No sample had a user stack: all were in kernel threads, exec or exit."
        return
    which = "the stacks that were not lost" if unwinding.profile.losses.samples else "stacks"
    time = ""
    if has_waits and share < 1:
        time = f", with {_percent(_complete_time(unwinding.profile))} of the time"
    yield f"{_percent(share)} of {which} are complete{time}."
    failures = [
        (outcome, n) for outcome, n in (+unwinding.outcomes).most_common() if outcome.is_failure
    ]
    rarer_gaps = [failure for failure in failures[_COMMONEST:] if failure[0] in GAPS]
    for outcome, count in failures[:_COMMONEST] + rarer_gaps:
        yield f"  {_percent(count / unwinding.user_stacks()):>6}  {outcome}: {ADVICE[outcome]}"
        if outcome in GAPS or outcome in _NOT_CAUSED_BY_A_FUNCTION:
            yield f"          most often in {_commonest_program(unwinding.profile, outcome, count)}"
        elif outcome in unwinding.failing_places:
            [(place, ended)] = unwinding.failing_places[outcome].most_common(1)
            yield f"          most often in {_where(place)}: {ended:,} of {count:,}"


def _complete_time(profile: Profile) -> float:
    """The share of complete stacks by time, since samples of waits differ in weight."""
    times: Counter[str | int] = Counter()
    for sample in profile.samples:
        times[dict(sample.labels)["unwind"]] += sample.values[profile.default_type]
    return times[Outcome.COMPLETE] / max(times.total() - times[Outcome.KERNEL_ONLY], 1)


def _commonest_program(profile: Profile, outcome: Outcome, count: int) -> str:
    samples: Counter[str] = Counter()
    pids: dict[str, set[str | int]] = {}
    for alike in label_runs(profile.samples):
        labels = dict(alike[0].labels)
        if labels["unwind"] == outcome:
            name = str(labels["comm"])
            samples[name] += sum(sample.taken for sample in alike)
            pids.setdefault(name, set()).add(labels["pid"])
    [(name, most)] = samples.most_common(1)
    which = f"pid {min(pids[name])}" if len(pids[name]) == 1 else f"{len(pids[name]):,} processes"
    return f"{name} ({which}): {most:,} of {count:,}"


def _methods(unwinding: UnwindOutcomes) -> Iterator[str]:
    total = unwinding.frames.total()
    if shares := [f"{name} {_percent(n / total)}" for name, n in unwinding.frames.most_common()]:
        yield f"Frames unwound by {', '.join(shares)}."
    for place, _ in unwinding.disagreements.most_common(1):
        yield f"The unwind table disagrees with the code of {_where(place)}; the code was followed."
    has_failed_guess = any("code" in methods for methods in unwinding.method_failures.values())
    if (has_failed_guess or unwinding.frames["ehabi"]) and not has_capstone():
        yield "Instructions cannot be read, so callers may be missing: pip install capstone."


def _where(place: FunctionKey) -> str:
    return place.function + (f" ({_file(place)})" if _file(place) not in place.function else "")


def _percent(share: float) -> str:
    """Never rounds to 0% or to 100%."""
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{min(share, 0.999) if share < 1 else 1:.1%}"


def _why_no_samples(metadata: CaptureMetadata) -> str:
    options = metadata.options
    if metadata.stopped_by is StopReason.CUT:
        return "the capture ends before the first sample"
    if metadata.pauses and not metadata.duration_ns:
        return "the recording was never resumed; SIGUSR2 does that"
    if reason := MODES[options.mode].no_samples:
        return reason
    if not options.has_sampler:
        return "the target caused no events; record longer, or under load"
    if not options.perf_event.is_clock:
        return f"the target caused too few {options.perf_event.name}; record longer, or under load"
    interval = f"a sample is taken every {options.interval_ns / 1e6:.3g} ms of CPU time"
    if metadata.stopped_by is StopReason.TARGET_EXITED:
        return f"the target exited too soon, and {interval}; raise -F or give it more work"
    return f"the target was idle or blocked, and {interval}; record longer, or under load"
