"""`ebpfprof report`: answers from saved profiles. `query` asks and answers through it too."""

from ebpfprof.cli.report.arguments import parse, parser

__all__ = ["main", "parser"]


def main(arguments: list[str]) -> int:
    request = parse(arguments)
    from ebpfprof.report import dataset  # noqa: PLC0415 - --help needs neither

    answer.check_outputs(request.question, is_difference=bool(request.base_paths))
    return answer.deliver(request.question, *dataset.subjects(request))
