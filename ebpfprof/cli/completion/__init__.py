"""`ebpfprof completion`: a script for the shell, which asks us again at each Tab."""

from ebpfprof.cli.arguments import Parser
from ebpfprof.cli.completion.scripts import ASKING, SCRIPTS
from ebpfprof.cli.terminal import show
from ebpfprof.errors import UsageError

_EXAMPLES = """\
examples:
  source <(ebpfprof completion bash)     in ~/.bashrc
  source <(ebpfprof completion zsh)      in ~/.zshrc, after compinit
  ebpfprof completion fish | source      in ~/.config/fish/config.fish
"""


def parser() -> Parser:
    parser = Parser(
        usage="ebpfprof completion SHELL",
        description="Prints the script by which a shell completes commands, options and values.",
        epilog=_EXAMPLES,
    )
    parser.add_argument(
        "shell", nargs="?", choices=SCRIPTS, metavar="SHELL", help="|".join(SCRIPTS)
    )
    return parser


def main(arguments: list[str]) -> int:
    if arguments[:1] == [ASKING]:
        from ebpfprof.cli.completion.answers import answer  # noqa: PLC0415 - not for --help

        show(*answer(arguments[1:] or [""]))
    elif shell := parser().parse_args(arguments).shell:
        show(*SCRIPTS[shell].splitlines())
    else:
        raise UsageError(f"say for which shell: {', '.join(SCRIPTS)}")
    return 0
