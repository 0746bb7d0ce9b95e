"""`ebpfprof replay`: unwind a saved capture."""

from ebpfprof.cli.arguments import Parser, outputs_of
from ebpfprof.cli.terminal import log

_MAX_NAMED_FILES = 10


def parser() -> Parser:
    parser = Parser(
        usage="ebpfprof replay RAW [OPTION]...",
        description="Unwinds a capture that --raw saved, on any host and without root.",
        epilog="examples:\n  ebpfprof replay capture.raw\n"
        "  ebpfprof replay board.raw --sysroot /srv/board -o board.pb.gz",
    )
    parser.add_argument("raw", metavar="RAW", help="the file that --raw wrote")
    parser.add_folders("--sysroot", "search DIR for the recorded host's programs and libraries")
    parser.add_profile_options()
    return parser


def main(arguments: list[str]) -> int:
    parsed = parser().parse_args(arguments)
    outputs = outputs_of(parsed, parsed.raw, needs_profile=True)
    from ebpfprof.capture.metadata import StopReason  # noqa: PLC0415 - not for --help
    from ebpfprof.cli import output_files, results  # noqa: PLC0415
    from ebpfprof.pipeline.options import UnwindOptions  # noqa: PLC0415
    from ebpfprof.session.core_dumps import forbid_core_dumps  # noqa: PLC0415
    from ebpfprof.session.replay import replay  # noqa: PLC0415

    output_files.check(outputs)
    forbid_core_dumps()
    options = UnwindOptions(parsed.unwind, parsed.debug_dir, not parsed.no_inline, log)
    replayed = replay(parsed.raw, parsed.sysroot, options)
    if replayed.metadata.stopped_by is StopReason.CUT:
        log(f"Warning: {parsed.raw} is cut short or damaged. Using the readable part.")
    for path, problem in list(replayed.missing_files.items())[:_MAX_NAMED_FILES]:
        log(f"Warning: {path} {problem}: give --sysroot a folder that has it.")
    if (more := len(replayed.missing_files) - _MAX_NAMED_FILES) > 0:
        log(f"Warning: {more:,} more files are missing or different.")
    return results.deliver(replayed.metadata, replayed.result, outputs)
