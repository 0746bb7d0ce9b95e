"""Makes the report on a dataset, or on its difference from a base."""

from ebpfprof.errors import ProfilerError
from ebpfprof.report.comparison import Comparison
from ebpfprof.report.dataset import Dataset
from ebpfprof.report.views import Report


def make_report(now: Dataset, base: Dataset | None) -> Report:
    filters = now.options.filter_text()
    if filters and not any(side and side.kept.samples for side in (now, base)):
        raise ProfilerError(f"no stack is left by {filters}: check it against the functions' names")
    return Comparison(now, base) if base else Report(now)
