"""Sees a trace through, and writes its logs."""

from functools import partial

from ebpfprof.cli import results
from ebpfprof.cli.record.run import drive
from ebpfprof.cli.terminal import log as say
from ebpfprof.cli.terminal import warn
from ebpfprof.cli.trace.arguments import TraceRequest
from ebpfprof.cli.trace.summary import trace_summary
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Diagnostics
from ebpfprof.modes.trace.mode import Trace
from ebpfprof.modes.trace.results import MAX_LOGGED_CALLS, CallLog, Filters
from ebpfprof.output import check_writable
from ebpfprof.report import call_log, calls
from ebpfprof.report.call_names import called, give_unique_names
from ebpfprof.session.recording import Recording
from ebpfprof.uprobes.planning.calls import CallPlanner, Selection


def run(request: TraceRequest) -> int:
    selection = Selection(request.patterns, request.arguments, request.results, called)
    planner = CallPlanner(selection, say)
    if request.only_lists:
        from ebpfprof.cli.trace.listing import show_matches  # noqa: PLC0415

        return show_matches(request.recording, planner)
    logs = [path for path in (request.log, *request.timelines) if path is not None]
    for path in logs:
        check_writable(path)
    filters = Filters(request.depth, request.least_ns)
    trace = Trace(planner.tables, filters, CallLog() if logs else None)
    return drive(
        request.recording, lambda done: _report(done, request, planner, trace), trace, planner
    )


def _report(recording: Recording, request: TraceRequest, planner: CallPlanner, trace: Trace) -> int:
    metadata, result, traced = recording.metadata, recording.result, planner.traced
    assert result is not None
    if not planner.has_probes():
        warn(*metadata.diagnostics.lines, "ebpfprof: nothing was traced, so nothing is written")
        return ProfilerError.exit_status
    give_unique_names(traced, trace.results.times)
    times, log = trace.results.times, trace.results.log
    are_all_written, lines = True, []
    if log is not None:
        if request.log is not None:
            are_all_written = results.save(
                request.log, partial(call_log.text, log, traced, metadata.clock_start)
            )
        if log.left_out:
            lines.append(
                f"A log holds the first {MAX_LOGGED_CALLS:,} calls, and lacks {log.left_out:,}: "
                "raise --min-duration, or lower --depth."
            )
    result = result._replace(
        profile=calls.with_losses(result.profile, traced, times),
        diagnostics=Diagnostics(lines, {"functions": calls.figures(traced, times)}),
    )
    status = results.deliver(
        metadata,
        result,
        request.recording.outputs,
        lambda endings: trace_summary(metadata, endings, traced, times),
    )
    for path in request.timelines if log else ():
        if log and results.save(
            path, partial(call_log.timeline, log, traced, metadata.clock_start)
        ):
            say(f"Wrote {path}. Open it in Perfetto, at https://ui.perfetto.dev")
        else:
            are_all_written = False
    return status if are_all_written else ProfilerError.exit_status
