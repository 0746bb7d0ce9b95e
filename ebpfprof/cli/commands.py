"""The commands. Each is a module of this package, with `main(arguments)` and `parser()`."""

from importlib import import_module
from types import ModuleType

COMMANDS = {
    "record": "sample stacks and write a profile; this is the default",
    "top": "show the hottest functions and processes, live",
    "trace": "count and time every call of some functions",
    "report": "rank, compare, merge and convert saved profiles",
    "replay": "unwind a capture that --raw saved",
    "agent": "profile continuously, into a store or to servers",
    "query": "sum and compare what agents have recorded",
    "check": "show how well a file can be unwound",
    "doctor": "check that this host can run ebpfprof, and suggest fixes",
    "completion": "print a completion script for bash, zsh or fish",
}


def load(name: str) -> ModuleType:
    """A command module must import quickly, for --help and completion. `main` imports the rest."""
    return import_module(f"ebpfprof.cli.{name}")
