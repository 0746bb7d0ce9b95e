"""What a recording reports about itself: the --stats document, and warnings about losses."""

import resource
from collections.abc import Iterator
from contextlib import suppress

from ebpfprof.capture.metadata import CaptureCounts, CaptureMetadata
from ebpfprof.errors import reason_of
from ebpfprof.events import Diagnostics
from ebpfprof.linux import procfs
from ebpfprof.output import PrivateFile
from ebpfprof.report.outcomes import UnwindOutcomes
from ebpfprof.unwind import unwinder
from ebpfprof.unwind.outcome import ADVICE, Outcome

FORMAT_VERSION = 1
NOT_CAPTURED_FRAME = f"[incomplete: {Outcome.NOT_CAPTURED}]"

_MAX_PLACES = 20


def is_compiled() -> bool:
    return not unwinder.__file__.endswith(".py")


def stats_json(
    metadata: CaptureMetadata, unwinding: UnwindOutcomes | None, diagnostics: Diagnostics
) -> bytes:
    import json  # noqa: PLC0415 - only for --stats

    usage = resource.getrusage(resource.RUSAGE_SELF)
    options, counts = metadata.options, metadata.counts
    document = {
        "version": FORMAT_VERSION,
        "loader": options.loader,
        "compiled": is_compiled(),
        "mode": options.mode,
        "event": options.perf_event.name,
        "frequency": options.frequency,
        "stack_limit": options.stack_limit,
        "duration_seconds": metadata.duration_ns / 1e9,
        "pauses": metadata.pauses,
        "paused_seconds": metadata.paused_ns / 1e9,
        "stopped_by": metadata.stopped_by,
        "samples_taken": counts.taken,
        "samples": unwinding.outcomes.total() if unwinding else counts.taken - counts.lost,
        "lost": counts.lost,
        "lost_records": counts.lost_records,
        "lost_events": counts.lost_events,
        "throttled": counts.throttled,
        "stack_bytes": counts.stack_bytes,
        **(_unwind_figures(unwinding) if unwinding else {}),
        **metadata.diagnostics.figures,
        **diagnostics.figures,
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 3),
        "peak_memory_bytes": _peak_memory_bytes(),
    }
    return json.dumps(document, indent=2).encode() + b"\n"


def _peak_memory_bytes() -> int:
    """Prefers VmHWM, since exec does not reset ru_maxrss, which may be our parent's peak."""
    with suppress(OSError, IndexError):
        return int(procfs.status_field("self", "VmHWM").split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _unwind_figures(unwinding: UnwindOutcomes) -> dict[str, object]:
    # Lost samples have a key of their own.
    failures = [outcome for outcome, _ in unwinding.outcomes.most_common() if outcome.is_failure]
    if Outcome.LOST in failures and not unwinding.outcomes[Outcome.LOST]:
        failures.remove(Outcome.LOST)
    return {
        "complete": unwinding.outcomes[Outcome.COMPLETE],
        "kernel_only": unwinding.outcomes[Outcome.KERNEL_ONLY],
        "complete_share": unwinding.complete_share(),
        "frames": dict(unwinding.frames.most_common()),
        "reasons": {outcome: unwinding.outcomes[outcome] for outcome in failures},
        "advice": {outcome: ADVICE[outcome] for outcome in failures},
        "ended_in": [
            {
                "reason": outcome,
                **place._asdict(),
                "samples": count,
                "methods": unwinding.method_failures.get(place, {}),
            }
            for outcome, places in unwinding.failing_places.items()
            for place, count in places.most_common(_MAX_PLACES)
        ],
        "disagreements": [
            {**place._asdict(), "frames": count}
            for place, count in unwinding.disagreements.most_common(_MAX_PLACES)
        ],
    }


def loss_warnings(counts: CaptureCounts, has_waits: bool = False) -> Iterator[str]:
    if counts.lost:
        yield f"{counts.lost:,} samples came faster than they were read: raise --ring-size."
    if counts.lost and has_waits:
        yield f"Their time is still counted, with long waits under {NOT_CAPTURED_FRAME}."
    if counts.lost_events and has_waits:
        yield f"{counts.lost_events:,} events were lost, so time may lack its stack or be missing."
    elif counts.lost_events:
        yield f"{counts.lost_events:,} events came faster than they were read, so totals are low."
    if counts.lost_records:
        yield f"{counts.lost_records:,} records of mappings were lost: stacks show mappings-lost."
    if counts.throttled:
        harm = "shares may be skewed" if has_waits else "totals are low"
        yield f"The kernel paused sampling {counts.throttled:,} times, so {harm}: lower -F."


def raw_file_errors(raw: PrivateFile, write_error: OSError | None) -> Iterator[str]:
    if raw.failure:
        has_moved = raw.path != raw.requested_path
        outcome = f"Saved it as {raw.path} instead" if has_moved else "It is lost"
        yield f"cannot write {raw.requested_path}: {raw.failure}. {outcome}."
    if write_error:
        yield f"{raw.path} is cut short: {reason_of(write_error)}; choose another path, or lower -F"
