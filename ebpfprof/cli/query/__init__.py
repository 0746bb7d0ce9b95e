"""`ebpfprof query`: what the agents have recorded."""

from contextlib import closing

from ebpfprof.cli.query import arguments as query_arguments


def main(arguments: list[str]) -> int:
    request = query_arguments.parse(arguments)
    from ebpfprof.cli.query import answer, sources  # noqa: PLC0415 - --help needs neither

    answer.check_outputs(request)
    with closing(sources.source_of(request)) as source:
        return answer.deliver(request, source)
