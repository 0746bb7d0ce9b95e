"""`ebpfprof query`: what the agents have recorded."""

from contextlib import closing

from ebpfprof.cli.query.arguments import parse, parser

__all__ = ["main", "parser"]


def main(arguments: list[str]) -> int:
    request = parse(arguments)
    from ebpfprof.cli.report import answer  # noqa: PLC0415
    from ebpfprof.query import dataset  # noqa: PLC0415 - --help needs none of them

    answer.check_outputs(request.question, is_difference=request.base is not None)
    with closing(sources.source_of(request)) as source:
        return answer.deliver(request.question, *dataset.subjects(request, source))
