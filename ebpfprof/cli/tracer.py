"""Runs `ebpfprof trace`, and prints and writes its results."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from ebpfprof.binary.debug_files import default_search
from ebpfprof.capture.metadata import CaptureMetadata
from ebpfprof.cli import output_files, results
from ebpfprof.cli.arguments import Outputs
from ebpfprof.cli.recorder import Recorder
from ebpfprof.cli.summary import completeness, counted
from ebpfprof.cli.terminal import log, show, warn
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Diagnostics
from ebpfprof.modes.trace.calls import MAX_LOGGED_CALLS, CallFilters, CallLog, FunctionTimes
from ebpfprof.modes.trace.mode import TraceMode
from ebpfprof.output import check_writable
from ebpfprof.report import call_log, calls
from ebpfprof.report.calls import functions_named, give_unique_names
from ebpfprof.report.outcomes import UnwindOutcomes
from ebpfprof.session.recording import RecordingResult
from ebpfprof.session.request import RecordingRequest
from ebpfprof.session.statistics import loss_warnings
from ebpfprof.uprobes.planning.calls import CallPlanner, TraceSelection
from ebpfprof.uprobes.planning.trace_tables import TracedFunction

_NAME_WIDTH = 48


def run_trace(parsed: Namespace, request: RecordingRequest, outputs: Outputs) -> int:
    patterns = list(dict.fromkeys(parsed.func))
    selection = TraceSelection(patterns, parsed.args, parsed.result, functions_named)
    planner = CallPlanner(selection, log)
    if parsed.list:
        _list_matches(request, planner)
        return 0
    logs = [path for path in (parsed.log, *parsed.timelines) if path is not None]
    for path in logs:
        check_writable(path)
    filters = CallFilters(parsed.depth, round(parsed.min_duration * 1e9))
    trace = TraceMode(planner, filters, CallLog() if logs else None)
    recorder = Recorder(request, outputs, parsed.verbose, trace)
    return recorder.run(partial(_report, parsed, outputs, planner, trace))


def _list_matches(request: RecordingRequest, planner: CallPlanner) -> None:
    from ebpfprof.modes.trace.listing import find_matches  # noqa: PLC0415 - only for --list

    search = default_search(request.debug_dirs, log)
    problems = find_matches(planner, request.pids, request.command, search)
    if not (traced := planner.traced):
        raise ProfilerError(problems[0])
    give_unique_names(traced)
    width = min(max(len(function.unique_name) for function in traced), _NAME_WIDTH)
    rows = [
        (f"{f.unique_name:{width}}", f"{f.path}+{f.start:#x}", calls.copies(f), calls.coverage(f))
        for f in traced
    ]
    show(*sorted("  ".join(filter(None, row)) for row in rows))
    log(*(f"Warning: {problem}." for problem in problems))


def _report(
    parsed: Namespace,
    outputs: Outputs,
    planner: CallPlanner,
    trace: TraceMode,
    recording: RecordingResult,
) -> int:
    """Returns the exit status."""
    metadata, result, traced = recording.metadata, recording.result, planner.traced
    assert result is not None
    if not planner.has_probes():
        warn(*metadata.diagnostics.lines, "ebpfprof: nothing was traced, so nothing is written")
        return ProfilerError.exit_status
    times, logged = trace.results.times, trace.results.log
    give_unique_names(traced, times)
    are_all_written, warnings = True, []
    if logged is not None and parsed.log is not None:
        encode = partial(call_log.text, logged, traced, metadata.clock_start)
        are_all_written = output_files.save(parsed.log, encode)
    if logged is not None and logged.left_out:
        warnings.append(
            f"A log holds the first {MAX_LOGGED_CALLS:,} calls, and lacks {logged.left_out:,}: "
            "raise --min-duration, or lower --depth."
        )
    result = result._replace(
        profile=calls.with_losses(result.profile, traced, times),
        diagnostics=Diagnostics(warnings, {"functions": calls.figures(traced, times)}),
    )
    summarise = partial(_summary, metadata, traced, times)
    status = results.deliver(metadata, result, outputs, summarise)
    for path in parsed.timelines:
        assert logged is not None
        if output_files.save(
            path, partial(call_log.timeline, logged, traced, metadata.clock_start)
        ):
            log(f"Wrote {path}. Open it in Perfetto, at https://ui.perfetto.dev")
        else:
            are_all_written = False
    return status if are_all_written else ProfilerError.exit_status


def _summary(
    metadata: CaptureMetadata,
    traced: list[TracedFunction],
    times: dict[TracedFunction, FunctionTimes],
    unwinding: UnwindOutcomes,
) -> Iterator[str]:
    count, probed = unwinding.outcomes.total(), sum(not function.refusal for function in traced)
    yield (
        f"{counted(count, 'call') if count else 'No calls'} in {metadata.duration_ns / 1e9:.1f} s, "
        f"to {len(times):,} of {probed:,} traced functions."
    )
    if count:
        yield from ("", *calls.table(times), "", *completeness(unwinding))
    yield from calls.remarks(traced, times)
    yield from loss_warnings(metadata.counts)
