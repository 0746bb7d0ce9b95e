"""`ebpfprof completion`: print a shell script that calls `completion --for-words` at each Tab.

The scripts contain no option names, so a saved script stays correct in later releases. A script
passes the words up to the cursor. The first line of the reply is `files`, `folders`, `command` or
`words`. After `words` come the candidates, each followed by a space and its description.

Saved scripts depend on this protocol, so a library could not replace the code that answers it.
Also, shtab writes the options into the script, and argcomplete does not complete a command after
`--`.
"""

import os
from argparse import SUPPRESS, Action
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from ebpfprof.cli import commands
from ebpfprof.cli.arguments import Parser
from ebpfprof.cli.terminal import show
from ebpfprof.errors import UsageError
from ebpfprof.unwind.outcome import METHODS

_BASH = """\
_ebpfprof() {
    local cur=${COMP_WORDS[COMP_CWORD]} lines word i
    [[ $cur == = ]] && cur=
    mapfile -t lines < <(
        "${1/#\\~/$HOME}" completion --for-words "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null
    )
    COMPREPLY=()
    case ${lines[0]-} in
    files) compopt -o default ;;
    folders) compopt -o dirnames ;;
    words) for word in "${lines[@]:1}"; do COMPREPLY+=("${word%% *}"); done ;;
    command)
        for ((i = 1; i < COMP_CWORD; i++)); do [[ ${COMP_WORDS[i]} == -- ]] && break; done
        if declare -F _command_offset >/dev/null; then
            _command_offset $((i + 1))
        elif ((i + 1 == COMP_CWORD)) && [[ $cur != */* ]]; then
            mapfile -t COMPREPLY < <(compgen -c -- "$cur")
        else
            compopt -o default
        fi
        ;;
    esac
}
complete -F _ebpfprof ebpfprof
"""

_ZSH = """\
#compdef ebpfprof
_ebpfprof() {
    local -a lines described
    local line program=${(Q)words[1]}
    lines=("${(@f)$("${program/#\\~/$HOME}" completion --for-words \\
        "${(@Q)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)}")
    [[ $lines[1] == command ]] || compset -P '--[^=]#='
    case $lines[1] in
    files) _files ;;
    folders) _files -/ ;;
    words)
        for line in "${(@)lines[2,-1]}"; do
            described+=("${${line%% *}//:/\\\\:}${${line#* }:+:${line#* }}")
        done
        _describe ebpfprof described
        ;;
    command)
        local skipped=${words[(i)--]}
        shift $skipped words
        (( CURRENT -= skipped ))
        _normal
        ;;
    esac
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
    _ebpfprof "$@"
else
    compdef _ebpfprof ebpfprof
fi
"""

_FISH = """\
function __ebpfprof_complete
    set -l words (commandline -opc)
    set -l token (commandline -ct)
    set -l program (string replace -r '^~' $HOME -- $words[1])
    set -l lines ($program completion --for-words $words[2..] "$token" 2>/dev/null)
    set -l option (string match -r -- '^--[^=]*=' "$token"; or echo)
    set -l value (string replace -r -- '^--[^=]*=' '' "$token")
    switch "$lines[1]"
        case files
            printf '%s\\n' "$option"(__fish_complete_path "$value")
        case folders
            printf '%s\\n' "$option"(__fish_complete_directories "$value")
        case words
            for line in $lines[2..]
                echo "$option"(string replace -- ' ' \\t $line)
            end
        case command
            set -l rest $words[(math (contains -i -- -- $words) + 1)..]
            set rest (string escape -- $rest) "$token"
            complete --do-complete="$rest"
    end
end
complete -c ebpfprof -e
complete -c ebpfprof -f -a '(__ebpfprof_complete)'
"""

_SCRIPTS = {"bash": _BASH, "zsh": _ZSH, "fish": _FISH}
_REPLY_BY_METAVAR = {
    **dict.fromkeys(("FILE", "RAW", "BASE", "BINARY"), "files"),
    **dict.fromkeys(("DIR", "PATH"), "folders"),
}
_EXAMPLES = """\
examples:
  source <(ebpfprof completion bash)     in ~/.bashrc
  source <(ebpfprof completion zsh)      in ~/.zshrc, after compinit
  ebpfprof completion fish | source      in ~/.config/fish/config.fish
"""


def parser() -> Parser:
    parser = Parser(
        usage="ebpfprof completion SHELL",
        description="Prints a shell script that completes commands, options and values.",
        epilog=_EXAMPLES,
    )
    parser.add_argument(
        "shell", nargs="?", choices=_SCRIPTS, metavar="SHELL", help=f"one of {', '.join(_SCRIPTS)}"
    )
    return parser


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["--for-words"]:
        show(*complete(arguments[1:] or [""]))
    elif shell := parser().parse_args(arguments).shell:
        show(*_SCRIPTS[shell].splitlines())
    else:
        raise UsageError(f"no shell given: choose from {', '.join(_SCRIPTS)}")
    return 0


def complete(words: list[str]) -> list[str]:
    """Returns the lines of the reply. The last word is the one at the cursor."""
    *before, typed = _rejoined(words)
    if before == ["help"] or not (before or typed.startswith("-")):
        return _matching(typed, commands.COMMANDS)
    name = before[0] if before and before[0] in commands.COMMANDS else "record"
    parser = commands.load(name).parser()
    if "--" in before:
        return ["command" if "COMMAND" in str(parser.usage) else "files"]
    options = {flag: action for action in parser.arguments() for flag in action.option_strings}
    flag, equals, value = typed.partition("=")
    if equals and flag in options:
        return _values(parser, options[flag], value)
    if before and before[-1] in options and options[before[-1]].nargs != 0:
        return _values(parser, options[before[-1]], typed)
    for action in parser.arguments():
        if not action.option_strings and not typed.startswith("-"):
            return _values(parser, action, typed)
    shown = {flag: action for flag, action in options.items() if action.help != SUPPRESS}
    return _matching(typed, {f: _help_of(a) for f, a in shown.items() if f[1] == "-" or f == typed})


def _rejoined(words: list[str]) -> list[str]:
    """bash splits --mode=heap into three words."""
    joined: list[str] = []
    for word in words:
        last = joined[-1] if joined else ""
        if last.startswith("--") and last != "--" and (word == "=" or last.endswith("=")):
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def _values(parser: Parser, action: Action, typed: str) -> list[str]:
    if choices := parser.suggestions.get(action.dest, action.choices):
        return _matching(typed, dict.fromkeys(map(str, choices), ""))
    head = typed[: typed.rfind(",") + 1]  # the earlier items of a list
    if action.metavar == "METHODS":
        return _matching(typed, {head + no + name: "" for no in ("", "no-") for name in METHODS})
    if action.metavar == "N[,N]":
        pids = (p for p in os.listdir("/proc") if p.isdigit() and (head + p).startswith(typed))
        return _matching(typed, {head + pid: name for pid, name in _with_names(pids)})
    return [_REPLY_BY_METAVAR.get(str(action.metavar), "words")]


def _with_names(pids: Iterable[str]) -> Iterator[tuple[str, str]]:
    for pid in pids:
        with suppress(OSError), open(f"/proc/{pid}/comm", errors="backslashreplace") as file:
            yield pid, file.read().strip()


def _help_of(action: Action) -> str:
    return (action.help or "") % vars(action)


def _matching(typed: str, described: Mapping[str, str]) -> list[str]:
    return ["words", *(f"{w} {text}" for w, text in described.items() if w.startswith(typed))]
