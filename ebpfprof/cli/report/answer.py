"""Prints a question's answer, and writes its files."""

from collections.abc import Iterator

from ebpfprof.cli.arguments import Outputs
from ebpfprof.cli.report.question import ReportOptions
from ebpfprof.cli.terminal import log, show
from ebpfprof.errors import ProfilerError, UsageError
from ebpfprof.profile.formats import format_of
from ebpfprof.profile.merge import with_types
from ebpfprof.profile.model import Profile
from ebpfprof.report import heap, views
from ebpfprof.report.comparison import Comparison
from ebpfprof.report.dataset import Dataset, name_alike
from ebpfprof.report.unique_names import encode_file_as_shown

_SIGNED_FORMATS = ("pprof", "html", "svg", "speedscope")


def check_outputs(question: ReportOptions, is_difference: bool) -> None:
    if not question.outputs:
        return
    from ebpfprof.cli import results  # noqa: PLC0415 - it brings the whole pipeline

    for path in question.outputs if is_difference else ():
        if format_of(path) not in _SIGNED_FORMATS:
            raise UsageError(f"{path} cannot hold a difference: end it in .pb.gz, .html or .svg")
    results.check(Outputs(question.outputs, None))


def deliver(question: ReportOptions, now: Dataset, base: Dataset | None) -> int:
    """Returns the exit status."""
    name_alike(now, *filter(None, [base]))
    filters = question.filter_text()
    if filters and not any(side and side.kept.samples for side in (now, base)):
        raise ProfilerError(f"no stack is left by {filters}: check it against the functions' names")
    if base is None:
        show(*_heading(question, now), *views.of_subject(question, now))
        return _write(question, now.kept) if question.outputs else 0
    comparison = Comparison(question, now, base)
    show(*comparison.lines())
    status = _write(question, comparison.profile()) if question.outputs else 0
    comparison.check_threshold()
    return status


def _heading(question: ReportOptions, subject: Dataset) -> Iterator[str]:
    yield f"{subject.headline()}."
    yield from subject.notes()
    if filters := question.filter_text():
        gauge, weight = subject.gauge(), subject.kept_weight
        yield f"With {filters}: {gauge.amount(weight)}, or {gauge.share(weight)}."
    yield from heap.set_apart(subject.kept)
    if not subject.weight:
        names = ", ".join(each.name for each in subject.profile.sample_types)
        yield f"--sample-type chooses among {names}."


def _write(question: ReportOptions, profile: Profile) -> int:
    from ebpfprof.cli import results  # noqa: PLC0415
    from ebpfprof.cli.summary import how_to_open  # noqa: PLC0415

    status = 0
    for path in question.outputs:
        written = profile
        if question.sample_type and format_of(path) == "folded":  # else it would count samples
            chosen = profile.sample_types[profile.default_type]
            written = with_types(profile, [chosen], chosen)
        if results.write(path, encode_file_as_shown(written, path)):
            log(how_to_open(path))
        else:
            status = ProfilerError.exit_status
    return status
