"""What may stand at the cursor, according to the commands' own parsers."""

import os
from argparse import SUPPRESS, Action
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from ebpfprof.cli import commands
from ebpfprof.cli.arguments import Parser
from ebpfprof.unwind.outcome import METHODS

_KINDS = {
    **dict.fromkeys(("FILE", "RAW", "BASE", "BINARY"), "files"),
    **dict.fromkeys(("DIR", "PATH"), "folders"),
}


def answer(words: list[str]) -> list[str]:
    """The last of the words is the one at the cursor. scripts.py describes the lines."""
    *before, typed = _with_options_whole(words)
    if before == ["help"] or not (before or typed.startswith("-")):
        return _matching(typed, commands.COMMANDS)
    name = before[0] if before and before[0] in commands.COMMANDS else "record"
    parser = commands.load(name).parser()
    if "--" in before:
        return ["command" if "COMMAND" in str(parser.usage) else "files"]
    options = {flag: action for action in parser._actions for flag in action.option_strings}
    flag, equals, value = typed.partition("=")
    if equals and flag in options:
        return _values(parser, options[flag], value)
    if before and before[-1] in options and options[before[-1]].nargs != 0:
        return _values(parser, options[before[-1]], typed)
    for action in parser._actions:
        if not action.option_strings and not typed.startswith("-"):
            return _values(parser, action, typed)
    shown = {flag: action for flag, action in options.items() if action.help != SUPPRESS}
    return _matching(typed, {f: _help_of(a) for f, a in shown.items() if f[1] == "-" or f == typed})


def _with_options_whole(words: list[str]) -> list[str]:
    """bash makes three words of --mode=heap."""
    whole: list[str] = []
    for word in words:
        last = whole[-1] if whole else ""
        if last.startswith("--") and last != "--" and (word == "=" or last.endswith("=")):
            whole[-1] += word
        else:
            whole.append(word)
    return whole


def _values(parser: Parser, action: Action, typed: str) -> list[str]:
    if choices := parser.suggestions.get(action.dest, action.choices):
        return _matching(typed, dict.fromkeys(map(str, choices), ""))
    head = typed[: typed.rfind(",") + 1]  # of a list
    if action.metavar == "METHODS":
        return _matching(typed, {head + no + name: "" for no in ("", "no-") for name in METHODS})
    if action.metavar == "N[,N]":
        pids = (p for p in os.listdir("/proc") if p.isdigit() and (head + p).startswith(typed))
        return _matching(typed, {head + pid: name for pid, name in _named(pids)})
    return [_KINDS.get(str(action.metavar), "words")]


def _named(pids: Iterable[str]) -> Iterator[tuple[str, str]]:
    for pid in pids:
        with suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as file:
            yield pid, file.read().strip()


def _help_of(action: Action) -> str:
    return (action.help or "") % vars(action)


def _matching(typed: str, described: Mapping[str, str]) -> list[str]:
    return ["words", *(f"{w} {text}" for w, text in described.items() if w.startswith(typed))]
