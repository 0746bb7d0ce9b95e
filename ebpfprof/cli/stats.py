"""The document that --stats writes."""

import json
import resource

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.report.endings import Endings
from ebpfprof.session import Recording
from ebpfprof.unwind import walk
from ebpfprof.unwind.outcome import Outcome

FORMAT_VERSION = 1

_MAX_CULPRITS = 20


def is_compiled() -> bool:
    return not walk.__file__.endswith(".py")


def encode(recording: Recording, endings: Endings, options: CaptureOptions) -> bytes:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    document = {
        "version": FORMAT_VERSION,
        "loader": recording.loader,
        "compiled": is_compiled(),
        "event": options.trigger.name,
        "frequency": options.frequency,
        "stack_limit": options.stack_limit,
        "duration_seconds": recording.profile.duration_ns / 1e9,
        "stopped_by": recording.stopped_by,
        "samples_taken": recording.counts.taken,
        "samples": endings.outcomes.total(),
        "lost": recording.counts.lost,
        "lost_records": recording.counts.lost_records,
        "throttled": recording.counts.throttled,
        "stack_bytes": recording.counts.stack_bytes,
        "complete": endings.outcomes[Outcome.COMPLETE],
        "kernel_only": endings.outcomes[Outcome.KERNEL_ONLY],
        "complete_share": endings.complete_share(),
        "reasons": {o: count for o, count in endings.outcomes.most_common() if o.is_failure},
        "ended_in": [
            {"reason": outcome, "file": place.file, "function": place.function, "samples": count}
            for outcome, places in endings.culprits.items()
            for place, count in places.most_common(_MAX_CULPRITS)
        ],
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 3),
        "peak_memory_bytes": usage.ru_maxrss * 1024,
    }
    return json.dumps(document, indent=2).encode() + b"\n"
