"""Prints a query's answer, and writes its files."""

from collections.abc import Iterator

from ebpfprof.cli import results
from ebpfprof.cli.query import nothing
from ebpfprof.cli.query.arguments import Request
from ebpfprof.cli.query.found import Found
from ebpfprof.cli.summary import how_to_open
from ebpfprof.cli.terminal import say, show
from ebpfprof.errors import ProfilerError, UsageError
from ebpfprof.fleet.source import Selection, Source
from ebpfprof.output import check_writable
from ebpfprof.profile.formats import encoder_for, format_of
from ebpfprof.profile.model import Profile
from ebpfprof.report import diff, tables
from ebpfprof.report.functions import Files, FunctionWeights


def check_outputs(request: Request) -> None:
    for path in request.outputs:
        if format_of(path) != "pprof" and request.base:
            raise UsageError(f"{path} cannot hold a difference: end its name in .pb.gz")
        check_writable(path)


def deliver(request: Request, source: Source) -> int:
    """Returns the exit status."""
    found = _find(request, source, request.selection, "")
    if request.by_label and request.by_label not in found.labels:
        raise ProfilerError(nothing.no_such_label(request.by_label, found.labels))
    if request.base is None:
        show(f"{found.headline()}.", *_view(request, found))
        return _write(request.outputs, found.profile) if request.outputs else 0
    base = _find(request, source, request.base, "the base has ")
    if request.scales_by_time:
        scale = max(found.profile.duration_ns, 1) / max(base.profile.duration_ns, 1)
    else:
        scale = found.weight / base.weight
    show(*_comparison(request, found, base, scale))
    if request.outputs:
        return _write(request.outputs, diff.difference(base.profile, found.profile, scale))
    return 0


def _find(request: Request, source: Source, selection: Selection, subject: str) -> Found:
    needs_stacks = request.scales_by_time or not (request.lists_labels or request.by_label)
    found = Found(source, selection, needs_stacks)
    if not found.weight:
        raise ProfilerError(subject + nothing.explain(source, selection))
    return found


def _view(request: Request, found: Found) -> Iterator[str]:
    if request.lists_labels or request.by_label:
        for name in [request.by_label] if request.by_label else sorted(found.labels):
            yield ""
            yield from tables.ranking(found.weights_by(name), found.weight, name, request.limit)
    else:
        weights = FunctionWeights(found.profile)
        yield ""
        yield from tables.hottest(weights, found.weight, request.by_total, request.limit)


def _comparison(request: Request, found: Found, base: Found, scale: float) -> Iterator[str]:
    yield f"Now:  {found.headline()}."
    yield f"Base: {base.headline()}."
    measure = "recorded time" if request.scales_by_time else "total"
    yield f"The base is scaled by {scale:.4g}, to the same {measure}."
    files: Files = {}
    if title := request.by_label:
        changes = diff.changes(base.weights_by(title), found.weights_by(title), scale)
    else:
        old, new = FunctionWeights(base.profile), FunctionWeights(found.profile)
        pair = (old.totals(), new.totals()) if request.by_total else (old.own, new.own)
        changes = diff.changes(*pair, scale)
        title = f"function, by {'total' if request.by_total else 'self'} time"
        files = old.files | new.files
    whole = max(round(base.weight * scale), 1)
    yield from tables.grown_and_shrunk(changes, whole, title, files, request.limit)


def _write(paths: list[str], profile: Profile) -> int:
    status = 0
    for path in paths:
        if results.write(path, encoder_for(path)(profile)):
            say(how_to_open(path))
        else:
            status = ProfilerError.exit_status
    return status
