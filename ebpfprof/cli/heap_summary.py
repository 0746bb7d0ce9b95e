"""What is said when a heap profile ends."""

import os
from collections.abc import Iterator

from ebpfprof.capture.metadata import CaptureMetadata
from ebpfprof.cli.summary import completeness, losses
from ebpfprof.report import heap
from ebpfprof.report.amounts import size_text
from ebpfprof.report.endings import Endings
from ebpfprof.report.unique_names import with_unique_names


def heap_summary(metadata: CaptureMetadata, endings: Endings) -> Iterator[str]:
    seconds, samples = metadata.duration_ns / 1e9, endings.outcomes.total()
    if samples:
        yield f"{samples:,} {'sample' if samples == 1 else 'samples'} in {seconds:.1f} s."
        yield from (heap.totals(endings.profile), *heap.set_apart(endings.profile))
        yield from ("", "   allocated        held  caller")
        for place, *sizes in heap.callers(with_unique_names(endings.profile)):
            cells = "".join(f"{size_text(size):>12}" for size in sizes)
            yield f"{cells}  {place.function}  {os.path.basename(place.file)}".rstrip()
        yield from ("", *completeness(endings))
        yield "pprof shows what is held; -sample_index=alloc_space shows what was allocated."
    elif (mean := metadata.options.sample_bytes) > 1:
        yield (
            f"No samples in {seconds:.2f} s: one is taken for each {size_text(mean)} "
            "allocated; record longer, or lower --sample-bytes."
        )
    else:
        yield f"No allocations in {seconds:.2f} s."
    yield from losses(metadata.counts)
